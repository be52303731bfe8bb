//! The free list, and the life of a span.

use tensalloc_loom::heap::{
    CRUMB, DEEP, Fault, HALF, MIDDLING, QUARTER, SHALLOW, WHOLE, World, model, pages,
};

/// Leaves warm pages in the page heap, so that a new span needs no more than a claim.
fn warm_up(world: &World) {
    world.uncached().cycle(pages(6));
}

/// Fills `N` spans of two blocks.
fn full_spans<const N: usize>(world: &World) -> [[usize; 2]; N] {
    [(); N].map(|()| [(); 2].map(|()| world.uncached().alloc(HALF)))
}

#[test]
fn pop_against_pop_pop_push() {
    model(MIDDLING, |world| {
        let user = world.uncached();
        let [below, top] = full_spans(world);
        user.free(below[0]);
        user.free(top[0]);
        // The second side puts the top span back on the list, without the one that was below it.
        world.race(
            || user.alloc(HALF),
            || {
                let [first, _] = [(); 2].map(|()| user.alloc(HALF));
                user.free(first);
            },
        );
    });
}

#[test]
fn pop_against_push() {
    model(DEEP, |world| {
        let user = world.uncached();
        let [listed, full] = full_spans(world);
        user.free(listed[0]);
        world.race(|| user.alloc(HALF), || user.free(full[0]));
    });
}

#[test]
fn refill_against_flush() {
    model(DEEP, |world| {
        let user = world.uncached();
        let blocks = [(); 4].map(|()| user.alloc(QUARTER));
        user.free(blocks[2]);
        let (taken, ()) = world.race(|| user.alloc(QUARTER), || user.free(blocks[0]));
        assert!(taken == blocks[0] || taken == blocks[2]);
    });
}

#[test]
fn refill_against_a_flush_into_a_span_that_has_run_out() {
    model(MIDDLING, |world| {
        let user = world.uncached();
        let [listed, full] = full_spans(world);
        user.free(listed[0]);
        world.race(
            || [(); 2].map(|()| user.alloc(HALF)),
            || [full[0], listed[1]].map(|block| user.free(block)),
        );
    });
}

#[test]
fn a_span_that_one_thread_links_and_unlinks_is_linked_by_another() {
    model(SHALLOW, |world| {
        let user = world.uncached();
        let [listed, full] = full_spans(world);
        user.free(listed[0]);
        world.race(
            || {
                user.free(full[0]);
                [(); 2].map(|()| user.alloc(HALF))
            },
            || user.free(full[1]),
        );
    });
}

#[test]
fn the_last_two_flushes_retire_a_span_once() {
    model(DEEP, |world| {
        let user = world.uncached();
        let [[one, other]] = full_spans(world);
        world.race(|| user.free(one), || user.free(other));
        assert_eq!(world.heap.usable_size(one), None);
    });
}

#[test]
fn refill_against_retiring() {
    model(MIDDLING, |world| {
        warm_up(world);
        let user = world.uncached();
        let last = user.alloc(HALF);
        world.race(|| user.alloc(HALF), || user.free(last));
    });
}

#[test]
fn refill_against_a_new_span() {
    model(SHALLOW, |world| {
        warm_up(world);
        let user = world.uncached();
        world.race(|| user.alloc(HALF), || user.alloc(HALF));
    });
}

#[test]
fn a_descriptor_is_reused_for_another_class_while_its_span_retires() {
    model(MIDDLING, |world| {
        warm_up(world);
        let user = world.uncached();
        let last = user.alloc(HALF);
        // A third descriptor is made only after the retired ones have been collected.
        user.alloc(QUARTER);
        world.race(|| user.alloc(WHOLE), || user.free(last));
    });
}

/// Leaves a list with a span that has one free block, and a retired one above it.
fn retired_above_listed(world: &World) -> usize {
    let user = world.uncached();
    let [listed, retired] = full_spans(world);
    [listed[0], retired[0], retired[1]].into_iter().for_each(|block| user.free(block));
    listed[0]
}

#[test]
fn a_sweep_against_a_pop() {
    model(MIDDLING, |world| {
        let (user, free) = (world.uncached(), retired_above_listed(world));
        let (_, taken) = world.race(|| world.heap.trim(None), || user.alloc(HALF));
        // A pop that finds the span in the sweep's hand opens another.
        assert!(taken == free || [(); 2].map(|()| user.alloc(HALF)).contains(&free));
    });
}

#[test]
fn a_sweep_against_a_sweep() {
    model(SHALLOW, |world| {
        let free = retired_above_listed(world);
        world.race(|| world.heap.trim(None), || world.heap.trim(None));
        assert_eq!(world.uncached().alloc(HALF), free);
    });
}

#[test]
fn a_number_that_a_failure_uses_up_describes_no_span() {
    model(SHALLOW, |world| {
        warm_up(world);
        let user = world.uncached();
        user.alloc(HALF);
        // The first chunk has one descriptor left, and the second cannot be made at first.
        world.os().inject(Fault::Create, 0);
        world.race(|| user.try_alloc(QUARTER), || user.try_alloc(WHOLE));
        assert!(world.os().has_failed());
        user.try_alloc(CRUMB);
        world.heap.trim(None);
    });
}

#[test]
fn parking_against_a_refill_that_empties_the_span_again() {
    model(MIDDLING, |world| {
        warm_up(world);
        let (owner, other) = (world.cached(), world.uncached());
        let last = owner.alloc(HALF);
        world.race(
            || {
                owner.free(last);
                owner.exit();
            },
            || other.cycle(HALF),
        );
    });
}

#[test]
fn a_parked_span_is_purged_only_after_its_last_user() {
    model(MIDDLING, |world| {
        let (owner, other) = (world.cached(), world.uncached());
        let last = owner.alloc(HALF);
        // Over the limit, pages are purged as soon as their span retires.
        world.heap.set_limit(None, Some(0));
        owner.free(last);
        world.race(|| owner.exit(), || other.try_alloc(HALF).map(|block| other.free(block)));
        assert_eq!(world.resident(), 0);
    });
}

#[test]
fn purging_a_span_against_a_refill() {
    model(MIDDLING, |world| {
        warm_up(world);
        let user = world.uncached();
        user.alloc(WHOLE);
        world.heap.decay();
        world.race(|| world.heap.decay(), || user.alloc(WHOLE));
    });
}

#[test]
fn purging_a_span_against_the_last_flush() {
    model(MIDDLING, |world| {
        let user = world.uncached();
        let last = user.alloc(WHOLE);
        world.race(|| world.heap.trim(None), || user.free(last));
        world.heap.trim(None);
        assert_eq!(world.resident(), 0);
    });
}

#[test]
fn purging_a_span_against_a_new_span() {
    model(SHALLOW, |world| {
        let user = world.uncached();
        // The descriptor that is about to be reused last described pages that are now a live block.
        let old = user.cycle(WHOLE);
        assert_eq!(user.alloc(pages(2)), old);
        world.race(|| world.heap.trim(None), || user.alloc(WHOLE));
    });
}
