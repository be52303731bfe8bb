//! Programs that wear a pool's addresses out: with blocks that cut them up, or with ever new stitches.

use std::ptr;

use cuda_sim::{Config, Schedule, Sim};
use tensalloc::cuda::Pool;
use tensalloc::internal::cuda::Captures;

use crate::support::*;

const GIB: u64 = 1 << 30;

/// Makes a block as PyTorch does, and writes its last byte.
fn take(pool: &Pool, len: usize, captures: Captures) -> Outcome<*mut u8> {
    // SAFETY: null is the legacy stream.
    let block = unsafe { pool.allocate_pointer(len, ptr::null_mut(), captures) }?;
    write(ptr::null_mut(), block.wrapping_add(len - 1), 1)?;
    Ok(block)
}

fn give(pool: &Pool, block: *mut u8) -> Outcome {
    // SAFETY: the simulator checks later accesses.
    Ok(unsafe { pool.free_pointer(block) }?)
}

#[test]
fn blocks_that_cut_the_addresses_into_short_holes_cause_no_shortage() -> Outcome {
    on(Config { capacity: 2 * GIB, ..stalled() }, |_, pool| {
        let mut kept = Vec::new();
        for round in 0..20 {
            let large = take(pool, (1000 + 20 * round) * MIB + MIB / 2, Captures::Announced)?;
            kept.push(take(pool, 11 * MIB + MIB / 2, Captures::Announced)?);
            give(pool, large)?;
            assert!(trimmed(pool) <= kept.len() * 14 * MIB);
        }
        kept.into_iter().try_for_each(|block| give(pool, block))
    })
}

#[test]
fn a_stitch_that_live_stitches_leave_no_room_for_gets_addresses_of_its_own() -> Outcome {
    on(Config { capacity: GIB, ..stalled() }, |sim, parent| {
        let (pool, mut kept) = (parent.region("any")?, Vec::new());
        let take = |len| take(pool, len, Captures::Unannounced);
        // Blocks that stay leave no hole of 500 MiB among the large blocks' 3 GiB of addresses.
        for round in 0..7 {
            let large = take((400 + 10 * round) * MIB + MIB / 2)?;
            kept.push(take(3 * MIB + MIB / 2)?);
            give(parent, large)?;
            pool.trim();
        }
        // Stitches that stay do the same to the stitches' 5 GiB.
        let row = (0..320).map(|_| take(2 * MIB)).collect::<Result<Vec<_>, _>>()?;
        for pair in row.chunks(2) {
            give(parent, pair[0])?;
            kept.push(pair[1]);
        }
        pool.set_limit(Some(pool.stats().resident));
        for round in 0..26 {
            give(parent, take((150 + 2 * round) * MIB)?)?;
            kept.push(take(4 * MIB)?);
        }
        pool.set_limit(None);

        let (ranges, large) = (sim.stats().reservations, take(500 * MIB)?);
        assert_eq!(sim.stats().reservations, ranges + 1);
        pool.check();
        give(parent, large)?;
        pool.trim();
        assert_eq!(sim.stats().reservations, ranges);
        kept.into_iter().try_for_each(|block| give(parent, block))
    })
}

/// Keeps 40 blocks of random sizes, and replaces one at a time. Returns the most bytes that were live.
fn churn<T>(
    sim: &Sim,
    take: impl Fn(usize) -> Outcome<T>,
    give: impl Fn(T) -> Outcome,
) -> Outcome<usize> {
    let (mut random, mut live, mut peak) = (fastrand::Rng::with_seed(0), Vec::new(), 0);
    for _ in 0..6000 {
        if live.len() == 40 {
            let (block, _) = live.swap_remove(random.usize(..40));
            give(block)?;
        }
        let len = random.usize(2 * MIB..50 * MIB);
        live.push((take(len)?, len));
        peak = peak.max(live.iter().map(|(_, len)| len).sum());
        sim.tick();
    }
    live.into_iter().try_for_each(|(block, _)| give(block))?;
    Ok(peak)
}

#[test]
fn idle_stitches_are_evicted_without_a_wait() -> Outcome {
    // On the smaller device their addresses are the limit, and on the larger their handles.
    for (is_by_pointer, capacity) in [(true, 2 * GIB), (true, 8 * GIB), (false, 8 * GIB)] {
        on(Config { capacity, schedule: Schedule::Lag(16), ..stalled() }, |sim, pool| {
            let builder = pool.stream()?.builder();
            let live = if is_by_pointer {
                churn(sim, |len| take(pool, len, Captures::Announced), |it| give(pool, it))?
            } else {
                churn(sim, |len| Ok(builder.zeroed(len)?), |_| Ok(()))?
            };
            let (stats, driver) = (pool.stats(), sim.stats());
            assert!(stats.moves > 12_000 && stats.peak < live + live / 12, "{live} {stats:?}");
            assert!(driver.mappings - driver.handles < 9000, "{driver:?}");
            assert_eq!((driver.host_waits, stats.stream_waits), (0, 0));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_stitch_that_an_unseen_stream_may_be_using_is_not_evicted() -> Outcome {
    for captures in [Captures::Announced, Captures::Unannounced] {
        on(Config { capacity: 4 * GIB, schedule: Schedule::Eager, ..stalled() }, |sim, pool| {
            let unseen = Foreign::new()?;
            sim.hold(unseen.handle());
            let read = take(pool, MIB, captures)?;
            write(unseen.handle(), read.wrapping_add(512), 1)?;
            churn(sim, |len| take(pool, len, captures), |it| give(pool, it))?;
            assert!(pool.stats().moves > 8000, "{:?}", pool.stats());
            assert_eq!((sim.calls("cuMemUnmap"), sim.stats().host_waits), (0, 0));
            sim.release(unseen.handle());
            give(pool, read)?;
            Ok(())
        })?;
    }
    Ok(())
}
