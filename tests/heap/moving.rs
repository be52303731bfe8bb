//! Moving pages: when it stops, and what a failure leaves.

use tensalloc::internal::heap::{Heap, MoveError};

use crate::model::caller::{Block, Caller};
use crate::model::fake::{FakeOs, HUGE_PAGE_BYTES, KIB, MIB, Machine};
use crate::support::{bytes, check, frames, heap_on};

/// Leaves `holes` idle frames apart from each other, then asks for as much in longer blocks.
/// Returns what is live, and the moves that it took.
fn fragment_and_refill(heap: &Heap<FakeOs>, holes: usize) -> (Vec<Block>, usize) {
    let (caller, before) = (Caller::uncached(heap), heap.os().counts().moves);
    let mut live = caller.free_some(caller.take(2 * holes, frames(1)), |index| index % 2 == 0);
    live.extend(caller.take(holes / 2, frames(2)));
    (live, heap.os().counts().moves - before)
}

#[test]
fn idle_frames_move_under_blocks_that_no_hole_fits() {
    let heap = heap_on(Machine::default());
    let (live, moves) = fragment_and_refill(&heap, 64);
    let usage = heap.usage();
    assert!(moves >= 48 && usage.peak < usage.live + usage.live / 10, "{moves} moves, {usage:?}");
    check(&heap, &live);
}

#[test]
fn scraps_go_back_once_under_a_block_that_dwarfs_the_heap() {
    let heap = heap_on(Machine::default());
    let caller = Caller::uncached(&heap);
    // No hole is a whole frame, so none can move.
    let mut live = caller.free_some(caller.take(24, bytes(512 * KIB)), |index| index % 2 == 0);
    live.extend(caller.take(1, frames(16)));
    let usage = heap.usage();
    assert!(usage.peak < usage.live + MIB, "{usage:?}");

    let purged = heap.os().counts().purged_bytes;
    caller.free_all(live.drain(6..));
    live.extend(caller.take(1, frames(17)));
    assert_eq!(heap.os().counts().purged_bytes, purged);
    check(&heap, &live);
}

#[test]
fn moves_stop_within_the_mapping_budget_and_resume_once_mappings_are_mended() {
    let budget = 2500;
    let heap = heap_on(Machine { mappings: budget, ..Machine::default() });
    let (caller, mappings) = (Caller::uncached(&heap), || heap.os().state().ledger.mappings());
    let (live, moves) = fragment_and_refill(&heap, 1400);
    assert!((100..1200).contains(&moves), "{moves} moves");
    assert!((moves..budget).contains(&mappings()), "{} mappings", mappings());
    let (more, moves) = fragment_and_refill(&heap, 16);
    assert_eq!(moves, 0);

    caller.free_all(live.into_iter().chain(more));
    heap.trim(None);
    assert!(mappings() <= 8, "{} mappings after a trim", mappings());
    let (live, moves) = fragment_and_refill(&heap, 16);
    assert!(moves > 0);
    check(&heap, &live);
}

#[test]
fn a_relocation_that_fails_at_any_piece_keeps_the_contents() {
    const PIECES: usize = 6;
    for error in [MoveError::Split, MoveError::Refused, MoveError::Broken] {
        for moved_first in 0..=PIECES {
            // With no room behind it, the block cannot grow in place.
            let heap = heap_on(Machine { packed: true, ..Machine::default() });
            let (os, caller) = (heap.os(), Caller::cached(&heap));
            let size = (PIECES + 1) * HUGE_PAGE_BYTES - 100 * KIB;
            let mut live = caller.take(1, bytes(size));
            let first = live[0].addr.next_multiple_of(HUGE_PAGE_BYTES);
            let whole = (live[0].addr + size - first) / HUGE_PAGE_BYTES;
            (0..whole)
                .for_each(|frame| os.state().ledger.set_apart(first + frame * HUGE_PAGE_BYTES));

            os.state().machine.failing_move = Some((moved_first, error));
            assert!(caller.realloc(&mut live[0], 3 * size));
            let (counts, failed) = (os.counts(), moved_first < whole);
            assert!(counts.moves >= moved_first.min(whole));
            assert_eq!(counts.copied_bytes >= size, failed, "{error:?} after {moved_first}");
            assert_eq!(counts.losses, usize::from(failed && error == MoveError::Broken));
            check(&heap, &live);

            // Whatever the failure left behind is reused, or left alone if it is lost.
            live.extend((0..32).map(|_| caller.alloc(frames(1), true).unwrap()));
            caller.free_all(live);
            heap.trim(caller.local);
            assert_eq!(heap.usage().resident, 0);
            check(&heap, &[]);
        }
    }
}

#[test]
fn phases_of_fixed_shapes_settle_into_making_no_system_calls() {
    for seed in 0..20 {
        let heap = heap_on(Machine::default());
        let (caller, mut rng) = (Caller::cached(&heap), fastrand::Rng::with_seed(seed));
        // The loop starts with its warm pages scattered between blocks that stay.
        let pinned = caller.free_some(caller.take(64, frames(1)), |index| index % 2 == 0);
        let shapes = [(); 4].map(|()| rng.usize(3 * MIB..16 * MIB));
        let step = || {
            shapes
                .iter()
                .for_each(|&size| caller.free_all(caller.take(48 * MIB / size, bytes(size))));
            heap.os().counts()
        };
        let counts: Vec<_> = (0..20).map(|_| step()).collect();
        assert!(counts[0].moves > 0);
        assert_eq!(counts[9], counts[19], "{shapes:?} did not settle");
        check(&heap, &pinned);
    }
}
