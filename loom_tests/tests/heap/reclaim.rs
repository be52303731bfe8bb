//! Giving pages back while others allocate, and the flag that starts and stops the reclaimer.

use std::time::Duration;

use tensalloc::internal::heap::Clocks;
use tensalloc_loom::heap::{DEEP, Fault, MIDDLING, WHOLE, World, model, pages};

const START: Clocks = Clocks { now: Duration::ZERO, cpu: Duration::ZERO };

#[test]
fn trim_against_a_zeroed_block() {
    for purge_fails in [false, true] {
        model(MIDDLING, move |world| {
            let user = world.uncached();
            user.cycle(pages(3));
            if purge_fails {
                world.os().inject(Fault::Purge, 0);
            }
            world.race(|| world.heap.trim(None), || user.alloc_zeroed(pages(2)));
        });
    }
}

#[test]
fn decay_against_reuse() {
    model(MIDDLING, |world| {
        let user = world.uncached();
        user.cycle(pages(4));
        world.heap.decay();
        world.race(|| world.heap.decay(), || user.cycle(pages(2)));
        (0..2).for_each(|_| world.heap.decay());
        // What the user has come back for may stay.
        assert!(world.resident() <= 2);
        world.heap.trim(None);
        assert_eq!(world.resident(), 0);
    });
}

/// Starts the reclaimer, and leaves the heap small enough for it to stop.
fn about_to_stop(world: &World) {
    world.uncached().cycle(pages(2));
    assert!(world.heap.demand().take_start());
    world.heap.trim(None);
}

#[test]
fn growth_against_the_reclaimers_exit_leaves_it_running_or_due() {
    model(DEEP, |world| {
        about_to_stop(world);
        let (next_tick, _) =
            world.race(|| world.heap.tick(START, true), || world.uncached().alloc(pages(2)));
        assert_ne!(next_tick.is_some(), world.heap.demand().is_due());
    });
}

#[test]
fn a_purged_span_that_fills_against_the_reclaimers_exit_leaves_it_running_or_due() {
    model(DEEP, |world| {
        let user = world.uncached();
        user.alloc(WHOLE);
        about_to_stop(world);
        let (next_tick, _) = world.race(|| world.heap.tick(START, true), || user.alloc(WHOLE));
        assert_ne!(next_tick.is_some(), world.heap.demand().is_due());
    });
}

#[test]
fn one_of_two_threads_starts_the_reclaimer() {
    model(DEEP, |world| {
        world.uncached().alloc(pages(2));
        let start = || world.heap.demand().take_start();
        let (one, other) = world.race(start, start);
        assert_ne!(one, other);
    });
}
