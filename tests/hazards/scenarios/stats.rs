//! `stats` and `trim`.

use std::thread;

use tensalloc::{stats, trim};

use crate::support::block::{self, Block, LARGE_HEAP, Touch};
use crate::support::chain::Chain;
use crate::support::churn::Churn;
use crate::support::runner::{Scenario, scenario};
use crate::support::{KIB, MIB, assert_at_least, assert_near, assert_under, measure};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(stats_follow_large_blocks = || follow(4 * MIB)),
    scenario!(stats_follow_small_blocks = || follow(256)),
    scenario!(stats_follow_realloc).portable(),
    scenario!(stats_do_not_drift_across_threads).portable(),
    scenario!(trim_returns_free_memory_and_spares_live_blocks),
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
