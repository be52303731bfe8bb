//! Checks every invariant of a heap that no thread is using. For loom and the fuzzers.

use core::alloc::Layout;
use std::collections::{HashMap, HashSet};

use super::by_pointer::usable_size;
use super::parts::Parts;
use crate::geometry::{GROUP, HUGE_PAGE, PAGE, REGION};
use crate::os::{Extent, Os};
use crate::pages::{Entry, Kind, Page, Run, Summary, coalesce};
use crate::records::Id;
use crate::spans::{Class, Tag, level};
use crate::sync::Relaxed;
use crate::thread_cache::Local;

/// See [`Heap::check`](super::Heap::check). `counted` is the bytes that the heap says are live.
///
/// # Safety
///
/// No other thread uses the heap or any of its caches during the call.
pub unsafe fn check(
    parts: &Parts<impl Os>,
    live: impl IntoIterator<Item = (usize, Layout)>,
    counted: usize,
) -> Vec<Extent> {
    let (mut small, mut owned, mut parked) = (Vec::new(), Vec::new(), HashSet::new());
    let mut live_bytes = pages_apart(parts) * PAGE;
    for (addr, layout) in live {
        assert!(
            usable_size(parts.pages(), addr) >= Some(layout.size()),
            "{addr:#x} cannot hold {layout:?}"
        );
        match Class::of(layout) {
            Some(class) => small.push((addr, class)),
            None if parts.pages().apart().find(addr).is_some() => {}
            None => {
                let run = large_run(parts, Page::containing(addr));
                live_bytes += run.len() * PAGE;
                owned.push(run);
            }
        }
    }
    live_bytes += small.iter().map(|(_, class)| class.size()).sum::<usize>();
    assert_eq!(counted, live_bytes, "the threads' figures are wrong");
    for cache in parts.threads().caches() {
        // SAFETY: the caller's contract.
        let local = unsafe { Local::new(cache) };
        for class in Class::all() {
            small.extend(local.peek_bin(class).iter().map(|block| (block.get(), class)));
        }
        let (reserve, spans) = cache.reserve().contents();
        let blocks =
            cache.large().contents().inspect(|&run| assert_eq!(large_run(parts, run.start), run));
        owned.extend(blocks.chain(reserve));
        spans.for_each(|id| assert!(parked.insert(id), "{id:?} is parked twice"));
    }
    for &run in &owned {
        assert_eq!(
            parts.pages().map().count(run, |word| word.cold()),
            0,
            "{run:?} is in use but not counted"
        );
    }

    let spans = check_spans(parts, &small, &parked);
    let warm = spans.iter().map(|&run| run.len() - parts.pages().map().cold_pages(run));
    assert_eq!(parts.free_list().pages(), warm.sum(), "the count of the spans' pages is wrong");
    owned.extend(spans);
    check_summaries(parts);
    check_pages(parts, owned)
}

fn pages_apart(parts: &Parts<impl Os>) -> usize {
    parts.pages().apart().blocks().map(Run::len).sum()
}

fn large_run(parts: &Parts<impl Os>, start: Page) -> Run {
    match parts.pages().map().entry(start) {
        Entry::Large { pages, .. } => Run::new(start, pages),
        entry => panic!("the large block at {start:?} is entered as {entry:?}"),
    }
}

/// Checks that each block of each span is either free or one of `taken`. Returns the spans' runs.
fn check_spans(parts: &Parts<impl Os>, taken: &[(usize, Class)], parked: &HashSet<Id>) -> Vec<Run> {
    let mut taken_from: HashMap<Id, HashSet<usize>> = HashMap::new();
    for &(addr, class) in taken {
        let Entry::Span(id) = parts.pages().map().entry(Page::containing(addr)) else {
            panic!("{addr:#x} has no span")
        };
        assert_eq!(
            usable_size(parts.pages(), addr),
            Some(class.size()),
            "{addr:#x} is no block of {class:?}"
        );
        let pages =
            Run::between(Page::containing(addr), Page::containing(addr + class.size() - 1) + 1);
        assert_eq!(
            parts.pages().map().count(pages, |word| word.cold()),
            0,
            "{addr:#x} is in use but not counted"
        );
        let block = class.block_at(addr - parts.free_list().spans().get(id).run().start.addr());
        assert!(taken_from.entry(id).or_default().insert(block), "{addr:#x} is handed out twice");
    }
    let mut listed = HashMap::new();
    for (id, class) in parts.free_list().listed() {
        assert!(listed.insert(id, class).is_none(), "{id:?} is on two lists");
    }

    let mut runs = Vec::new();
    // A descriptor that was never opened is one whose number a failure used up.
    for (id, span) in parts.free_list().spans().iter().filter(|(_, span)| span.start() != Page(0)) {
        let (state, class, taken) =
            (span.state(), span.class(), taken_from.remove(&id).unwrap_or_default());
        assert_eq!(state.is_parked(), parked.contains(&id), "{id:?} is {state:?}");
        if state.is_retired() {
            assert!(
                listed.contains_key(&id) && taken.is_empty(),
                "{id:?} is retired, and lost or in use"
            );
            continue;
        }
        assert_eq!(
            listed.get(&id),
            state.is_linked().then_some(&Some(class)),
            "{id:?} is {state:?}"
        );
        assert!(
            state.is_linked() || span.free_blocks() == 0,
            "{id:?} has blocks that no list leads to"
        );
        assert!(
            state.is_parked() || !taken.is_empty(),
            "{id:?} is empty and nobody will retire it"
        );
        assert_eq!(span.free_blocks() + taken.len(), class.span_blocks(), "{id:?} has lost blocks");
        let words: Vec<u64> = span.words().iter().map(|word| word.load(Relaxed)).collect();
        let levels = words.iter().enumerate().map(|(index, &bits)| level(class, index, bits));
        assert_eq!(state.levels(), levels.sum(), "{id:?} is miscounted");
        assert!(!state.is_held(), "{id:?} is still held");
        assert!(
            state.is_purged() || parts.pages().map().count(span.run(), |word| word.cold()) == 0,
            "{id:?} has cold pages that nobody will count"
        );
        assert!(
            taken.iter().all(|block| words[block / 64] >> (block % 64) & 1 == 0),
            "{id:?} frees a live block"
        );
        for page in span.run().cut(1).map(|page| page.start) {
            assert_eq!(parts.pages().map().entry(page), Entry::Span(id));
            assert_eq!(parts.pages().map().tag(page), Tag::of_span(span.start(), class).0);
        }
        runs.push(span.run());
    }
    runs
}

fn check_summaries(parts: &Parts<impl Os>) {
    for (region, used) in parts.pages().map().regions() {
        let groups = used.cut(GROUP).map(|group| (group, region.group(group)));
        for (part, summaries) in groups.chain([(used.outer(REGION), region.whole())]) {
            for kind in Kind::ALL {
                if let Some(summary) = summaries.get(kind) {
                    let runs = parts.pages().map().select(part, |word| word.free(kind));
                    assert_eq!(
                        summary,
                        Summary::of(part, runs),
                        "the {kind:?} summary of {part:?} is wrong"
                    );
                }
            }
        }
    }
}

/// Checks that each mapped page is either free or in one of `owned`. Returns the cold ones.
fn check_pages(parts: &Parts<impl Os>, mut owned: Vec<Run>) -> Vec<Extent> {
    let map = parts.pages().map();
    let (mut mapped, mut cold, mut warm) = (Vec::new(), Vec::new(), pages_apart(parts));
    for (_, used) in map.regions() {
        mapped.extend(used.cut(HUGE_PAGE).filter(|page| map.is_mapped(page.start)));
        warm += map.count(used, |word| word.warm());
        for free in map.select(used, |word| word.free(Kind::Any)) {
            assert_eq!(map.entry(free.start), Entry::None, "{free:?} is free but entered");
            assert_eq!(map.tag(free.start), Tag::NONE.0, "{free:?} is free but tagged");
            owned.push(free);
        }
    }
    assert_eq!(parts.pages().memory().resident().get(), warm, "the count of warm pages is wrong");
    let owed = mapped.iter().filter(|run| map.is_owed(run.start));
    let owed = owed
        .inspect(|&&run| assert!(map.cold_pages(run) < HUGE_PAGE, "{run:?} is cold but owed"))
        .count();
    assert_eq!(parts.pages().memory().debt().owed(), owed, "the debt is miscounted");
    owned.sort_by_key(|run| run.start);
    let mapped: Vec<Run> = coalesce(mapped.into_iter()).collect();
    assert_eq!(
        coalesce(owned.into_iter()).collect::<Vec<_>>(),
        mapped,
        "pages are lost or owned twice"
    );
    for run in mapped {
        cold.extend(map.select(run, |word| word.cold()).map(Run::extent));
    }
    cold
}
