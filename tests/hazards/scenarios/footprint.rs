//! Resident memory follows live memory.

use std::hint::black_box;
use std::sync::{Barrier, mpsc};
use std::thread;

use fastrand::Rng;

use crate::support::block::{self, Block, Touch, layout};
use crate::support::chain::Chain;
use crate::support::churn::{ladder, size_between};
use crate::support::process::{BareThread, sleep_for_good};
use crate::support::runner::{Scenario, scenario};
use crate::support::{GIB, KIB, MIB, assert_under, kernel, measure};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(memory_freed_at_one_size_serves_the_next).holds(GIB + 256 * MIB),
    scenario!(memory_freed_by_sleeping_threads_serves_the_next).holds(GIB + 256 * MIB),
    scenario!(producer_and_consumer_of_small_blocks = || hand_over(16, KIB, 256 * KIB)),
    scenario!(producer_and_consumer_of_large_blocks = || hand_over(64 * KIB, 4 * MIB, 4 * MIB)),
    scenario!(buffers_replaced_by_larger_ones = || grow_buffers(replace)).linux_only().holds(GIB),
    scenario!(buffers_grown_by_realloc = || grow_buffers(reallocate)).linux_only().holds(GIB),
    scenario!(shapes_that_never_repeat).linux_only().holds(GIB),
    scenario!(grazed_buffers_lose_huge_pages),
    scenario!(far_alignment_maps_no_gap),
    scenario!(tiny_program_stays_tiny),
    scenario!(
        tiny_program_stays_tiny_where_huge_pages_are_the_default = || {
            kernel::use_huge_pages_by_default();
            tiny_program_stays_tiny();
        }
    )
    .linux_only(),
    scenario!(parked_threads_hold_little),
    scenario!(sparse_zeroed_block_stays_sparse),
    scenario!(
        sparse_zeroed_block_stays_sparse_in_a_large_heap = || {
            drop(block::large_heap());
            tensalloc::trim();
            sparse_zeroed_block_stays_sparse();
        }
    ),
    scenario!(
        sparse_zeroed_block_stays_sparse_where_huge_pages_are_the_default = || {
            kernel::use_huge_pages_by_default();
            sparse_zeroed_block_stays_sparse();
        }
    )
    .linux_only(),
    scenario!(huge_zeroed_blocks_are_never_memset),
    scenario!(untouched_blocks_cost_no_pages_and_few_mappings),
];

const SIZES_IN_TURN: [usize; 4] = [64, 4 * KIB, 300 * KIB, 20 * MIB];

fn assert_peak_near_a_gibibyte(size: usize) {
    assert_under(&format!("peak after blocks of {size}"), measure::peak(), GIB / 100 * 115);
}

fn memory_freed_at_one_size_serves_the_next() {
    // Back to the first size at the end, so that large blocks must serve small ones too.
    for size in SIZES_IN_TURN.into_iter().chain([64]) {
        drop(Chain::fill(GIB, size));
        assert_peak_near_a_gibibyte(size);
    }
}

fn memory_freed_by_sleeping_threads_serves_the_next() {
    static FREED: Barrier = Barrier::new(2);
    for size in SIZES_IN_TURN {
        thread::spawn(move || {
            drop(Chain::fill(GIB, size));
            FREED.wait();
            sleep_for_good();
        });
        FREED.wait();
        assert_peak_near_a_gibibyte(size);
    }
}

/// One thread allocates 2,000 batches, which another frees.
fn hand_over(least: usize, most: usize, batch: usize) {
    const QUEUE: usize = 8;
    let (sender, receiver) = mpsc::sync_channel::<Chain>(QUEUE);
    let consumer = thread::spawn(move || receiver.into_iter().for_each(drop));
    let mut rng = Rng::with_seed(1);
    for _ in 0..2000 {
        sender.send(Chain::fill(batch, size_between(&mut rng, least, most))).unwrap();
        assert_under("peak", measure::peak(), (QUEUE + 2) * batch + 32 * MIB);
    }
    drop(sender);
    consumer.join().unwrap();
}

/// Grows a buffer as `torch.cat` does, and returns the bytes that were live twice meanwhile.
fn replace(buffer: &mut Block, size: usize) -> usize {
    std::mem::replace(buffer, Block::written(size)).size()
}

fn reallocate(buffer: &mut Block, size: usize) -> usize {
    buffer.resize(size);
    0
}

fn grow_buffers(grow: fn(&mut Block, usize) -> usize) {
    let mut rng = Rng::with_seed(1);
    let mut buffers = [(); 8].map(|()| Block::written(rng.usize(MIB..2 * MIB)));
    let (mut small, mut most_live) = (Vec::new(), 0);
    let mut live: usize = buffers.iter().map(Block::size).sum();
    while live < 512 * MIB {
        for buffer in &mut buffers {
            let step = buffer.size() * rng.usize(2..=5) / 100;
            let twice = grow(buffer, buffer.size() + step);
            let long_lived = Block::written(size_between(&mut rng, 16, 16 * KIB));
            live += step + long_lived.size();
            most_live = most_live.max(live + twice);
            small.push(long_lived);
        }
    }
    assert_under("peak", measure::peak(), most_live / 100 * 115);
}

fn shapes_that_never_repeat() {
    let mut rng = Rng::with_seed(1);
    let mut tensors = [const { None::<Block> }; 32];
    let mut most_live = 0;
    for _ in 0..1000 {
        let slot = rng.usize(..tensors.len());
        tensors[slot] = None;
        tensors[slot] = Some(Block::written(size_between(&mut rng, 256 * KIB, 64 * MIB)));
        most_live = most_live.max(tensors.iter().flatten().map(Block::size).sum());
    }
    assert_under("peak", measure::peak(), most_live / 100 * 115);
}

fn tiny_program_stays_tiny() {
    let words: Vec<String> = (0..200).map(|length| "x".repeat(length)).collect();
    let _buffers = [8 * KIB, 64 * KIB].map(Block::written);
    black_box(&words);
    assert_under("resident", measure::resident_exactly(), MIB);
    assert_eq!(measure::huge(), 0, "bytes in huge pages");
    assert_eq!(measure::threads(), 1, "threads");
}

fn parked_threads_hold_little() {
    const THREADS: usize = 1000;
    static STAGE: Barrier = Barrier::new(THREADS + 1);
    for _ in 0..THREADS {
        BareThread::spawn(|| {
            STAGE.wait();
            STAGE.wait();
            ladder(32 * KIB, 4).for_each(|size| drop(Block::written(size)));
            STAGE.wait();
            sleep_for_good();
        });
    }
    STAGE.wait();
    let stacks = measure::resident();
    STAGE.wait();
    STAGE.wait();
    assert_under(
        "heap of all threads",
        measure::resident().saturating_sub(stacks),
        THREADS * 128 * KIB,
    );
}

fn sparse_zeroed_block_stays_sparse() {
    // A smaller machine refuses 8 GiB outright.
    let size = (8 * GIB).min(measure::machine_memory() / 2);
    let block = Block::try_zeroed(layout(size, 8), Touch::Nothing).expect("a sparse block");
    for offset in (0..size).step_by(16 * MIB) {
        // SAFETY: the byte is inside the block, which is initialised.
        assert_eq!(unsafe { block.start().add(offset).replace(1) }, 0);
    }
    assert_under("resident", measure::resident(), 32 * MIB);
}

fn huge_zeroed_blocks_are_never_memset() {
    for _ in 0..100 {
        let mut block = Block::try_zeroed(layout(1_000_000_000, 8), Touch::Nothing).unwrap();
        // SAFETY: the byte is inside the block, which is initialised.
        assert_eq!(unsafe { block.start().read() }, 0);
        block.stamp(Touch::Ends);
        assert_under("peak", measure::peak(), 32 * MIB);
    }
}

fn untouched_blocks_cost_no_pages_and_few_mappings() {
    const BLOCKS: usize = 200_000;
    /// Far less than the page that touching a block would cost.
    const METADATA_PER_BLOCK: usize = 512;
    let mut rng = Rng::with_seed(1);
    let untouched = |_| Some(Block::new(rng.usize(40 * KIB..=300 * KIB), Touch::Nothing));
    let mut blocks: Vec<_> = (0..BLOCKS).map(untouched).collect();
    blocks.iter_mut().step_by(2).for_each(|block| *block = None);
    let mappings = measure::mappings();
    assert!(mappings < 4096, "{mappings} mappings");
    assert_under("resident in the blocks", blocks.iter().flatten().map(Block::warm).sum(), 4 * MIB);
    assert_under("peak", measure::peak(), size_of_val(&*blocks) + BLOCKS * METADATA_PER_BLOCK);
}

/// Under huge pages a block that is touched once looks written, which must not keep them coming.
fn grazed_buffers_lose_huge_pages() {
    let _proof = block::written(16 * MIB, MIB);
    let _grazed: Vec<_> = (0..3000).map(|_| Block::new(256 * KIB, Touch::Ends)).collect();
    assert_under("resident", measure::resident(), 128 * MIB);
}

fn far_alignment_maps_no_gap() {
    let _first = Block::written(MIB);
    let _far = Block::try_new(layout(1, 1 << 40), Touch::Ends);
    assert_under("resident", measure::resident(), 16 * MIB);
}
