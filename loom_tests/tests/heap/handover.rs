//! Single words of the heap that pass memory from one thread to another. A cell stands for that memory.
//!
//! No model of the whole heap can tell whether these words order enough. Either a fence with another duty
//! follows them there, or the fault would be a load that reads a later store, which loom never tries.

use loom::cell::Cell;
use tensalloc::internal::heap::{
    Blank, Cache, Claim, Class, HugePage, Local, Page, Region, Run, RunSlot, Span,
};
use tensalloc_loom::heap::QUARTER;
use tensalloc_loom::{explore, race};

#[test]
fn whoever_claims_pages_uses_them_after_their_last_holder() {
    explore(3, || {
        let (region, contents) = (Region::blank(), Cell::new(0));
        let pages = region.word(Run::new(Page(0), 2));
        let release = || {
            contents.set(1);
            pages.release();
        };
        race(release, || assert!(!pages.claim() || contents.get() == 1));
    });
}

#[test]
fn whoever_takes_a_cached_large_block_uses_it_after_the_caches_owner() {
    explore(3, || {
        let (slot, contents) = (RunSlot::blank(), Cell::new(0));
        let put = || {
            contents.set(1);
            // SAFETY: nothing touches the pages.
            slot.put(unsafe { Claim::assume(Run::new(Page(0), 2)) });
        };
        race(put, || assert!(slot.take().map(Claim::into_run).is_none() || contents.get() == 1));
    });
}

#[test]
fn advice_for_a_huge_page_comes_after_the_move_that_preceded_following_it() {
    explore(3, || {
        let (page, is_moved) = (HugePage::blank(), Cell::new(false));
        let move_and_follow = || {
            is_moved.set(true);
            page.follow();
        };
        race(move_and_follow, || assert!(!page.begin_advice() || is_moved.get()));
    });
}

#[test]
fn a_thief_and_an_owner_in_a_slow_path_use_the_bins_in_turn() {
    explore(3, || {
        let (cache, uses) = (Cache::blank(), Cell::new(0));
        // SAFETY: no other thread acts as the cache's owner.
        let owner = unsafe { Local::new(&cache) };
        let use_bins = || uses.set(uses.get() + 1);
        let (refilled, stole) = race(
            || owner.bins().map(|_token| use_bins()),
            || cache.begin_theft().map(|_token| use_bins()),
        );
        assert_eq!(uses.get(), refilled.into_iter().chain(stole).count());
    });
}

#[test]
fn a_descriptor_is_reused_only_after_the_thread_that_retired_it_has_read_it() {
    explore(3, || {
        let (span, is_reopened) = (Span::blank(), Cell::new(false));
        let class = Class::of(QUARTER).unwrap();
        let run = Run::new(Page(0), class.span_pages());
        // SAFETY: nothing touches the pages.
        span.open(unsafe { Claim::assume(run) }, class);
        assert!(span.hold().is_ok_and(|hold| hold.end().park));
        let retire = || {
            assert!(!is_reopened.get());
            assert_eq!(span.unpark().map(Claim::into_run), Some(run));
        };
        race(retire, || span.is_reusable().then(|| is_reopened.set(true)));
    });
}
