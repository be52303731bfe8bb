//! Where blocks lie in the processor's caches.

use std::sync::Barrier;
use std::thread;

use crate::support::block::{Block, Touch, layout};
use crate::support::runner::{Scenario, scenario};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(large_blocks_start_in_different_cache_sets).portable(),
    scenario!(no_lasting_false_sharing_in_new_threads = || inherit_neighbours(0)),
    scenario!(no_lasting_false_sharing_in_running_threads = || inherit_neighbours(1000)),
];

const LINE: usize = 64;

/// Element `i` of every buffer falls in one set of the cache if their starts do.
fn large_blocks_start_in_different_cache_sets() {
    const BUFFERS: usize = 1000;
    const SETS: usize = 64;
    let floats = layout(65_537 * size_of::<f32>(), align_of::<f32>());
    let buffers: Vec<_> =
        (0..BUFFERS).map(|_| Block::try_new(floats, Touch::Nothing).unwrap()).collect();
    let mut starts_in_set = [0; SETS];
    for buffer in &buffers {
        assert_eq!(buffer.start().addr() % LINE, 0, "a large block starts inside a line");
        starts_in_set[buffer.start().addr() / LINE % SETS] += 1;
    }
    let even = starts_in_set.iter().all(|&starts| starts <= 4 * BUFFERS / SETS);
    assert!(even, "starts in each set: {starts_in_set:?}");
}

/// Each thread frees one of the main thread's neighbouring blocks, and then keeps allocating one of
/// that size. A cache that hands the same block back for ever leaves the threads on one line.
fn inherit_neighbours(earlier_calls: usize) {
    const THREADS: usize = 4;
    let small = || Block::new(8, Touch::Ends);
    let mut candidates: Vec<_> = (0..256).map(|_| small()).collect();
    candidates.sort_by_key(Block::start);
    let line = |block: &Block| block.start().addr() / LINE;
    let span = |run: &[Block]| line(&run[THREADS - 1]) - line(&run[0]);
    let closest =
        candidates.windows(THREADS).enumerate().min_by_key(|(_, run)| span(run)).unwrap().0;

    let stage = &Barrier::new(THREADS);
    let mut lines: Vec<_> = thread::scope(|scope| {
        let inherit = |gift: Block| {
            scope.spawn(move || {
                (0..earlier_calls).for_each(|_| drop(small()));
                stage.wait();
                drop(gift);
                (0..1_000_000).for_each(|_| drop(small()));
                let own = small();
                stage.wait();
                line(&own)
            })
        };
        let threads: Vec<_> = candidates.drain(closest..closest + THREADS).map(inherit).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    lines.sort_unstable();
    assert!(lines.is_sorted_by(|a, b| a < b), "the threads still write to lines {lines:x?}");
}
