//! The driver's pools.

use super::bench::{Answer, Bench};
use crate::support::*;

pub fn pools(sim: &Sim) {
    let bench = Bench::new(sim);
    thresholds(&bench);
    reuse(&bench);
    limits(&bench);
}

fn thresholds(bench @ &Bench { a, .. }: &Bench) {
    let default = get!(cuDeviceGetDefaultMemPool(_, 0));
    fact!("pool.default";
        "threshold" => attribute(default, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD),
        "follow_events" => attribute(default, CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES),
        "opportunistic" => attribute(default, CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC),
        "internal_dependencies" => attribute(default, CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES));
    let mut empty = 1;
    fact!("pool.zero";
        cu!(cuMemAllocAsync(&mut empty, 0, a)), "null" => empty == 0, "free_null" => cu!(cuMemFreeAsync(0, a)));
    let pair = [(); 2].map(|()| get!(cuMemAllocAsync(_, 1, a)));
    fact!("pool.one_byte"; "spacing" => pair[1] - pair[0], "reserved_MiB" => reserved_mib(default));
    pair.into_iter().for_each(|block| ok!(cuMemFreeAsync(block, a)));
    fact!("pool.threshold_0";
        "MiB_after_free" => reserved_mib(default),
        "MiB_after_sync" => { ok!(cuStreamSynchronize(a)); reserved_mib(default) });

    let pool = pool(0);
    let block = get!(cuMemAllocFromPoolAsync(_, 64 * MIB, pool, a));
    bench.hold(a);
    ok!(cuMemFreeAsync(block, a));
    fact!("pool.trim_with_free_pending";
        cu!(cuMemPoolTrimTo(pool, 0)), "waited" => bench.waited(), "reserved_MiB" => reserved_mib(pool));
    bench.drain();
    fact!("pool.threshold_max";
        "MiB_after_sync" => reserved_mib(pool),
        "MiB_after_trim" => { ok!(cuMemPoolTrimTo(pool, 0)); reserved_mib(pool) });
}

fn reuse(bench @ &Bench { a, b, .. }: &Bench) {
    const SIZE: usize = 32 * MIB;
    let take = |pool| get!(cuMemAllocFromPoolAsync(_, SIZE, pool, a));
    let mut second = 0;
    for (name, limit, stream, ordered) in [
        ("same_stream", 0, a, false),
        ("other_stream", 0, b, false),
        ("other_stream_after_event", 0, b, true),
        ("other_stream_at_max_size", SIZE, b, false),
    ] {
        let pool = pool(limit);
        let first = take(pool);
        bench.hold(a);
        ok!(cuMemFreeAsync(first, a));
        if ordered {
            order(a, stream);
        }
        fact!(format!("pool.reuse.{name}");
            cu!(cuMemAllocFromPoolAsync(&mut second, SIZE, pool, stream)),
            "reused" => first == second,
            "waited" => bench.waited(),
            "stream_stuck" => bench.is_stuck(stream),
            "reserved_MiB" => reserved_mib(pool));
        bench.drain();
    }

    let (settled, holed) = (pool(0), pool(0));
    let first = take(settled);
    ok!(cuMemFreeAsync(first, a));
    ok!(cuStreamSynchronize(a));
    fact!("pool.reuse.other_stream_after_sync";
        cu!(cuMemAllocFromPoolAsync(&mut second, SIZE, settled, b)), "reused" => first == second);

    [holed; 4].map(take).into_iter().step_by(2).for_each(|block| ok!(cuMemFreeAsync(block, a)));
    bench.drain();
    fact!("pool.two_holes";
        "MiB_before" => reserved_mib(holed),
        cu!(cuMemAllocFromPoolAsync(_, 2 * SIZE, holed, a)),
        "MiB_after" => reserved_mib(holed));
}

fn limits(bench @ &Bench { a, .. }: &Bench) {
    let take = |size, pool| cu!(cuMemAllocFromPoolAsync(_, size, pool, a));
    let (large, small) = (pool(64 * MIB), pool(2 * MIB));
    fact!("pool.max_size_64MiB"; "64MiB" => take(64 * MIB, large), "one_byte_more" => take(1, large));
    fact!("pool.max_size_2MiB"; "32MiB" => take(32 * MIB, small), "one_byte_more" => take(1, small));

    let pool = pool(0);
    let [default, own] =
        [get!(cuMemAllocAsync(_, MIB, a)), get!(cuMemAllocFromPoolAsync(_, MIB, pool, a))];
    bench.drain();
    fact!("pool.mixed_frees";
        "cuMemFree_of_pool" => cu!(cuMemFree_v2(default)),
        "cuMemFreeAsync_of_block" => cu!(cuMemFreeAsync(block(MIB), a)));
    fact!("pool.free_interior";
        cu!(cuMemFreeAsync(own + 512, a)),
        "used_bytes" => { bench.drain(); attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT) });
}
