//! Checks every invariant of a heap that no thread is using. For loom and the fuzzers.

use core::alloc::Layout;
use std::collections::{HashMap, HashSet};

use super::Heap;
use super::cache::Local;
use super::class::Class;
use super::geometry::{GROUP, PAGE, REGION};
use super::pages::{Entry, Kind, Page, Run, Summary, Tag, coalesce};
use super::slab::Id;
use super::span::level;
use crate::os::{Extent, Os};
use crate::sync::Relaxed;

impl<O: Os> Heap<O> {
    /// Panics unless the heap is consistent and `live` is exactly its live blocks. Returns the
    /// memory that it believes to be zero, for the caller to hold against the truth.
    ///
    /// # Safety
    ///
    /// No other thread uses the heap or any of its caches during the call.
    pub unsafe fn check(&self, live: impl IntoIterator<Item = (usize, Layout)>) -> Vec<Extent> {
        let (mut small, mut owned, mut parked) = (Vec::new(), Vec::new(), HashSet::new());
        let mut live_bytes = self.pages_apart() * PAGE;
        for (addr, layout) in live {
            assert!(
                self.usable_size(addr) >= Some(layout.size()),
                "{addr:#x} cannot hold {layout:?}"
            );
            match Class::of(layout) {
                Some(class) => small.push((addr, class)),
                None if self.pool.apart.find(addr).is_some() => {}
                None => {
                    let run = self.large_run(Page::containing(addr));
                    live_bytes += run.len() * PAGE;
                    owned.push(run);
                }
            }
        }
        for cache in self.threads.caches() {
            // SAFETY: the caller's contract.
            let local = unsafe { Local::new(cache) };
            for class in Class::all() {
                small.extend(local.blocks(class).iter().map(|block| (block.get(), class)));
            }
            let (blocks, supply, spans) = cache.stash.contents();
            owned.extend(
                blocks.inspect(|&run| assert_eq!(self.large_run(run.start), run)).chain(supply),
            );
            spans.for_each(|id| assert!(parked.insert(id), "{id:?} is parked twice"));
        }
        for &run in &owned {
            assert_eq!(
                self.pool.map.count(run, |word| word.cold()),
                0,
                "{run:?} is in use but not counted"
            );
        }
        live_bytes += small.iter().map(|(_, class)| class.size()).sum::<usize>();
        assert_eq!(self.usage().live, live_bytes, "the tallies are wrong");

        owned.extend(self.check_spans(&small, &parked));
        self.check_summaries();
        self.check_pages(owned)
    }

    fn pages_apart(&self) -> usize {
        self.pool.apart.blocks().map(Run::len).sum()
    }

    fn large_run(&self, start: Page) -> Run {
        match self.pool.map.entry(start) {
            Entry::Large { pages, .. } => Run::new(start, pages),
            entry => panic!("the large block at {start:?} is entered as {entry:?}"),
        }
    }

    /// Checks that each block of each span is either free or one of `taken`. Returns the spans' runs.
    fn check_spans(&self, taken: &[(usize, Class)], parked: &HashSet<Id>) -> Vec<Run> {
        let mut taken_from: HashMap<Id, HashSet<usize>> = HashMap::new();
        for &(addr, class) in taken {
            let Entry::Span(id) = self.pool.map.entry(Page::containing(addr)) else {
                panic!("{addr:#x} has no span")
            };
            assert_eq!(
                self.usable_size(addr),
                Some(class.size()),
                "{addr:#x} is no block of {class:?}"
            );
            let pages =
                Run::between(Page::containing(addr), Page::containing(addr + class.size() - 1) + 1);
            assert_eq!(
                self.pool.map.count(pages, |word| word.cold()),
                0,
                "{addr:#x} is in use but not counted"
            );
            let block = class.block_at(addr - self.free_list.spans.get(id).run().start.addr());
            assert!(
                taken_from.entry(id).or_default().insert(block),
                "{addr:#x} is handed out twice"
            );
        }
        let mut listed = HashMap::new();
        for (id, class) in self.free_list.listed() {
            assert!(listed.insert(id, class).is_none(), "{id:?} is on two lists");
        }

        let mut runs = Vec::new();
        // A descriptor that was never opened is one whose number a failure used up.
        for (id, span) in self.free_list.spans.iter().filter(|(_, span)| span.start() != Page(0)) {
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
            assert_eq!(
                span.free_blocks() + taken.len(),
                class.span_blocks(),
                "{id:?} has lost blocks"
            );
            let words: Vec<u64> = span.words().iter().map(|word| word.load(Relaxed)).collect();
            let levels = words.iter().enumerate().map(|(index, &bits)| level(class, index, bits));
            assert_eq!(state.levels(), levels.sum(), "{id:?} is miscounted");
            assert!(!state.is_held(), "{id:?} is still held");
            assert!(
                state.is_hollow() || self.pool.map.count(span.run(), |word| word.cold()) == 0,
                "{id:?} has cold pages that nobody will count"
            );
            assert!(
                taken.iter().all(|block| words[block / 64] >> (block % 64) & 1 == 0),
                "{id:?} frees a live block"
            );
            for page in span.run().cut(1).map(|page| page.start) {
                assert_eq!(self.pool.map.entry(page), Entry::Span(id));
                assert_eq!(self.pool.map.tag(page), Tag::of_span(span.start(), class));
            }
            runs.push(span.run());
        }
        runs
    }

    fn check_summaries(&self) {
        for (region, used) in self.pool.map.regions() {
            let parts = used.cut(GROUP).map(|group| (group, region.group(group)));
            for (part, summaries) in parts.chain([(used.outer(REGION), &region.whole)]) {
                for kind in Kind::ALL {
                    if let Some(summary) = summaries.get(kind) {
                        let runs = self.pool.map.select(part, |word| word.free(kind));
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
    fn check_pages(&self, mut owned: Vec<Run>) -> Vec<Extent> {
        let map = &self.pool.map;
        let (mut mapped, mut cold, mut warm) = (Vec::new(), Vec::new(), self.pages_apart());
        for (_, used) in map.regions() {
            mapped.extend(
                used.cut(super::geometry::FRAME).filter(|frame| map.frame(frame.start).is_mapped()),
            );
            warm += map.count(used, |word| word.warm());
            for free in map.select(used, |word| word.free(Kind::Any)) {
                assert_eq!(map.entry(free.start), Entry::None, "{free:?} is free but entered");
                assert_eq!(map.tag(free.start), Tag::NONE, "{free:?} is free but tagged");
                owned.push(free);
            }
        }
        assert_eq!(self.pool.budget.resident(), warm, "the count of warm pages is wrong");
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
}
