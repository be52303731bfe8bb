//! Moving idle huge pages under a new block and a block's own elsewhere, with calls that fail.

use tensalloc::internal::heap::{HUGE_PAGE, MoveError, PAGE};
use tensalloc_loom::heap::{Fault, SHALLOW, World, model, pages};

const ERRORS: [MoveError; 3] = [MoveError::Split, MoveError::Refused, MoveError::Broken];

/// Leaves one idle huge page with a live one behind it, so that a larger block has to go elsewhere.
fn idle_huge_page(world: &World) {
    let user = world.uncached();
    let [idle, _] = [(); 2].map(|()| user.alloc(pages(HUGE_PAGE)));
    user.cycle(pages(2 * HUGE_PAGE));
    world.heap.trim(None);
    user.free(idle);
}

/// Races a block that would take the idle huge page against `rival`, once the set-up has been seen to
/// make a move.
fn move_against(rival: fn(&World)) {
    model(SHALLOW, |world| {
        idle_huge_page(world);
        world.uncached().alloc_zeroed(pages(HUGE_PAGE + 1));
        assert_eq!(world.os().moved(), HUGE_PAGE);
    });
    model(SHALLOW, move |world| {
        idle_huge_page(world);
        let user = world.uncached();
        world.race(|| user.alloc_zeroed(pages(HUGE_PAGE + 1)), || rival(world));
    });
}

#[test]
fn a_move_against_a_claim_of_its_source() {
    move_against(|world| {
        world.uncached().alloc_zeroed(pages(2));
    });
}

#[test]
fn a_move_against_a_purge_of_its_source() {
    move_against(|world| {
        world.heap.trim(None);
    });
}

#[test]
fn a_failed_move_against_a_claim() {
    for error in ERRORS {
        model(SHALLOW, move |world| {
            idle_huge_page(world);
            world.os().inject(Fault::Move(error), 0);
            let user = world.uncached();
            world.race(|| user.alloc_zeroed(pages(HUGE_PAGE + 1)), || user.alloc_zeroed(pages(2)));
        });
    }
}

/// A block of two huge pages that cannot grow where it is.
fn hemmed_in(world: &World) -> usize {
    let user = world.uncached();
    let [block, _] = [pages(2 * HUGE_PAGE), pages(2)].map(|layout| user.alloc(layout));
    block
}

#[test]
fn relocation_against_a_claim() {
    model(SHALLOW, |world| {
        let (user, block) = (world.uncached(), hemmed_in(world));
        world.race(
            || user.realloc(block, (2 * HUGE_PAGE + 1) * PAGE),
            || user.alloc_zeroed(pages(2)),
        );
        assert!(world.os().moved() >= 2 * HUGE_PAGE);
    });
}

#[test]
fn a_relocation_that_fails_halfway_against_a_release() {
    model(SHALLOW, |world| {
        let (user, block) = (world.uncached(), hemmed_in(world));
        let neighbour = user.alloc(pages(2));
        // The two huge pages are tried together, then one moves and the other does not.
        world.os().inject(Fault::Move(MoveError::Split), 0);
        world.os().inject(Fault::Move(MoveError::Broken), 1);
        world.race(|| user.realloc(block, (2 * HUGE_PAGE + 1) * PAGE), || user.free(neighbour));
        assert!(world.os().has_failed());
    });
}

#[test]
fn merging_mappings_that_fails_against_a_claim() {
    model(SHALLOW, |world| {
        idle_huge_page(world);
        let user = world.uncached();
        user.cycle(pages(HUGE_PAGE + 1));
        world.os().inject(Fault::Remap, 0);
        let (_, block) = world.race(|| world.heap.trim(None), || user.alloc_zeroed(pages(2)));
        // The block may have kept the huge page from being mapped afresh so far.
        user.free(block);
        world.heap.trim(None);
        assert!(world.os().has_failed());
    });
}
