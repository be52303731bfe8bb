//! While there is an observer, no cache serves a call behind its back.

use loom::cell::Cell;
use tensalloc::internal::heap::{Local, ObserverSlot};
use tensalloc_loom::heap::{DEEP, HALF, World, model};

fn observe(world: &World, slot: &ObserverSlot<()>, observer: Option<&'static ()>) {
    slot.set(observer);
    slot.follow(|open| world.heap.set_observed(!open));
}

fn is_open(local: Local<'_>) -> bool {
    local.fast_class(HALF).is_some()
}

#[test]
fn a_new_observer_against_a_new_cache() {
    model(DEEP, |world| {
        let slot = ObserverSlot::empty();
        let new_cache = || {
            let local = world.heap.acquire_cache().unwrap();
            slot.follow(|open| local.cache().set_closed(Reason::Observed, !open));
            local
        };
        let ((), local) = world.race(|| observe(world, &slot, Some(&())), new_cache);
        assert!(!is_open(local));
    });
}

#[test]
fn starting_against_stopping() {
    model(DEEP, |world| {
        let (slot, local) = (ObserverSlot::empty(), world.cached().local.unwrap());
        world.race(|| observe(world, &slot, Some(&())), || observe(world, &slot, None));
        assert_eq!(is_open(local), slot.get().is_none());
    });
}

#[test]
fn whoever_finds_an_observer_sees_what_was_set_up_for_it() {
    model(DEEP, |world| {
        let (slot, is_ready) = (ObserverSlot::empty(), Cell::new(false));
        world.race(
            || {
                is_ready.set(true);
                slot.set(Some(&()));
            },
            || assert!(slot.get().is_none() || is_ready.get()),
        );
    });
}
