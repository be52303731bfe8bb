//! `stats`, `thread_stats`, `reset_peak` and `trim`.

use std::sync::{Barrier, Mutex};
use std::{mem, thread};

use tensalloc::{reset_peak, stats, thread_stats, trim};

use crate::support::block::{self, Block, LARGE_HEAP, Touch};
use crate::support::chain::Chain;
use crate::support::churn::Churn;
use crate::support::kernel::{self, Call};
use crate::support::process::{BareThread, Fork};
use crate::support::runner::{Scenario, scenario};
use crate::support::{KIB, MIB, assert_at_least, assert_near, assert_under, measure};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(stats_follow_large_blocks = || follow(4 * MIB)),
    scenario!(stats_follow_small_blocks = || follow(256)),
    scenario!(stats_follow_realloc).portable(),
    scenario!(stats_do_not_drift_across_threads).portable(),
    scenario!(trim_returns_free_memory_and_spares_live_blocks),
    scenario!(live_shows_a_small_leak_exactly).portable(),
    scenario!(live_leaves_out_a_waiting_threads_bins).portable(),
    scenario!(the_peak_starts_again_from_a_reset).portable(),
    scenario!(purges_are_counted),
    scenario!(moves_are_counted).linux_only(),
    scenario!(a_thread_counts_usable_bytes).portable(),
    scenario!(a_thread_counts_only_its_own_calls).portable(),
    scenario!(counts_do_not_pass_on_with_a_cache).portable(),
    scenario!(counts_do_not_pass_on_with_a_cache_that_a_fork_orphaned),
];

/// What thread caches and rounding may hide.
const SLACK: usize = 8 * MIB;

#[track_caller]
fn assert_stats(live: usize, cached: usize, peak: usize) {
    let stats = stats();
    assert_near("live", stats.live, live, SLACK);
    assert_near("cached", stats.cached, cached, SLACK);
    assert_near("resident", stats.resident, live + cached, SLACK);
    assert_near("peak", stats.peak, peak, SLACK);
    assert_at_least("peak", stats.peak, stats.resident);
    assert_near("resident, by the kernel's count", measure::resident(), stats.resident, 2 * SLACK);
}

fn follow(size: usize) {
    const HALF: usize = 64 * MIB;
    assert_stats(0, 0, 0);
    let [first, second] = [(); 2].map(|()| Chain::fill(HALF, size));
    assert_stats(2 * HALF, 0, 2 * HALF);
    drop(first);
    assert_stats(HALF, HALF, 2 * HALF);
    let reused = Chain::fill(HALF, size);
    assert_stats(2 * HALF, 0, 2 * HALF);
    drop((second, reused));
    assert_stats(0, 2 * HALF, 2 * HALF);
    trim();
    assert_stats(0, 0, 2 * HALF);
}

fn stats_follow_realloc() {
    let mut block = Block::written(100);
    for size in [40 * MIB, 100 * MIB, 20 * MIB, 120 * MIB, KIB] {
        let _in_its_way = Block::written(MIB);
        block.resize(size);
        assert_near("live", stats().live, size, SLACK);
    }
}

/// Blocks are freed by a thread other than their own, after that one has exited.
fn stats_do_not_drift_across_threads() {
    let kept = Block::written(32 * MIB);
    for round in 0..10 {
        let work = |index: u64| {
            thread::spawn(move || {
                let mut churn = Churn::new(4 * round + index, Touch::Ends);
                churn.run(500);
                (churn, Chain::fill(MIB, 96))
            })
        };
        drop([0, 1, 2, 3].map(work).map(|thread| thread.join().unwrap()));
    }
    trim();
    assert_near("live", stats().live, kept.size(), MIB);
    assert_under("cached", stats().cached, 2 * MIB);
    assert_near("resident", stats().resident, kept.size(), 2 * MIB);
}

pub fn trim_returns_free_memory_and_spares_live_blocks() {
    let _kept = (block::heap_with_holes(LARGE_HEAP), Chain::fill(MIB, 64));
    drop(Chain::fill(32 * MIB, 64));
    let before = measure::resident();
    let returned = trim();
    assert_near("resident after trim", measure::resident(), LARGE_HEAP / 2, SLACK);
    assert_near(
        "what trim says it returned",
        returned,
        before.saturating_sub(measure::resident()),
        SLACK,
    );
    assert_under("what a second trim returns", trim(), MIB);
}

fn live_shows_a_small_leak_exactly() {
    const LEAK: usize = 100 * KIB;
    for size in [16, 64, 256, KIB] {
        let before = stats().live;
        let mut blocks = Chain::fill(10 * LEAK, size);
        blocks.keep_one_in(10);
        assert_eq!(stats().live - before, LEAK, "in blocks of {size}");
        drop(blocks);
        assert_eq!(stats().live, before, "after blocks of {size}");
    }
}

fn live_leaves_out_a_waiting_threads_bins() {
    static TURN: Barrier = Barrier::new(2);
    let before = stats().live;
    let thread = BareThread::spawn(|| {
        drop([16, 64, KIB, 8 * KIB].map(|size| Chain::fill(MIB, size)));
        mem::forget(Chain::fill(100 * KIB, 64));
        TURN.wait();
        TURN.wait();
    });
    TURN.wait();
    assert_eq!(stats().live - before, 100 * KIB, "while the thread waits");
    TURN.wait();
    thread.join();
    assert_eq!(stats().live - before, 100 * KIB, "after it has exited");
}

fn the_peak_starts_again_from_a_reset() {
    let _kept = Block::written(16 * MIB);
    drop(Block::written(128 * MIB));
    trim();
    assert_at_least("peak", stats().peak, 144 * MIB);
    reset_peak();
    assert_eq!(stats().peak, stats().resident);
    drop(Block::written(32 * MIB));
    trim();
    assert_near("peak since the reset", stats().peak, 48 * MIB, SLACK);
}

fn purges_are_counted() {
    tensalloc::set_reclaim(false);
    let _kept = block::heap_with_holes(LARGE_HEAP);
    let before = stats();
    let returned = trim();
    let after = stats();
    assert_at_least("returned", returned, LARGE_HEAP / 2);
    assert_eq!(after.purged - before.purged, returned);
    // Each of the sixteen holes takes a call, or a few.
    assert!((16..=64).contains(&(after.purges - before.purges)), "{before:?}, then {after:?}");
    trim();
    assert_eq!(stats(), after, "a trim with nothing to return");
}

fn moves_are_counted() {
    let _kept = block::heap_with_holes(LARGE_HEAP);
    let (before, calls) = (stats(), kernel::count(Call::Move));
    let _block = Block::written(96 * MIB);
    let (moves, calls) = (stats().moves - before.moves, kernel::count(Call::Move) - calls);
    // The block takes about twelve holes. Some calls only ask what the kernel can move.
    assert!((10..=calls).contains(&moves), "{moves} moves in {calls} calls");
    assert_near("moved", stats().moved - before.moved, 96 * MIB, 2 * SLACK);
}

/// The calling thread's allocated and freed bytes.
fn counts() -> [usize; 2] {
    let stats = thread_stats();
    [stats.allocated, stats.freed].map(|bytes| bytes as usize)
}

fn a_thread_counts_usable_bytes() {
    let usable = |block: &Block| crate::HEAP.usable_size(block.start()).unwrap();
    let mut block = Block::written(100);
    let [mut allocated, mut freed] = counts();
    assert_eq!([allocated, freed], [0, 0]);
    for size in [101, 5000, 40 * KIB, 3 * MIB, 20 * MIB, MIB, 8] {
        freed += usable(&block);
        block.resize(size);
        allocated += usable(&block);
        assert_eq!(counts(), [allocated, freed], "after resizing to {size}");
    }
    // Enough to fill and empty the bins many times, which must not open the fast paths.
    drop(Chain::fill(8 * MIB, 64));
    assert_eq!(counts(), [allocated + 8 * MIB, freed + 8 * MIB]);
}

fn a_thread_counts_only_its_own_calls() {
    static SENT: Mutex<Option<Chain>> = Mutex::new(None);
    counts();
    *SENT.lock().unwrap() = Some(Chain::fill(MIB, 64));
    let thread = BareThread::spawn(|| {
        counts();
        drop(SENT.lock().unwrap().take());
        assert_eq!(counts(), [0, MIB]);
    });
    thread.join();
    assert_eq!(counts(), [MIB, 0]);
}

/// Calls that come before a thread first asks are not counted.
fn count_from_zero() {
    drop(Chain::fill(MIB, 64));
    assert_eq!(counts(), [0, 0]);
    drop(Chain::fill(2 * MIB, 64));
    assert_eq!(counts(), [2 * MIB; 2]);
}

fn counts_do_not_pass_on_with_a_cache() {
    (0..3).for_each(|_| BareThread::spawn(count_from_zero).join());
}

fn counts_do_not_pass_on_with_a_cache_that_a_fork_orphaned() {
    static TURN: Barrier = Barrier::new(2);
    let thread = BareThread::spawn(|| {
        count_from_zero();
        TURN.wait();
        TURN.wait();
    });
    TURN.wait();
    let child = Fork::run(|| {
        counts_do_not_pass_on_with_a_cache();
        0
    });
    child.join();
    TURN.wait();
    thread.join();
}
