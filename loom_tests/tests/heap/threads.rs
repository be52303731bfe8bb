//! Caches that change hands, and large caches and span reserves that other threads empty.

use std::ptr;

use tensalloc_loom::heap::{DEEP, Fault, HALF, MIDDLING, User, model, pages};

fn share_a_cache(one: User<'_>, other: User<'_>) -> bool {
    ptr::eq(one.local.unwrap().cache(), other.local.unwrap().cache())
}

#[test]
fn caching_a_large_block_against_a_thief() {
    model(DEEP, |world| {
        let owner = world.cached();
        let block = owner.alloc(pages(2));
        world.race(|| owner.free(block), || world.heap.trim(None));
    });
}

#[test]
fn caching_a_large_block_against_a_limit_that_purges_it() {
    model(DEEP, |world| {
        let owner = world.cached();
        let block = owner.alloc(pages(2));
        world.race(|| owner.free(block), || world.heap.set_limit(None, Some(0)));
    });
}

#[test]
fn taking_a_cached_large_block_against_a_thief() {
    model(MIDDLING, |world| {
        let owner = world.cached();
        owner.cycle(pages(2));
        world.race(|| owner.cycle(pages(2)), || world.heap.decay());
    });
}

#[test]
fn a_span_reserve_against_a_thief() {
    model(MIDDLING, |world| {
        world.uncached().cycle(pages(6));
        let owner = world.cached();
        // The first reserve is one span long. The second is two, of which one is left.
        for _ in 0..4 {
            owner.alloc(HALF);
        }
        world.race(|| owner.alloc(HALF), || world.heap.decay());
    });
}

#[test]
fn parking_a_new_span_against_a_thief() {
    model(MIDDLING, |world| {
        world.uncached().cycle(pages(2));
        let owner = world.cached();
        world.race(
            || {
                owner.cycle(HALF);
                owner.exit();
            },
            || world.heap.decay(),
        );
    });
}

#[test]
fn exit_against_a_new_thread() {
    model(DEEP, |world| {
        let old = world.cached();
        old.cycle(HALF);
        let ((), new) = world.race(|| old.exit(), || world.cached());
        new.alloc(HALF);
    });
}

#[test]
fn two_new_threads_get_a_cache_each() {
    for spare in [false, true] {
        model(DEEP, move |world| {
            if spare {
                world.cached().exit();
            }
            let (one, other) = world.race(|| world.cached(), || world.cached());
            assert!(!share_a_cache(one, other));
        });
    }
}

#[test]
fn a_number_that_a_failure_uses_up_is_nobodys_cache() {
    model(DEEP, |world| {
        // A chunk holds one cache, so the second number can be taken before its chunk fails.
        world.os().inject(Fault::Create, 1);
        let acquire = || world.heap.acquire_cache();
        let (one, other) = world.race(acquire, acquire);
        let last = world.cached().local.unwrap();
        assert!(
            one.is_some() != other.is_some()
                && !ptr::eq(one.or(other).unwrap().cache(), last.cache())
        );
        world.heap.trim(None);
    });
}

#[test]
fn one_of_two_new_threads_adopts_an_orphan() {
    model(DEEP, |world| {
        let dead = world.cached();
        dead.cycle(HALF);
        world.os().exit_threads();
        let (one, other) = world.race(|| world.cached(), || world.cached());
        assert_ne!(share_a_cache(one, dead), share_a_cache(other, dead));
        assert_eq!(world.heap.usage().live, 0);
    });
}

#[test]
fn a_cache_that_was_given_back_is_no_orphan() {
    model(DEEP, |world| {
        let old = world.cached();
        let ((), new) = world.race(
            || {
                old.exit();
                world.os().exit_threads();
            },
            || world.cached(),
        );
        // Had the cache been both adopted and kept as a spare, this would get it again.
        assert!(!share_a_cache(new, old) || !share_a_cache(world.cached(), old));
    });
}
