//! The page heap, the spans and the threads' caches, and how memory passes from one to another.
//!
//! Invariant: before the heap faults in much more, what the caches and the spans hold unused has gone
//! back to the page heap. So they add little to its peak.

use crate::geometry::{HUGE_PAGE, PAGE, scaled, shrunk};
use crate::os::{Blank, Os};
use crate::pages::{Claim, Fill, PageHeap, Request};
use crate::policy::footprint::are_spans_slack;
use crate::policy::tuning::{CACHED_WHILE_GROWING, SPAN_BYTES};
use crate::records::Id;
use crate::spans::{Class, FreeList, Span, SpanAccess};
use crate::sync::{AtomicBool, AtomicUsize, Cell, Relaxed};
use crate::thread_cache::{Cache, Figure, Local, OwnBins, Registry, ThreadStats};

pub struct Parts<O> {
    pages: PageHeap<O>,
    spans: FreeList,
    threads: Registry,
    /// Whether the last growth epoch found much free room inside spans.
    are_spans_slack: AtomicBool,
    /// Counts the descriptors that the searches for sparse spans have gone through, round and round.
    next_to_purge: AtomicUsize,
    /// Where those searches stop until the next epoch. A span then counts as unused only after a whole epoch,
    /// however many threads are searching.
    purge_until: AtomicUsize,
}

/// The pages of large blocks and empty spans that a cache holds.
fn cached_pages(cache: &Cache) -> usize {
    cache.large().pages() + cache.reserve().parked_pages()
}

impl<O: Os> Parts<O> {
    pub fn new(os: O) -> Self {
        Self {
            pages: PageHeap::new(os),
            spans: Blank::blank(),
            threads: Blank::blank(),
            are_spans_slack: Blank::blank(),
            next_to_purge: Blank::blank(),
            purge_until: Blank::blank(),
        }
    }

    #[inline]
    pub fn pages(&self) -> &PageHeap<O> {
        &self.pages
    }

    #[inline]
    pub fn free_list(&self) -> &FreeList {
        &self.spans
    }

    #[inline]
    pub fn threads(&self) -> &Registry {
        &self.threads
    }

    /// The spans as the caller sees them. One without a cache retires an empty span at once.
    #[inline]
    pub fn spans<'a>(
        &'a self,
        local: Option<Local<'a>>,
    ) -> SpanAccess<'a, O, impl Fn(Id) -> Option<Id>> {
        let park = move |id| local.map_or(Some(id), |local| local.reserve().park(id));
        SpanAccess::new(&self.spans, &self.pages, Local::shard_of(local), park)
    }

    pub fn are_spans_slack(&self) -> bool {
        self.are_spans_slack.load(Relaxed)
    }

    /// Takes warm pages, if need be after the caches have returned theirs.
    pub fn take_warm(
        &self,
        local: Option<Local<'_>>,
        request: Request,
        fill: Fill,
    ) -> Option<Claim> {
        let take = || self.pages.take_warm(request, fill);
        take().or_else(|| self.prepare_to_grow(local, request.most).then(take)?)
    }

    /// Takes any pages, after making up for them from sparse spans if there are many.
    pub fn take_any(&self, request: Request, fill: Fill) -> Option<Claim> {
        if self.are_spans_slack() {
            // A short run may turn a whole huge page warm.
            self.purge_sparse_spans(2 * request.most.max(HUGE_PAGE));
        }
        self.pages.take_any(request, fill)
    }

    /// Drains the caches that hold too much for a heap that needs `pages` more, and says if it did.
    ///
    /// The caller's is looked at every time. Other threads' cost a cache miss each, so they wait for a
    /// new growth epoch.
    pub fn prepare_to_grow(&self, local: Option<Local<'_>>, pages: usize) -> bool {
        let resident = self.pages.memory().resident();
        let allowed = CACHED_WHILE_GROWING.of(resident.get());
        let own = local.filter(|local| cached_pages(local.cache()) > allowed);
        if let Some(own) = own {
            own.large().drain(|block| self.pages.release_block(block));
            self.drain(own.cache());
        }
        if !self.pages.committer().clock().begins_epoch(pages, resident.get()) {
            return own.is_some();
        }
        let others = self.cached_pages() > allowed;
        if others {
            self.threads
                .caches()
                .filter(|cache| cached_pages(cache) > 0)
                .for_each(|cache| self.drain(cache));
        }
        let (in_spans, large) =
            (self.spans.pages(), self.threads.total(|stats| stats.get(Figure::Large)));
        resident.note_use(in_spans + large / PAGE + pages);
        let small = self.threads.total(ThreadStats::small) / PAGE;
        self.are_spans_slack.store(are_spans_slack(in_spans, small), Relaxed);
        let round = self.spans.spans().len();
        self.purge_until.store(self.next_to_purge.load(Relaxed).wrapping_add(round), Relaxed);
        own.is_some() || others
    }

    pub fn cached_pages(&self) -> usize {
        self.threads.caches().map(cached_pages).sum()
    }

    /// Returns the large blocks and empty spans of any thread's cache to the page heap.
    fn drain(&self, cache: &Cache) {
        cache.large().drain(|block| self.pages.release_block(block));
        cache.reserve().drain_parked(|id| self.spans(None).retire(id));
    }

    /// The same with its pages for new spans.
    pub fn empty_cache(&self, cache: &Cache) {
        self.drain(cache);
        cache
            .reserve()
            .take_pages()
            .into_iter()
            .for_each(|pages| self.pages.memory().release(pages));
    }

    /// The same for every cache. The bins stay as they are.
    pub fn empty_caches(&self) {
        self.threads.caches().for_each(|cache| self.empty_cache(cache));
    }

    /// Returns small `blocks` to their spans.
    pub fn flush(&self, local: Option<Local<'_>>, class: Class, blocks: &[Cell<usize>]) {
        self.threads.count(local, Figure::SmallReturned, blocks.len() * class.size());
        self.spans(local).put_blocks(class, blocks);
    }

    /// Returns every block in the caller's bins to its span, unless a thief is at it already.
    /// Returns the bins if they are now empty.
    pub fn flush_bins<'a>(&self, local: Local<'a>) -> Option<OwnBins<'a>> {
        let bins = local.bins()?;
        for class in Class::all().filter(|&class| !bins.blocks(class).is_empty()) {
            self.flush(Some(local), class, bins.blocks(class));
            bins.set_len(class, 0);
        }
        Some(bins)
    }

    /// Returns the blocks in the bins of the caches that are picked to their spans, but for the top ones.
    pub fn steal_bins(&self, pick: impl Fn(&Cache) -> bool) {
        /// Caches for each fence, which interrupts every CPU that runs the program.
        const BATCH: usize = scaled(32, 2);
        let is_worthwhile =
            |cache: &&Cache| pick(cache) && cache.binned_bytes() >= scaled(SPAN_BYTES, 1);
        let mut victims = self.threads.caches().filter(is_worthwhile).peekable();
        // A theft that cannot be finished still keeps an exiting thread from emptying its bins. And a
        // process's first fence takes milliseconds, for which the owners would go without theirs.
        if victims.peek().is_none() || !self.pages.os().fence_all_threads() {
            return;
        }
        let mut thefts = victims.filter_map(Cache::begin_theft).fuse();
        loop {
            let batch: [_; BATCH] = core::array::from_fn(|_| thefts.next());
            if batch[0].is_none() || !self.pages.os().fence_all_threads() {
                return;
            }
            let give =
                |class, blocks: &[_]| (!blocks.is_empty()).then(|| self.flush(None, class, blocks));
            // SAFETY: the fence has just been made.
            batch
                .into_iter()
                .flatten()
                .for_each(|theft| unsafe { theft.finish(|class, blocks| _ = give(class, blocks)) });
        }
    }

    /// Returns all that can be reached to the page heap: every thread's bins, and the rest of its cache.
    pub fn empty_everything(&self, local: Option<Local<'_>>) {
        local.into_iter().for_each(|local| _ = self.flush_bins(local));
        self.steal_bins(|_| true);
        self.empty_caches();
    }

    /// The last resort before a request fails. Free pages inside spans count against a limit too.
    pub fn give_up_caches(&self, local: Option<Local<'_>>) {
        self.empty_everything(local);
        if self.pages.memory().limit().is_set() {
            self.purge_spans(|_| true);
        }
    }

    /// Purges the free pages inside the spans that `pick` chooses.
    pub fn purge_spans(&self, pick: impl Fn(&Span) -> bool) {
        let picked = self.spans.spans().iter().filter(|(_, span)| pick(span));
        picked.for_each(|(id, _)| _ = self.spans(None).purge(id));
    }

    /// Purges about `pages` inside spans that are mostly free, and looks at about as many spans at most.
    fn purge_sparse_spans(&self, pages: usize) {
        const SPANS_PER_TURN: usize = scaled(shrunk(32, 2), 1);
        let table = self.spans.spans();
        let mut purged = 0;
        for _ in 0..pages.min(table.len()).div_ceil(SPANS_PER_TURN) {
            let left =
                self.purge_until.load(Relaxed).wrapping_sub(self.next_to_purge.load(Relaxed));
            if left.cast_signed() <= 0 {
                break;
            }
            // Threads that are growing the heap at once each take spans of their own.
            let first = self.next_to_purge.fetch_add(SPANS_PER_TURN, Relaxed);
            let spans = (0..SPANS_PER_TURN)
                .filter_map(|nth| table.nth(first.wrapping_add(nth) % table.len()));
            let sparse =
                spans.filter(|(_, span)| !span.state().is_purged() && span.is_sparse_and_unused());
            purged += sparse.map(|(id, _)| self.spans(None).purge(id)).sum::<usize>();
            if purged >= pages {
                break;
            }
        }
    }
}
