//! Limits on address space, which the heap shares with the program's own mappings.

use std::sync::Barrier;
use std::{ptr, thread};

use tensalloc::internal::heap::IS_POSIX_ONLY;

use crate::support::block::{self, Block, Touch, layout};
use crate::support::chain::Chain;
use crate::support::runner::{Scenario, scenario};
use crate::support::{GIB, KIB, MIB, assert_under, kernel, measure, process};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(few_blocks_of_any_size_are_never_refused = || churn_within(4, 700 * MIB))
        .address_space(GIB),
    scenario!(many_blocks_that_keep_growing_are_never_refused).address_space(GIB),
    scenario!(
        one_freed_block_can_be_mapped = || freed_can_be_mapped(Block::new(900 * MIB, Touch::Ends))
    )
    .address_space(GIB),
    scenario!(freed_tensors_can_be_mapped = || freed_can_be_mapped(untouched(900 * MIB, 3 * MIB)))
        .address_space(GIB),
    scenario!(
        freed_small_blocks_can_be_mapped = || freed_can_be_mapped(Chain::fill(850 * MIB, 8 * KIB))
    )
    .address_space(GIB)
    .holds(GIB),
    scenario!(later_limit_gets_the_free_addresses),
    scenario!(hemmed_in_block_grows_to_nearly_the_limit).address_space(GIB).linux_only(),
    scenario!(huge_block_does_not_make_the_heap_map_ahead).address_space(GIB),
    scenario!(threads_that_start_at_once_map_little_ahead),
];

/// The POSIX back end's reclaimer is a pthread, for which glibc maps a stack and an arena.
const NEARLY_ALL: usize = GIB - if IS_POSIX_ONLY { 224 * MIB } else { 64 * MIB };

fn untouched(total: usize, size: usize) -> Vec<Block> {
    (0..total / size).map(|_| Block::new(size, Touch::Nothing)).collect()
}

fn can_map(len: usize) -> bool {
    kernel::map(ptr::null_mut(), len, libc::PROT_NONE, 0).is_some()
}

/// Replaces one of `slots` blocks at a time, with `total` bytes live at most.
fn churn_within(slots: usize, total: usize) {
    let (mut rng, mut blocks) = (fastrand::Rng::with_seed(1), Vec::<Block>::new());
    for _ in 0..5000 {
        if blocks.len() == slots {
            blocks.swap_remove(rng.usize(..slots));
        }
        let live: usize = blocks.iter().map(Block::size).sum();
        blocks.push(Block::new(rng.usize(1..=(total - live).max(1)), Touch::Ends));
    }
    drop(blocks);
    Block::new(NEARLY_ALL, Touch::Ends);
}

/// No hole that one generation leaves can hold a block of the next.
fn many_blocks_that_keep_growing_are_never_refused() {
    for _ in 0..20 {
        let mut survivors = Vec::new();
        for size in [3 * MIB, 7 * MIB, 15 * MIB, 30 * MIB] {
            let mut generation = untouched(600 * MIB, size);
            generation.sort_by_key(Block::start);
            survivors = generation.into_iter().step_by(4).collect();
        }
        drop(survivors);
    }
    Block::new(NEARLY_ALL, Touch::Ends);
}

fn freed_can_be_mapped(blocks: impl Sized) {
    drop(blocks);
    assert!(can_map(850 * MIB), "{} MiB are still mapped", measure::addresses() / MIB);
}

fn later_limit_gets_the_free_addresses() {
    drop(untouched(900 * MIB, 3 * MIB));
    process::set_limit(process::Limit::AddressSpace, GIB).unwrap();
    // Only the Linux back end hears of the call.
    if IS_POSIX_ONLY {
        tensalloc::trim();
    }
    assert!(can_map(850 * MIB));
    Block::try_zeroed(layout(20 * MIB, 8), Touch::Pages).unwrap();
}

fn hemmed_in_block_grows_to_nearly_the_limit() {
    let (mut grown, mut in_its_way) = (Block::new(MIB, Touch::Ends), Vec::new());
    for size in [5, 20, 80, 300, 600, 900] {
        in_its_way.push(block::written(2 * MIB, MIB));
        grown.resize(size * MIB);
    }
    assert!(!grown.try_resize(GIB));
    grown.resize(MIB);
    assert!(can_map(850 * MIB));
}

fn huge_block_does_not_make_the_heap_map_ahead() {
    let _huge = Block::new(780 * MIB, Touch::Nothing);
    let before = measure::addresses();
    let _others = untouched(16 * MIB, MIB);
    assert_under("mapped for 16 MiB", measure::addresses() - before, 40 * MIB);
}

fn threads_that_start_at_once_map_little_ahead() {
    const THREADS: usize = 256;
    let _first = untouched(2 * GIB, MIB);
    let stage = &Barrier::new(THREADS + 1);
    thread::scope(|scope| {
        for _ in 0..THREADS {
            let work = || {
                stage.wait();
                stage.wait();
                let _blocks = [(); 4].map(|()| Block::new(MIB, Touch::Nothing));
                stage.wait();
                stage.wait();
            };
            thread::Builder::new().stack_size(128 * KIB).spawn_scoped(scope, work).unwrap();
        }
        stage.wait();
        // A thread that is slow to map lets all the others find the heap full.
        kernel::sabotage(|call| {
            (call == kernel::Call::Map).then(|| thread::sleep(std::time::Duration::from_millis(5)));
            None
        });
        let before = measure::addresses();
        stage.wait();
        stage.wait();
        assert_under("mapped", measure::addresses() - before, 2 * THREADS * 4 * MIB);
        stage.wait();
    });
}
