//! Blocks that are mostly untouched cost little, whatever came before them.

use std::hint::black_box;
use std::ops::Range;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use crate::support::block::{self, Block, Touch, layout};
use crate::support::chain::Chain;
use crate::support::churn::{ladder, size_between};
use crate::support::process::{BareThread, Fork, sleep_for_good};
use crate::support::runner::{Scenario, scenario};
use crate::support::{KIB, MIB, PAGE, assert_under, kernel, measure};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(kv_cache_with_few_positions_written),
    scenario!(stacks_of_which_the_top_is_used),
    scenario!(full_and_empty_buffers_side_by_side),
    scenario!(sparse_tables_after_a_dense_one),
    scenario!(sparse_tables_that_are_read_all_over),
    scenario!(zeroed_blocks_after_an_unused_reservation),
    scenario!(sparse_buffers_that_grow),
    scenario!(sparse_tables_behind_cleared_headers),
    scenario!(dense_tensors_after_unused_buffers).linux_only(),
    scenario!(masks_with_a_byte_in_each_page_stay_warm),
    scenario!(forked_workers_take_little_of_their_own),
    scenario!(huge_page_advice_ends_with_its_block).linux_only(),
    scenario!(stacks_near_the_limit_on_mappings),
    scenario!(hundreds_of_lightly_used_threads_in_a_large_heap),
];

/// Holds the process to the heap's bound, for a program that has written `bytes` in whole small pages.
#[track_caller]
fn assert_peak_follows(bytes: usize) {
    assert_under("peak", measure::peak(), 64 * MIB + bytes / 100 * 115);
}

fn reserved(size: usize) -> Block {
    Block::new(size, Touch::Nothing)
}

fn zeroed(size: usize) -> Block {
    Block::try_zeroed(layout(size, 16), Touch::Nothing).expect("the heap returned null")
}

/// Writes to each page of `part`, and says how many bytes that makes resident.
fn write(block: &Block, part: Range<usize>) -> usize {
    assert!(part.end <= block.size());
    for offset in part.clone().step_by(PAGE).chain([part.end - 1]) {
        // SAFETY: the byte is inside the block, which has no pattern to disturb.
        unsafe { block.start().add(offset).write_volatile(1) };
    }
    let (start, page) = (block.start().addr(), measure::page_size());
    (start + part.end).next_multiple_of(page) - (start + part.start) / page * page
}

fn write_at_random(block: &Block, count: usize, rng: &mut Rng) -> usize {
    let places = (0..count).map(|_| rng.usize(..block.size()));
    places.map(|offset| write(block, offset..offset + 1)).sum()
}

fn kv_cache_with_few_positions_written() {
    const HEAD: usize = 3 * MIB;
    let layers = [(); 20].map(|()| reserved(12 * HEAD));
    let heads = layers.iter().flat_map(|layer| (0..12).map(move |head| (layer, head * HEAD)));
    assert_peak_follows(heads.map(|(layer, at)| write(layer, at..at + 40 * KIB)).sum());
}

fn stacks_of_which_the_top_is_used() {
    const STACK: usize = 192 * KIB;
    let (mut stacks, mut written) = (Vec::new(), 0);
    for nth in 0..2500 {
        stacks.push(reserved(STACK));
        written += write(&stacks[nth], STACK - 6 * KIB..STACK);
    }
    assert_peak_follows(written);
}

fn full_and_empty_buffers_side_by_side() {
    let (mut connections, mut written) = (Vec::new(), 0);
    for _ in 0..600 {
        let (full, empty) = (reserved(160 * KIB), reserved(900 * KIB));
        written += write(&full, 0..full.size()) + write(&empty, 0..2 * KIB);
        connections.push((full, empty));
    }
    assert_peak_follows(written);
}

fn sparse_tables_after_a_dense_one() {
    let dense = write(&zeroed(48 * MIB), 0..48 * MIB);
    let (tables, mut rng) = ([(); 16].map(|()| zeroed(80 * MIB)), Rng::with_seed(1));
    let sparse: usize = tables.iter().map(|table| write_at_random(table, 150, &mut rng)).sum();
    assert_peak_follows(dense + sparse);
}

fn sparse_tables_that_are_read_all_over() {
    let (mut tables, mut written, mut rng) = (Vec::new(), 0, Rng::with_seed(1));
    for round in 0..4 {
        let table = zeroed(96 * MIB);
        written += write_at_random(&table, 100, &mut rng);
        for offset in (0..table.size()).step_by(PAGE) {
            // SAFETY: the byte is inside the block, which is initialised.
            unsafe { table.start().add(offset).read_volatile() };
        }
        // The first is freed, and must not be taken for a table that was written.
        tables.extend((round > 0).then_some(table));
    }
    assert_peak_follows(written);
}

fn zeroed_blocks_after_an_unused_reservation() {
    let before = write(&reserved(1200 * MIB), 0..MIB);
    let blocks = [(); 150].map(|()| zeroed(6 * MIB));
    assert_peak_follows(before + blocks.iter().map(|it| write(it, 0..50 * KIB)).sum::<usize>());
}

/// Zeros that are written vouch for what lies before them, and not for the rest of their block.
fn sparse_tables_behind_cleared_headers() {
    const HEADER: usize = 10 * MIB;
    let (mut tables, mut written) = (Vec::new(), 0);
    for _ in 0..8 {
        let table = reserved(100 * MIB);
        // SAFETY: the bytes are inside the block, which has no pattern to disturb.
        unsafe { black_box(table.start()).write_bytes(0, HEADER) };
        thread::sleep(Duration::from_millis(20));
        let rows = (HEADER..table.size()).step_by(MIB);
        written += HEADER + rows.map(|row| write(&table, row..row + 1)).sum::<usize>();
        tables.push(table);
    }
    assert_peak_follows(written);
}

fn sparse_buffers_that_grow() {
    let mut buffers = [(); 400].map(|()| Block::new(600 * KIB, Touch::Ends));
    buffers.iter_mut().for_each(|buffer| buffer.resize(1500 * KIB));
    // Each has two ends before it grows, and three after.
    assert_peak_follows(buffers.len() * 5 * measure::page_size());
}

fn dense_tensors_after_unused_buffers() {
    const THREADS: usize = 4;
    const TENSORS: usize = 4;
    drop([(); 300].map(|()| Block::new(6 * MIB, Touch::Ends)));
    let work = |mut rng: Rng| {
        let mut tensors = [const { None }; TENSORS];
        for _ in 0..300 {
            let slot = &mut tensors[rng.usize(..TENSORS)];
            *slot = None;
            *slot = Some(Block::written(size_between(&mut rng, 256 * KIB, 8 * MIB)));
        }
    };
    thread::scope(|scope| {
        (0..THREADS).for_each(|nth| _ = scope.spawn(move || work(Rng::with_seed(nth as u64))));
    });
    assert_peak_follows(THREADS * TENSORS * 8 * MIB);
}

fn masks_with_a_byte_in_each_page_stay_warm() {
    const MASK: usize = 48 * MIB;
    let mut rng = Rng::with_seed(1);
    let mut step = || {
        let mask = zeroed(MASK);
        for row in (0..MASK).step_by(PAGE) {
            // SAFETY: the byte is inside the block.
            unsafe { mask.start().add(row + rng.usize(..PAGE)).write_volatile(1) };
        }
    };
    let mut faults = [(); 21].map(|()| {
        let before = measure::faults();
        step();
        measure::faults() - before
    });
    // Rows straddle pages, so some pages stay empty, and now and then a mask is taken for a sparse table.
    faults.sort_unstable();
    assert!(faults[faults.len() / 3] < MASK / PAGE / 50, "faults in each step: {faults:?}");
}

fn forked_workers_take_little_of_their_own() {
    let _model = (Chain::fill(24 * MIB, 80), block::written(40 * MIB, MIB));
    for _ in 0..4 {
        let worker = Fork::run(|| {
            let sizes = ladder(KIB, 16).chain([48 * KIB; 5]);
            let _request = black_box(sizes.map(Block::written).collect::<Vec<_>>());
            let bound = MIB * (measure::page_size() / PAGE);
            assert_under("private in a worker", measure::private(), bound);
            0
        });
        worker.join();
    }
}

/// NumPy asks for huge pages under each large array, and never takes that back.
fn huge_page_advice_ends_with_its_block() {
    let arrays = [(); 12].map(|()| reserved(40 * MIB));
    for array in arrays {
        let skip = array.start().align_offset(measure::page_size());
        // SAFETY: the range is inside the block, and the advice changes no byte.
        unsafe {
            libc::madvise(array.start().add(skip).cast(), array.size() - skip, libc::MADV_HUGEPAGE)
        };
    }
    stacks_of_which_the_top_is_used();
}

fn stacks_near_the_limit_on_mappings() {
    /// Using up a higher limit would take too long.
    const MOST: usize = 1 << 17;
    let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
    let wanted = limit.trim().parse::<usize>().unwrap().min(MOST) - 2000 - measure::mappings();
    // Neighbours with different rights do not merge.
    for rights in [libc::PROT_NONE, libc::PROT_READ].into_iter().cycle().take(wanted) {
        kernel::map(std::ptr::null_mut(), PAGE, rights, 0).expect("mmap failed");
    }
    stacks_of_which_the_top_is_used();
}

fn hundreds_of_lightly_used_threads_in_a_large_heap() {
    const THREADS: usize = 400;
    const SIZES: [usize; 5] = [24, 200, 1500, 9000, 40_000];
    static DONE: Barrier = Barrier::new(THREADS + 1);
    let model = block::written(64 * MIB, 4 * MIB);
    for _ in 0..THREADS {
        BareThread::spawn(|| {
            let _request = SIZES.map(Block::written);
            DONE.wait();
            sleep_for_good();
        });
    }
    DONE.wait();
    let each: usize = SIZES.iter().map(|size| size.next_multiple_of(measure::page_size())).sum();
    assert_peak_follows(model.len() * 4 * MIB + THREADS * each);
}
