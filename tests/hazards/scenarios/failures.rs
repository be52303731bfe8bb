//! A kernel that says no. The heap answers with null or a fallback, and loses nothing.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::platforms::use_every_mechanism;
use crate::support::block::{self, Block, Touch, layout};
use crate::support::chain::Chain;
use crate::support::churn::Churn;
use crate::support::kernel::{self, Call};
use crate::support::process::{self, Fork, Limit};
use crate::support::runner::{Scenario, scenario};
use crate::support::{GIB, KIB, MIB, assert_at_least, assert_under};

const ULIMIT: usize = 512 * MIB;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(ulimit_v_leaves_three_quarters_usable).address_space(ULIMIT).holds(ULIMIT),
    scenario!(strict_overcommit),
    scenario!(mlockall_from_the_start = || locked(libc::MCL_FUTURE)).holds(GIB),
    scenario!(mlockall_on_a_warm_heap).holds(GIB),
    scenario!(mlockall_of_future_mappings),
    scenario!(each_system_call_fails_in_turn),
    scenario!(system_calls_fail_at_random).holds(GIB).portable(),
    scenario!(failed_move_loses_its_destination).linux_only().holds(GIB),
    scenario!(reclaimer_cannot_start).portable(),
];

/// Calls that the saboteur has seen. The counters here publish nothing, so they are relaxed.
static CALLS: AtomicUsize = AtomicUsize::new(0);

fn ulimit_v_leaves_three_quarters_usable() {
    for size in [64, 4 * KIB, 300 * KIB, 20 * MIB, 64] {
        let usable = Chain::fill_until_null(2 * ULIMIT, size).bytes();
        assert_under("usable", usable, ULIMIT);
        assert_at_least(&format!("usable in blocks of {size}"), usable, ULIMIT / 4 * 3);
    }
}

/// `RLIMIT_DATA` refuses the same calls as strict overcommit, for one process.
fn strict_overcommit() {
    const COMMIT_LIMIT: usize = 256 * MIB;
    let mut churn = Churn::new(1, Touch::Pages);
    process::set_limit(Limit::Data, COMMIT_LIMIT).unwrap();
    for size in [5 * MIB, 200, 70 * KIB] {
        let hoard = Chain::fill_until_null(2 * COMMIT_LIMIT, size);
        let (usable, refused) = (hoard.bytes(), churn.try_run(1000));
        drop(hoard);
        assert!(refused > 0, "the limit was never met");
        assert_at_least("usable", usable, COMMIT_LIMIT / 2);
        assert_under("usable", usable, COMMIT_LIMIT);
    }
    process::set_limit(Limit::Data, usize::MAX).unwrap();
    churn.run(1000);
}

fn mlockall_on_a_warm_heap() {
    let _kept = block::heap_with_holes(128 * MIB);
    locked(libc::MCL_FUTURE | libc::MCL_ONFAULT);
}

/// Locked pages cannot be purged, so they are not zero when they come back.
fn locked(flags: libc::c_int) {
    // Locking makes writable mappings resident, so a heap that maps too much is stopped here.
    if flags & libc::MCL_ONFAULT == 0 {
        process::set_limit(Limit::Data, GIB).unwrap();
    }
    // SAFETY: locking changes no contents.
    let lock = |flags| unsafe { libc::mlockall(flags) } == 0;
    let may_lock_plenty = lock(libc::MCL_CURRENT | flags)
        && kernel::map(std::ptr::null_mut(), GIB, libc::PROT_NONE, 0).is_some();
    if !may_lock_plenty {
        // Without the privilege, give the heap the answer that locked pages would.
        // SAFETY: unlocking changes no contents.
        unsafe { libc::munlockall() };
        kernel::sabotage(|call| (call == Call::Advise).then_some(libc::EINVAL));
    }
    use_every_mechanism();

    // A big zeroed block prefers cold pages, but now no page turns cold.
    let cycle = || drop(Block::try_zeroed(layout(40 * MIB, 8), Touch::Ends).unwrap());
    (0..3).for_each(|_| cycle());
    let before = tensalloc::stats().resident;
    (0..10).for_each(|_| cycle());
    assert_under("counted as resident", tensalloc::stats().resident, before + MIB);
}

/// Only the heap's own probes are locked here, and they must neither leak nor stop it purging.
fn mlockall_of_future_mappings() {
    drop(block::written(64 * MIB, MIB));
    // SAFETY: locking changes no contents.
    process::check(unsafe { libc::mlockall(libc::MCL_FUTURE) });
    assert_at_least("trimmed", tensalloc::trim(), 32 * MIB);
}

/// A short life of a heap, in which any request may be refused.
fn short_life() {
    let get = |size| Block::try_new(layout(size, 8), Touch::Ends);
    let mut blocks = [24, 5000, 100 * KIB, 4 * MIB, 4 * MIB, 4 * MIB, 40 * MIB, MIB].map(get);
    (blocks[3], blocks[5]) = (None, None);
    let _over_the_holes = get(8 * MIB);
    for block in blocks.iter_mut().flatten() {
        _ = block.try_resize(3 * block.size());
    }
    let _vast = (get(3 * GIB), Block::try_new(layout(KIB, GIB), Touch::Ends));
    drop(blocks);
    tensalloc::trim();
    drop([5000, 6 * MIB].map(|size| Block::try_zeroed(layout(size, 8), Touch::Ends)));
}

/// Each round forks a heap that has never been used, and fails one call, or all from that one on.
fn each_system_call_fails_in_turn() {
    const NEVER_REACHED: u8 = 2;
    static FIRST: AtomicUsize = AtomicUsize::new(0);
    static LAST: AtomicUsize = AtomicUsize::new(0);
    let round = |first, last| {
        FIRST.store(first, Relaxed);
        LAST.store(last, Relaxed);
        kernel::sabotage(|_| {
            let failing = FIRST.load(Relaxed)..=LAST.load(Relaxed);
            failing.contains(&CALLS.fetch_add(1, Relaxed)).then_some(libc::ENOMEM)
        });
        short_life();
        kernel::mend();
        Churn::new(1, Touch::Ends).run(100);
        if CALLS.load(Relaxed) > first { 0 } else { NEVER_REACHED }
    };
    for first in 0.. {
        for last in [first, usize::MAX] {
            let status = Fork::run(|| round(first, last)).wait();
            if status.code() == Some(NEVER_REACHED.into()) {
                return assert!(first > 0, "the heap made no system call");
            }
            assert!(status.success(), "failing calls {first} to {last}: {status}");
        }
    }
}

/// True for about one call in three, in no pattern.
fn one_in_three() -> bool {
    fastrand::Rng::with_seed(CALLS.fetch_add(1, Relaxed) as u64).u8(..3) == 0
}

fn system_calls_fail_at_random() {
    let _kept = block::heap_with_holes(192 * MIB);
    let mut churn = Churn::new(1, Touch::Pages);
    kernel::sabotage(|_| one_in_three().then_some(libc::ENOMEM));
    for _ in 0..10 {
        churn.try_run(400);
        if let Some(mut block) = Block::try_new(layout(20 * MIB, 8), Touch::Pages) {
            _ = block.try_resize(50 * MIB);
        }
        tensalloc::trim();
    }
    kernel::mend();
    assert!(CALLS.load(Relaxed) >= 10, "the heap made next to no system calls");
    churn.run(1000);
}

/// Some moves of a `realloc` succeed before one fails, and another mapping takes its destination.
fn failed_move_loses_its_destination() {
    kernel::squat_on_failed_moves();
    for round in 0..4 {
        let _kept = block::heap_with_holes(192 * MIB);
        // Made of moved pieces, so that moving it again takes several calls.
        let mut pieced = Block::written(64 * MIB);
        let _in_its_way = Block::new(64 * MIB, Touch::Ends);
        CALLS.store(round, Relaxed);
        kernel::sabotage(|call| {
            (call == Call::Move && CALLS.fetch_add(1, Relaxed) % 4 == 3).then_some(libc::ENOMEM)
        });
        _ = pieced.try_resize(160 * MIB);
        drop(Block::try_new(layout(48 * MIB, 8), Touch::Pages));
        kernel::mend();
    }
    use_every_mechanism();
    assert!(kernel::verify_squatters() > 0, "the heap moved no pages");
}

fn reclaimer_cannot_start() {
    kernel::sabotage(|call| (call == Call::StartThread).then_some(libc::EAGAIN));
    drop(block::large_heap());
    assert_under("kept with nobody to give it back", tensalloc::stats().cached, 40 * MIB);
    use_every_mechanism();
    let tries = kernel::count(Call::StartThread);
    assert!((1..100).contains(&tries), "{tries} tries to start the reclaimer");
}
