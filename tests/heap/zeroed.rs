//! Big zeroed blocks, which may be dense tensors or sparse tables.

use tensalloc::internal::heap::{Extent, Heap, Local, PAGE};

use crate::model::fake::{FakeOs, HUGE_PAGE_BYTES, Machine};
use crate::support::{frames, heap_on};

/// Twice as many as a zeroed block can have without being doubted.
const FRAMES: usize = 32;

/// A zeroed block, as its frames.
fn zeroed(heap: &Heap<FakeOs>, local: Option<Local<'_>>) -> Vec<Extent> {
    let block = heap.alloc(local, frames(FRAMES), true).unwrap();
    let frame = |nth| Extent { addr: block + nth * HUGE_PAGE_BYTES, len: HUGE_PAGE_BYTES };
    (0..FRAMES).map(frame).collect()
}

/// Writes the whole of a frame, or two pages that lie apart.
fn write(heap: &Heap<FakeOs>, frame: Extent, is_dense: bool) {
    let page = |nth| Extent { addr: frame.addr + nth * PAGE, len: PAGE };
    let parts = if is_dense { vec![frame] } else { vec![page(7), page(300)] };
    parts.into_iter().for_each(|part| heap.os().state().fill(part));
}

fn huge_frames(heap: &Heap<FakeOs>, block: &[Extent]) -> usize {
    block.iter().filter(|frame| heap.os().state().ledger.is_huge(frame.addr)).count()
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "its kernel pages rule out huge ones")]
fn the_first_gets_huge_pages_only_as_it_is_filled() {
    for (is_dense, expected) in [(true, FRAMES - 1), (false, 0)] {
        let heap = heap_on(Machine::default());
        let block = zeroed(&heap, None);
        for &frame in &block {
            write(&heap, frame, is_dense);
            heap.follow_writes();
        }
        assert_eq!(huge_frames(&heap, &block), expected);
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "its kernel pages rule out huge ones")]
fn a_dense_one_is_followed_behind_a_sparse_one_and_from_any_page() {
    let heap = heap_on(Machine::default());
    let [table, dense] = [(); 2].map(|()| zeroed(&heap, None));
    write(&heap, table[0], false);
    // As by a thread whose share of the block starts at the end of a frame.
    heap.os().state().fill(Extent { addr: dense[1].addr - 8 * PAGE, len: 8 * PAGE });
    heap.follow_writes();
    for &frame in &dense[1..] {
        write(&heap, frame, true);
        heap.follow_writes();
    }
    assert!(huge_frames(&heap, &table) == 0 && huge_frames(&heap, &dense) > FRAMES / 2);
}

#[test]
fn a_writer_of_its_neighbours_earns_it_no_huge_pages() {
    let heap = heap_on(Machine::default());
    let plain = || heap.alloc(None, frames(FRAMES), false).unwrap();
    let (before, table, after) = (plain(), zeroed(&heap, None), plain());
    for block in [before, after] {
        for addr in (block..).step_by(HUGE_PAGE_BYTES).take(FRAMES) {
            write(&heap, Extent { addr, len: HUGE_PAGE_BYTES }, true);
            heap.follow_writes();
        }
    }
    assert_eq!(huge_frames(&heap, &table), 0);
}

#[test]
fn a_table_is_not_cleared_on_the_strength_of_a_block_that_is_still_live() {
    let heap = heap_on(Machine::default());
    let local = heap.acquire_cache();
    zeroed(&heap, local).into_iter().for_each(|frame| write(&heap, frame, true));
    let scratch = heap.alloc(local, frames(FRAMES), false).unwrap();
    heap.os().state().fill(Extent { addr: scratch, len: FRAMES * HUGE_PAGE_BYTES });
    // SAFETY: the block is live, and is not used again.
    unsafe { heap.free(local, scratch, frames(FRAMES)) };
    zeroed(&heap, local);
    heap.trim(local);
    assert!(heap.os().state().residency.resident() <= (FRAMES + 1) * HUGE_PAGE_BYTES);
}

#[test]
fn the_reclaimer_does_not_follow_one_after_a_sparse_one() {
    let heap = heap_on(Machine::default());
    let first = zeroed(&heap, None);
    assert!(heap.follow_writes().is_some());
    // SAFETY: the block is live, and is not used again.
    unsafe { heap.free(None, first[0].addr, frames(FRAMES)) };
    zeroed(&heap, None);
    assert_eq!(heap.follow_writes(), None);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "its kernel pages rule out huge ones")]
fn those_after_a_dense_one_get_huge_pages_on_credit() {
    let heap = heap_on(Machine::default());
    let first = zeroed(&heap, None);
    first.iter().for_each(|&frame| write(&heap, frame, true));
    // SAFETY: the block is live, and is not used again.
    unsafe { heap.free(None, first[0].addr, frames(FRAMES)) };
    let [_on_its_pages, next, last] = [(); 3].map(|()| huge_frames(&heap, &zeroed(&heap, None)));
    assert!(next >= FRAMES / 2 && next + last < FRAMES, "{next}, {last}");
}

/// Writes the whole of a zeroed `block`, and frees it.
fn fill_and_free(heap: &Heap<FakeOs>, block: Vec<Extent>) {
    block.iter().for_each(|&frame| write(heap, frame, true));
    // SAFETY: the block is live, and is consumed.
    unsafe { heap.free(None, block[0].addr, frames(FRAMES)) };
}

#[test]
fn tables_that_are_kept_between_dense_blocks_do_not_each_take_their_pages() {
    for (tells, at_once, grows) in
        [(true, 1, false), (true, 1, true), (true, 10, false), (false, 1, false)]
    {
        let heap = heap_on(Machine { tells, ..Machine::default() });
        for _ in 0..40 / at_once {
            let dense: Vec<_> = (0..at_once).map(|_| zeroed(&heap, None)).collect();
            dense.into_iter().for_each(|block| fill_and_free(&heap, block));
            for table in (0..at_once).map(|_| zeroed(&heap, None)[0]).filter(|_| grows) {
                // SAFETY: the block is live, and its old address is not used again.
                unsafe {
                    heap.realloc(None, table.addr, frames(FRAMES), frames(FRAMES + 1).size())
                };
            }
        }
        let resident = heap.os().state().residency.resident() / HUGE_PAGE_BYTES;
        assert!(
            resident <= (at_once + 2) * FRAMES,
            "{resident} frames: {tells}, {at_once}, {grows}"
        );
    }
}

#[test]
fn a_block_that_is_larger_than_its_credit_earns_no_more_while_tables_trap_pages() {
    // The block is cleared on the credit that the table leaves over, or it doubles after it has been cleared.
    for (first, last) in [(9 * FRAMES, 9 * FRAMES), (FRAMES, 2 * FRAMES)] {
        let heap = heap_on(Machine::default());
        for _ in 0..60 {
            let block = heap.alloc(None, frames(first), true).unwrap();
            // SAFETY: the block is live until it is freed, at its latest address.
            unsafe {
                let addr = heap.realloc(None, block, frames(first), frames(last).size()).unwrap();
                heap.os().state().fill(Extent { addr, len: frames(last).size() });
                heap.free(None, addr, frames(last));
            }
            zeroed(&heap, None);
        }
        let resident = heap.os().state().residency.resident() / HUGE_PAGE_BYTES;
        assert!(resident <= 4 * last, "{resident} frames, for blocks of {last}");
    }
}

/// Writes the whole of a new zeroed block of `count` frames, and frees it.
fn use_densely(heap: &Heap<FakeOs>, count: usize) {
    let addr = heap.alloc(None, frames(count), true).unwrap();
    heap.os().state().fill(Extent { addr, len: frames(count).size() });
    // SAFETY: the block is live, and is not used again.
    unsafe { heap.free(None, addr, frames(count)) };
}

#[test]
fn a_loan_that_was_seen_written_is_still_repaid_beside_a_table() {
    let heap = heap_on(Machine::default());
    use_densely(&heap, 4 * FRAMES);
    let block = zeroed(&heap, None);
    heap.alloc(None, frames(3 * FRAMES), true).unwrap();
    block.iter().for_each(|&frame| write(&heap, frame, true));
    // There is no credit left for this one, so freeing it looks at the loans.
    use_densely(&heap, FRAMES);
    let purges = heap.activity().purges;
    fill_and_free(&heap, block);
    (0..3).for_each(|_| use_densely(&heap, FRAMES));
    assert_eq!(heap.activity().purges, purges);
}

#[test]
fn loops_of_dense_ones_stay_warm() {
    // All of a step's blocks are allocated before any is written.
    let gradients = |heap: &Heap<FakeOs>, _: &mut Vec<Extent>| {
        for block in [(); 3].map(|()| zeroed(heap, None)) {
            fill_and_free(heap, block);
        }
    };
    // As `a = zeros(); a += 1`: the new block is still blank when the old one is freed.
    let rebinding = |heap: &Heap<FakeOs>, kept: &mut Vec<Extent>| {
        fill_and_free(heap, std::mem::replace(kept, zeroed(heap, None)));
        kept.iter().for_each(|&frame| write(heap, frame, true));
    };
    let steps = [(gradients as fn(&_, &mut _), true), (gradients, false), (rebinding, false)];
    for (tells, (step, keeps_table)) in
        [true, false].into_iter().flat_map(|it| steps.map(|step| (it, step)))
    {
        let heap = heap_on(Machine { tells, ..Machine::default() });
        if keeps_table {
            fill_and_free(&heap, zeroed(&heap, None));
            zeroed(&heap, None);
        }
        let mut kept = zeroed(&heap, None);
        (0..3).for_each(|_| step(&heap, &mut kept));
        let state = || (heap.resident(), heap.activity().purges, heap.os().state().counts.huge);
        let warm = state();
        (0..10).for_each(|_| step(&heap, &mut kept));
        assert_eq!(state(), warm);
    }
}
