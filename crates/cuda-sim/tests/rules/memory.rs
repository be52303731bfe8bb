//! Mappings, the driver's pools, peers and pinned memory.

use crate::*;

#[test]
fn sizes_and_addresses_are_whole() {
    let calls: [fn(u64, CUstream) -> CUresult; 10] = [
        |off, _| cu!(cuMemAlloc_v2(_, usize::from(off == 0))),
        |off, a| cu!(cuMemFreeAsync(get!(cuMemAllocAsync(_, GRANULE, a)) + off, a)),
        |off, _| cu!(cuMemAddressReserve(_, GRANULE + off as usize, 0, 0, 0)),
        |off, _| cu!(cuMemCreate(_, GRANULE + off as usize, &on_device(), 0)),
        |off, _| map(range(2) + off, 1, handle(1)),
        |off, _| cu!(cuMemMap(range(1), GRANULE, off as usize, handle(1), 0)),
        |off, _| unmap(mappings(2, &[2]), if off == 0 { 2 } else { 1 }),
        |off, _| allow(mappings(2, &[1]), if off == 0 { 1 } else { 2 }),
        |off, _| cu!(cuIpcGetMemHandle(_, if off == 0 { block(64) } else { view(handle(1)) })),
        |off, a| {
            cu!(cuIpcGetMemHandle(
                _,
                if off == 0 { block(64) } else { get!(cuMemAllocAsync(_, 64, a)) }
            ))
        },
    ];
    for call in calls {
        caught(Kind::Invalid, |Run { a, careful, .. }| {
            assert_eq!(call(if careful { 0 } else { 4096 }, a) == CUDA_SUCCESS, careful);
        });
    }
}

#[test]
fn legacy_ipc_shares_only_the_base_of_a_block() {
    // A card succeeds, with the handle of the base.
    caught(Kind::Invalid, |run| {
        ok!(cuIpcGetMemHandle(_, block(1024) + if run.careful { 0 } else { 512 }));
    });
}

#[test]
fn each_new_mapping_needs_access() {
    caught(Kind::BadAccess, |run @ Run { a, careful, .. }| {
        let memory = handle(1);
        let at = view(memory);
        assert_eq!([unmap(at, 1), map(at, 1, memory)], [CUDA_SUCCESS; 2]);
        if careful {
            allow(at, 1);
        }
        refused(run, cu!(cuMemsetD8Async(at, 1, 64, a)), CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
fn two_addresses_of_one_handle_are_the_same_bytes() {
    caught(Kind::Race, |Run { a, b, careful, .. }| {
        let memory = handle(1);
        write(view(memory), 1, a);
        if careful {
            order(a, b);
        }
        write(view(memory), 2, b);
    });
}

#[test]
fn memory_is_taken_away_only_after_proof_of_completion() {
    type Case = (fn() -> u64, fn(u64) -> CUresult);
    let cases: [Case; 3] = [
        (|| view(handle(1)), |at| unmap(at, 1)),
        (|| block(64), |at| cu!(cuMemFree_v2(at))),
        (|| pinned(64) as u64, |at| cu!(cuMemFreeHost(at as _))),
    ];
    for (take, give_back) in cases {
        caught(Kind::PendingWork, |Run { sim, a, careful, .. }| {
            let at = take();
            write(at, 1, a);
            // That the work happens to be over is no proof.
            sim.complete();
            if careful {
                ok!(cuStreamQuery(a));
            }
            assert_eq!(give_back(at), CUDA_SUCCESS);
        });
    }
}

#[test]
fn memory_returns_once_it_is_unmapped_and_released() {
    let (sim, ..) = machine(Config { capacity: STEP, ..manual() });
    let memory = handle(1);
    let views = [view(memory), view(memory)];
    ok!(cuMemRelease(memory));
    for at in views {
        assert_eq!(cu!(cuMemCreate(_, GRANULE, &on_device(), 0)), CUDA_ERROR_OUT_OF_MEMORY);
        unmap(at, 1);
    }
    assert_eq!([sim.physical_bytes(0), sim.peak_physical_bytes(0)], [0, STEP]);
    sim.assert_clean();
    assert_ne!(map(views[0], 1, memory), CUDA_SUCCESS);
    assert_eq!(kinds(&sim), [Kind::DeadHandle]);
}

#[test]
fn a_pool_is_trimmed_only_after_a_synchronization() {
    let (sim, a, _) = machine(Config { schedule: Schedule::Eager, ..Config::default() });
    let pool = pool(0);
    ok!(cuMemFreeAsync(get!(cuMemAllocFromPoolAsync(_, 1, pool, a)), a));
    for held in [32 << 20, 0] {
        ok!(cuMemPoolTrimTo(pool, 0));
        assert_eq!(sim.physical_bytes(0), held);
        ok!(cuStreamSynchronize(a));
    }
}

#[test]
fn the_default_threshold_pays_for_its_memory_again_at_each_step() {
    let (sim, a, _) = machine(manual());
    let step = |pool| {
        let before = sim.stats().memory_nanos;
        ok!(cuMemFreeAsync(get!(cuMemAllocFromPoolAsync(_, MIB, pool, a)), a));
        ok!(cuStreamSynchronize(a));
        sim.stats().memory_nanos - before
    };
    let (default, own) = (get!(cuDeviceGetDefaultMemPool(_, 0)), pool(0));
    // A card takes 98,400 and 672.
    assert_eq!([default, default, own, own].map(step), [90_772, 90_772, 44_272, 672]);
}

#[test]
fn a_peer_needs_access_to_each_sort_of_memory() {
    let cases: [fn(bool) -> u64; 3] = [
        |share| {
            let at = view(handle(1));
            share.then(|| ok!(cuMemSetAccess(at, GRANULE, &grant(1), 1)));
            at
        },
        |share| {
            let pool = pool(0);
            share.then(|| ok!(cuMemPoolSetAccess(pool, &grant(1), 1)));
            get!(cuMemAllocFromPoolAsync(_, 64, pool, LEGACY))
        },
        |share| {
            let (owner, at) = (enter(0), block(64));
            enter(1);
            share.then(|| ok!(cuCtxEnablePeerAccess(owner, 0)));
            at
        },
    ];
    for take in cases {
        caught(Kind::BadAccess, |run @ Run { a, careful, .. }| {
            let at = take(careful);
            ok!(cuCtxSynchronize());
            enter(1);
            let peer = stream();
            refused(run, cu!(cuMemsetD8Async(at, 1, 64, peer)), CUDA_ERROR_INVALID_VALUE);
            order(peer, a);
            assert_eq!(holds(at, 1, a), careful);
        });
    }
}

#[test]
fn devices_without_a_link_cannot_share() {
    let (sim, ..) = machine(Config { peer_access: false, ..manual() });
    assert_eq!(get!(cuDeviceCanAccessPeer(_, 1, 0)), 0);
    let result = cu!(cuMemSetAccess(view(handle(1)), GRANULE, &grant(1), 1));
    assert_eq!((result, kinds(&sim)), (CUDA_ERROR_INVALID_DEVICE, vec![Kind::Invalid]));
}

#[test]
fn the_host_reuses_pinned_memory_only_after_its_copies() {
    for (to_host, host_writes) in [(false, true), (true, false), (true, true)] {
        caught(Kind::Race, |Run { sim, a, careful, .. }| {
            let (host, device) = (pinned(64), block(64));
            if to_host {
                ok!(cuMemcpyDtoHAsync_v2(host, device, 64, a));
            } else {
                ok!(cuMemcpyHtoDAsync_v2(device, host, 64, a));
                sim.host_access(host, 64, false);
                sim.assert_clean();
            }
            if careful {
                ok!(cuEventSynchronize(mark(a)));
            }
            sim.host_access(host, 64, host_writes);
        });
    }
}

#[test]
fn a_write_to_a_pending_source_shows_without_being_declared() {
    let (sim, a, _) = machine(manual());
    let host = pinned(64);
    ok!(cuMemcpyHtoDAsync_v2(block(64), host, 64, a));
    // SAFETY: the buffer has 64 bytes.
    unsafe { host.cast::<u8>().write(1) };
    sim.complete();
    assert_eq!(kinds(&sim), [Kind::Race]);
}

#[test]
fn a_full_card_of_fills_and_copies_takes_no_host_memory() {
    const HALF: usize = 40 << 30;
    let (sim, a, _) = machine(manual());
    let (from, to) = (block(HALF), block(HALF));
    ok!(cuMemsetD8Async(from, 3, HALF - 1, a));
    ok!(cuMemcpyDtoDAsync_v2(to, from, HALF, a));
    sim.complete();
    assert_eq!(sim.peek(to + HALF as u64 - 2, 2), [3, 0xcd]);
    assert_eq!(cu!(cuMemAlloc_v2(_, 1)), CUDA_ERROR_OUT_OF_MEMORY);
}
