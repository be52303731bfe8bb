//! A span that is held in place, to be purged, while other threads need it.

use tensalloc::internal::heap::PAGE;
use tensalloc_loom::heap::{MIDDLING, WHOLE, model, pages};

#[test]
fn purging_against_purging() {
    model(MIDDLING, |world| {
        let user = world.uncached();
        user.alloc(WHOLE);
        world.race(|| world.heap.trim(None), || world.heap.trim(None));
        assert_eq!(world.resident(), 1);
        user.alloc(WHOLE);
        assert_eq!(world.resident(), 2);
    });
}

#[test]
fn purging_against_a_block_that_comes_and_goes() {
    model(MIDDLING, |world| {
        let user = world.uncached();
        user.alloc(WHOLE);
        world.race(|| world.heap.trim(None), || user.cycle(WHOLE));
        world.heap.trim(None);
        assert_eq!(world.resident(), 1);
    });
}

#[test]
fn a_span_that_is_refused_to_the_thread_that_linked_it_is_linked_by_its_holder() {
    model(MIDDLING, |world| {
        let user = world.uncached();
        let [listed, _, full, _] = [(); 4].map(|()| user.alloc(WHOLE));
        user.free(listed);
        world.race(
            || world.heap.trim(None),
            || {
                user.free(full);
                user.alloc(WHOLE)
            },
        );
    });
}

#[test]
fn a_span_that_is_refused_to_a_refill_is_linked_by_a_free() {
    model(MIDDLING, |world| {
        let user = world.uncached();
        let [held, other] = [(); 2].map(|()| user.alloc(WHOLE));
        user.free(other);
        // The next decay purges the span, and does not sweep the lists as a trim would.
        world.heap.decay();
        // The last refill can come upon the span again, still held, with every block free.
        world.race(
            || world.heap.decay(),
            || {
                let blocks = [(); 2].map(|()| user.alloc(WHOLE));
                user.free(held);
                (blocks, user.alloc(WHOLE))
            },
        );
    });
}

#[test]
fn purging_against_unparking() {
    model(MIDDLING, |world| {
        let owner = world.cached();
        let last = owner.alloc(WHOLE);
        owner.free(last);
        // The exit empties the bin, which parks the span, and then the span reserve.
        world.race(|| world.heap.trim(None), || owner.exit());
        assert_eq!(world.heap.usable_size(last), None);
    });
}

#[test]
fn a_refill_that_the_limit_refuses_against_the_last_free() {
    model(MIDDLING, |world| {
        let user = world.uncached();
        let last = user.alloc(WHOLE);
        user.alloc(pages(2));
        world.heap.set_limit(None, Some(2 * PAGE));
        let (refused, ()) = world.race(|| user.try_alloc(WHOLE), || user.free(last));
        assert_eq!((refused, world.resident()), (None, 2));
    });
}
