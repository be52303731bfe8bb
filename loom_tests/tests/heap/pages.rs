//! Claims, summaries, growth and the limit.

use std::iter;

use tensalloc::internal::heap::{HUGE_PAGE, PAGE};
use tensalloc_loom::heap::{DEEP, Fault, MIDDLING, SHALLOW, WHOLE, aligned, model, pages};

#[test]
fn claim_against_claim_across_two_words() {
    model(DEEP, |world| {
        let user = world.uncached();
        user.alloc(pages(5));
        user.cycle(pages(11));
        world.race(|| user.alloc(pages(4)), || user.alloc(pages(2)));
    });
}

#[test]
fn claim_against_release() {
    model(MIDDLING, |world| {
        let user = world.uncached();
        let [block, _] = [pages(10), pages(2)].map(|layout| user.alloc(layout));
        world.race(|| user.alloc_zeroed(pages(2)), || user.free(block));
    });
}

#[test]
fn neighbours_that_are_released_at_once_join() {
    model(DEEP, |world| {
        let user = world.uncached();
        let [low, high] = [pages(3), pages(7)].map(|layout| user.alloc(layout));
        world.race(|| user.free(low), || user.free(high));
        assert_eq!(user.alloc(pages(10)), low);
    });
}

#[test]
fn summarising_against_release() {
    model(DEEP, |world| {
        let user = world.uncached();
        // Taking warm pages leaves the summaries unknown.
        user.cycle(pages(16));
        let [block, _] = [pages(2), pages(14)].map(|layout| user.alloc(layout));
        // The search finds no warm run, and the limit stops it from going on to change anything.
        world.heap.set_limit(None, Some(16 * PAGE));
        let (found, ()) = world.race(|| user.try_alloc(pages(17)), || user.free(block));
        assert_eq!(found, None);
    });
}

#[test]
fn summarising_a_region_from_its_groups_against_release() {
    model(DEEP, |world| {
        let user = world.uncached();
        user.cycle(pages(16));
        let [block, _] = [pages(2), pages(14)].map(|layout| user.alloc(layout));
        world.heap.set_limit(None, Some(16 * PAGE));
        // The first search summarises the groups, and the next one the region.
        let search = || assert_eq!(user.try_alloc(pages(17)), None);
        search();
        world.race(search, || user.free(block));
    });
}

#[test]
fn a_summary_that_is_under_way_against_a_release_and_another() {
    model(MIDDLING, |world| {
        let user = world.uncached();
        user.cycle(pages(16));
        let [block, _] = [pages(2), pages(14)].map(|layout| user.alloc(layout));
        world.heap.set_limit(None, Some(16 * PAGE));
        let search = || assert_eq!(user.try_alloc(pages(17)), None);
        world.race(search, || {
            user.free(block);
            search();
        });
    });
}

#[test]
fn a_crowded_thread_finds_the_warm_pages_before_its_place() {
    model(MIDDLING, |world| {
        let user = world.uncached();
        // In address order: cold pages, warm ones, and a live block that has the other huge pages.
        let [cold, warm, _] = [2, 6, 24].map(|count| user.alloc(pages(count)));
        user.free(cold);
        world.heap.trim(None);
        user.free(warm);
        let (one, other) = (world.cached(), world.cached());
        world.race(|| one.alloc(pages(2)), || [(); 2].map(|()| other.alloc(pages(2))));
        assert_eq!(world.resident(), 30);
    });
}

#[test]
fn a_thread_that_loses_cold_pages_comes_back_for_those_it_passed_over() {
    model(SHALLOW, |world| {
        let user = world.uncached();
        let [_, cold, _] = [2, 6, 8].map(|count| user.alloc(pages(count)));
        user.free(cold);
        world.heap.trim(None);
        let (one, other) = (world.cached(), world.cached());
        world.os().inject(Fault::MapAt, 0);
        // If the longer request loses, nothing fits behind the run that it lost.
        world.race(|| one.alloc(pages(2)), || other.alloc(pages(4)));
        assert!(!world.os().has_failed(), "the heap tried to grow");
    });
}

#[test]
fn the_first_two_calls_each_map_and_make_metadata() {
    model(SHALLOW, |world| {
        let user = world.uncached();
        world.race(|| user.alloc(pages(2)), || user.alloc(pages(2)));
    });
}

#[test]
fn growth_against_growth_that_fails() {
    for fault in [Fault::MapAt, Fault::Create] {
        model(SHALLOW, move |world| {
            let user = world.uncached();
            user.alloc(pages(32));
            world.os().inject(fault, 0);
            world.race(|| user.alloc(pages(8)), || user.alloc(pages(8)));
            assert!(world.os().has_failed());
        });
    }
}

#[test]
fn growing_in_place_against_a_claim_of_the_pages_behind() {
    model(DEEP, |world| {
        let user = world.uncached();
        let block = user.alloc(pages(2));
        user.cycle(pages(10));
        world.race(|| user.realloc(block, 4 * PAGE), || user.alloc(pages(2)));
    });
}

#[test]
fn the_limit_has_room_for_one_of_two() {
    model(SHALLOW, |world| {
        let user = world.uncached();
        user.alloc(pages(2));
        world.heap.set_limit(None, Some(5 * PAGE));
        let (one, other) = world.race(|| user.try_alloc(pages(2)), || user.try_alloc(pages(3)));
        assert_ne!(one.is_some(), other.is_some());
        assert!(world.heap.usage().peak <= 5 * PAGE);
    });
}

#[test]
fn the_limit_counts_a_purged_span_that_fills_again() {
    model(SHALLOW, |world| {
        let user = world.uncached();
        user.alloc(WHOLE);
        world.heap.trim(None);
        world.heap.set_limit(None, Some(3 * PAGE));
        let (small, large) = world.race(|| user.try_alloc(WHOLE), || user.try_alloc(pages(2)));
        assert!(small.is_none() || large.is_none());
        assert!(world.resident() <= 3);
    });
}

#[test]
fn unmapping_free_huge_pages_against_a_claim_of_one() {
    model(SHALLOW, |world| {
        let user = world.uncached();
        // With every address in use, two huge pages are freed that do not touch.
        let [low, _, high, _] = [1, 1, 1, 9].map(|count| user.alloc(pages(count * HUGE_PAGE)));
        [low, high].into_iter().for_each(|block| user.free(block));
        let (too_long, _) =
            world.race(|| user.try_alloc(pages(HUGE_PAGE + 1)), || user.alloc_zeroed(pages(2)));
        assert_eq!(too_long, None);
    });
}

#[test]
fn the_last_hole_serves_an_aligned_block_that_just_fits() {
    model(SHALLOW, |world| {
        let user = world.uncached();
        let blocks: Vec<usize> = iter::from_fn(|| user.try_alloc(pages(2))).collect();
        user.free(blocks[2]);
        // A search in vain leaves summaries, by which the hole is shorter than the alignment.
        assert_eq!(user.try_alloc(pages(3)), None);
        assert_eq!(user.try_alloc(aligned(2 * PAGE, 4 * PAGE)), Some(blocks[2]));
    });
}
