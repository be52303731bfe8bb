//! Ordinary patterns that cost some allocators far more than their neighbours do.

use std::collections::HashSet;

use crate::support::block::{Block, Touch, layout};
use crate::support::chain::Chain;
use crate::support::kernel::{self, Call};
use crate::support::runner::{Scenario, scenario};
use crate::support::{KIB, MIB, assert_under, measure};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(blocks_aligned_to_64_kib_pack_closely = || many_aligned(64 * KIB, 30_000)),
    scenario!(blocks_aligned_to_2_mib_pack_closely = || many_aligned(2 * MIB, 2000)),
    scenario!(batches_just_above_the_small_sizes_reuse_their_blocks),
    scenario!(buffers_that_grow_side_by_side_are_seldom_copied),
    scenario!(buffers_of_32_kib_spread_over_the_cache_sets),
    scenario!(trim_after_each_request_leaves_a_large_heap_alone),
];

/// Each block leaves a gap that is long enough for the next, and has no aligned place for it.
fn many_aligned(align: usize, count: usize) {
    let before = measure::addresses();
    let take = |_| Block::try_new(layout(20 * KIB, align), Touch::Nothing).unwrap();
    let quarters = [(); 4].map(|()| {
        let maps = kernel::count(Call::Map);
        ((0..count / 4).map(take).collect::<Vec<_>>(), kernel::count(Call::Map) - maps)
    });
    assert_under("addresses", measure::addresses() - before, count * align / 4 * 5);
    assert_under("peak", measure::peak(), 64 * MIB);
    let (first, last) = (quarters[0].1, quarters[3].1);
    assert!(last <= first + first / 8, "{first} calls to map addresses at first, and then {last}");
}

fn batches_just_above_the_small_sizes_reuse_their_blocks() {
    let batch = || {
        let blocks = [(); 32].map(|()| Block::written(16 * KIB + 500));
        let mut starts = blocks.each_ref().map(Block::start);
        starts.sort_unstable();
        starts
    };
    let costs = || (measure::faults(), kernel::count(Call::Advise), kernel::count(Call::Open));
    let [.., settled] = [(); 5].map(|()| batch());
    let before = costs();
    (0..1000).for_each(|_| assert_eq!(batch(), settled));
    assert_eq!(costs(), before, "faults, advice and files opened");
}

fn buffers_that_grow_side_by_side_are_seldom_copied() {
    const STEP: usize = 2 * KIB;
    const FINAL: usize = MIB;
    let (mut buffers, mut copied) = ([(); 60].map(|()| Block::new(STEP, Touch::Ends)), 0);
    for size in (STEP..FINAL).step_by(STEP) {
        for buffer in &mut buffers {
            let start = buffer.start();
            buffer.resize(size + STEP);
            copied += if buffer.start() == start { 0 } else { size };
        }
    }
    assert_under("copied", copied, 8 * FINAL * buffers.len());
}

/// A first-level cache picks one of 64 sets by where a line lies in its 4 KiB.
fn buffers_of_32_kib_spread_over_the_cache_sets() {
    let buffers = [(); 500].map(|()| Block::written(32 * KIB));
    let sets: HashSet<_> = buffers.iter().map(|buffer| buffer.start().addr() / 64 % 64).collect();
    assert!(sets.len() >= 32, "the buffers start in {} sets", sets.len());
}

fn trim_after_each_request_leaves_a_large_heap_alone() {
    const REQUESTS: usize = 500;
    let _live = Chain::fill(192 * MIB, 200);
    tensalloc::trim();
    let calls = || [Call::Map, Call::Advise, Call::Open].map(kernel::count).iter().sum::<usize>();
    let (calls_before, faults_before) = (calls(), measure::faults());
    for _ in 0..REQUESTS {
        drop(Block::written(2500));
        tensalloc::trim();
    }
    let (calls, faults) = (calls() - calls_before, measure::faults() - faults_before);
    assert!(calls < 4 * REQUESTS && faults < 4 * REQUESTS, "{calls} calls and {faults} faults");
}
