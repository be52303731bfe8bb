//! The page map: what the heap knows about each page, found from its address.
//!
//! Invariant: each mapped page is either free, or part of exactly one [`Claim`], block or span. Free
//! neighbours are one run with no work at all, since they are only neighbouring bits.

mod cursor;
mod entry;
mod huge_page;
mod region;
mod search;
mod summary;

pub use self::cursor::SearchCursor;
pub use self::entry::Entry;
pub use self::huge_page::HugePage;
pub use self::region::{Region, Word};
pub use self::search::{Request, Zone};
pub use self::summary::{Kind, Summary};
use super::run::{Claim, Page, Run, coalesce};
use crate::geometry::{Bits, DIRECTORY, GROUP, HUGE_PAGE, REGION, WORD};
use crate::os::{Backing, Os, blank, fatal};
use crate::policy::tuning::CLAIM_SPREAD;
use crate::records::{Chunked, Lazy};
use crate::sync::{AtomicU32, AtomicUsize, Relaxed};

/// The range within which a zone has been mapped. Zones may overlap, if addresses are scarce.
struct Bounds {
    /// The complement of the first page, so that zero means "none" and both bounds only rise.
    not_start: AtomicUsize,
    end: AtomicUsize,
}
blank!(Bounds { not_start, end });

pub struct PageMap {
    regions: Chunked<Lazy<Region>, DIRECTORY, DIRECTORY>,
    zones: [Bounds; Zone::ALL.len()],
    /// The pages that were the heap's and have been unmapped.
    vacated: AtomicUsize,
}
blank!(PageMap { regions, zones, vacated });

/// Regions and huge pages.
impl PageMap {
    /// Creates the metadata for `run`, which has just been mapped.
    pub fn cover(&self, run: Run, zone: Zone, os: &impl Os) -> Option<()> {
        for piece in run.cut(REGION) {
            self.regions.get_or_create(piece.start.0 / REGION, os)?.get_or_create(os)?;
        }
        self.zones[zone as usize].not_start.fetch_max(!run.start.0, Relaxed);
        self.zones[zone as usize].end.fetch_max(run.end.0, Relaxed);
        Some(())
    }

    #[inline]
    fn find_region(&self, page: Page) -> Option<&Region> {
        self.regions.get(page.0 / REGION)?.get()
    }

    /// The region of a page that is known to be covered.
    #[inline]
    fn region(&self, page: Page) -> &Region {
        self.find_region(page)
            .unwrap_or_else(|| fatal("the heap's metadata is corrupt", page.addr()))
    }

    /// The whole groups that `zone` may have pages in.
    #[inline]
    pub fn bounds(&self, zone: Zone) -> Run {
        let bounds = &self.zones[zone as usize];
        let end = Page(bounds.end.load(Relaxed));
        Run::between(Page(!bounds.not_start.load(Relaxed)).min(end), end).outer(GROUP)
    }

    /// Each region in `bounds`, in address order, with its part of them.
    #[inline]
    fn regions_within(&self, bounds: Run) -> impl Iterator<Item = (&Region, Run)> {
        let directories = bounds
            .cut(REGION * DIRECTORY)
            .filter(|run| self.regions.get(run.start.0 / REGION).is_some());
        directories
            .flat_map(|run| run.cut(REGION))
            .filter_map(|run| Some((self.find_region(run.start)?, run)))
    }

    /// The same for the whole heap. No group comes twice.
    pub fn regions(&self) -> impl Iterator<Item = (&Region, Run)> {
        let mut zones = Zone::ALL.map(|zone| self.bounds(zone));
        zones.sort_unstable_by_key(|bounds| bounds.start);
        let [low, high] = zones;
        [low, Run::between(high.start.max(low.end), high.end)]
            .into_iter()
            .flat_map(|bounds| self.regions_within(bounds))
    }

    /// The groups that have free warm pages. Those that have not changed cost next to nothing.
    pub fn idle_groups(&self) -> impl Iterator<Item = Run> {
        let is_empty = |summary: Summary| summary.longest == 0;
        self.regions()
            .filter(move |(region, _)| !region.whole().get(Kind::Warm).is_some_and(is_empty))
            .flat_map(move |(region, used)| {
                used.cut(GROUP)
                    .filter(move |&group| !is_empty(region.summarise_group(group, Kind::Warm)))
            })
    }

    pub fn huge_page(&self, page: Page) -> &HugePage {
        self.region(page).huge_page(page)
    }

    /// Each huge page that `run` touches.
    pub fn huge_pages(&self, run: Run) -> impl Iterator<Item = &HugePage> {
        run.cut(HUGE_PAGE).map(|piece| self.huge_page(piece.start))
    }

    /// The runs of huge pages within `bounds` that pass `test`.
    pub fn select_huge(
        &self,
        bounds: Run,
        test: fn(&HugePage) -> bool,
    ) -> impl Iterator<Item = Run> {
        let all = self.regions_within(bounds).flat_map(|(_, run)| run.cut(HUGE_PAGE));
        coalesce(all.filter(move |run| test(self.huge_page(run.start))))
    }

    /// Each huge page in use that passes `test`.
    fn each_huge(&self, test: fn(&HugePage) -> bool) -> impl Iterator<Item = Run> {
        let all = self.regions().flat_map(|(_, used)| used.outer(HUGE_PAGE).cut(HUGE_PAGE));
        all.filter(move |whole| test(self.huge_page(whole.start)))
    }

    /// Each huge page that is [followed](super::follower).
    pub fn followed(&self) -> impl Iterator<Item = Run> {
        self.each_huge(HugePage::is_followed)
    }

    pub fn is_followed(&self, page: Page) -> bool {
        self.find_region(page).is_some_and(|region| region.huge_page(page).is_followed())
    }

    pub fn is_owed(&self, page: Page) -> bool {
        self.find_region(page).is_some_and(|region| region.huge_page(page).is_owed())
    }

    /// Whether `page` is the heap's, and was last advised as part of a huge page.
    pub fn is_huge(&self, page: Page) -> bool {
        self.find_region(page)
            .is_some_and(|region| region.huge_page(page).backing() == Backing::Huge)
    }

    /// Ends the following of each huge page that `run` touches. Says whether the reclaimer is then certain
    /// to leave them alone.
    pub fn unfollow(&self, run: Run) -> bool {
        self.huge_pages(run).filter(|page| !page.unfollow()).count() == 0
    }

    /// Calls `advise` with as much of the start of `huge_pages` as is still followed, if any is. Nobody moves
    /// or unmaps that meanwhile.
    pub fn advising<T>(&self, huge_pages: Run, advise: impl FnOnce(Run) -> T) -> Option<T> {
        let marked = self.huge_pages(huge_pages).take_while(|page| page.begin_advice()).count();
        let run = huge_pages.first(marked * HUGE_PAGE);
        let result = (marked > 0).then(|| advise(run));
        self.huge_pages(run).for_each(HugePage::end_advice);
        result
    }

    /// For the child of a fork, which lacks the reclaimer and any pages marked `MADV_DONTFORK`.
    pub fn unfollow_all(&self) {
        for whole in self.each_huge(|page| page.is_followed() || page.is_being_advised()) {
            self.unfollow(whole);
            self.huge_page(whole.start).end_advice();
        }
    }

    /// Whether `page` is mapped for the heap.
    pub fn is_mapped(&self, page: Page) -> bool {
        self.find_region(page).is_some_and(|region| region.huge_page(page).is_mapped())
    }

    pub fn vacated(&self) -> usize {
        self.vacated.load(Relaxed)
    }

    /// Records that the caller's `huge_pages` are no longer the heap's.
    pub fn vacate(&self, huge_pages: Run) {
        self.vacated.fetch_add(huge_pages.len(), Relaxed);
        self.huge_pages(huge_pages).for_each(HugePage::set_vacated);
    }

    /// Records that the caller's `huge_pages` have just been mapped, with small pages.
    pub fn occupy(&self, huge_pages: Run) {
        let refilled = self.huge_pages(huge_pages).filter(|page| page.is_vacated()).count();
        self.huge_pages(huge_pages).for_each(HugePage::set_mapped);
        if refilled > 0 {
            self.vacated.fetch_sub(refilled * HUGE_PAGE, Relaxed);
        }
    }
}

/// Entries and tags. They are Relaxed: whoever asks about a block got it from the thread that set them.
impl PageMap {
    #[inline]
    pub fn entry(&self, page: Page) -> Entry {
        let bits =
            self.find_region(page).map(|region| region.entries()[page.0 % REGION].load(Relaxed));
        Entry::unpack(bits.unwrap_or(0))
    }

    #[inline]
    pub fn set_entries(&self, run: Run, entry: Entry) {
        self.fill(run, Region::entries, entry.pack());
    }

    #[inline]
    pub fn tag(&self, page: Page) -> u32 {
        self.find_region(page).map_or(0, |region| region.tags()[page.0 % REGION].load(Relaxed))
    }

    /// Does nothing outside the map, where a block that is mapped apart may lie.
    #[inline]
    pub fn set_tag(&self, page: Page, tag: u32) {
        if let Some(region) = self.find_region(page) {
            region.tags()[page.0 % REGION].store(tag, Relaxed);
        }
    }

    pub fn set_tags(&self, run: Run, tag: u32) {
        self.fill(run, Region::tags, tag);
    }

    /// The first page of the region of `page`, and the tags of all its pages.
    #[inline]
    pub fn tags_around(&self, page: Page) -> (Page, &[AtomicU32]) {
        (page.floor(REGION), self.region(page).tags())
    }

    #[inline]
    fn fill(&self, run: Run, table: fn(&Region) -> &[AtomicU32; REGION], value: u32) {
        for piece in run.cut(REGION) {
            let slots = &table(self.region(piece.start))[piece.start.0 % REGION..][..piece.len()];
            slots.iter().for_each(|slot| slot.store(value, Relaxed));
        }
    }
}

/// The bitmaps.
impl PageMap {
    /// The words of `run`, up to the first that the map does not cover.
    #[inline]
    fn words(&self, run: Run) -> impl Iterator<Item = Word<'_>> {
        run.cut(WORD).map_while(|run| Some(self.find_region(run.start)?.word(run)))
    }

    /// How many pages of `run` are picked.
    #[inline]
    pub fn count(&self, run: Run, pick: impl Fn(Word<'_>) -> Bits) -> usize {
        self.words(run)
            .map(pick)
            .filter(|&bits| bits != 0)
            .map(|bits| bits.count_ones() as usize)
            .sum()
    }

    #[inline]
    pub fn cold_pages(&self, run: Run) -> usize {
        self.count(run, |word| word.cold())
    }

    /// The longest runs of picked pages within `run`.
    pub fn select(&self, run: Run, pick: impl Fn(Word<'_>) -> Bits) -> impl Iterator<Item = Run> {
        coalesce(self.words(run).flat_map(move |word| word.runs(pick(word))))
    }

    /// As much of the start of `run` as is free and of this `kind`.
    pub fn free_prefix(&self, run: Run, kind: Kind) -> Run {
        let mut end = run.start;
        for word in self.words(run) {
            end = end + (word.free(kind) >> (end.0 % WORD)).trailing_ones() as usize;
            if end < word.end() {
                break;
            }
        }
        Run::between(run.start, end)
    }

    /// How many free pages lie directly before `end`, counting no further than `most`.
    pub fn free_before(&self, end: Page, most: usize) -> usize {
        let mut found = 0;
        while found < most.min(end.0) {
            let last = Run::new(Page(end.0 - found - WORD), WORD);
            let free = self.words(last).next().map_or(0, |word| word.free(Kind::Any));
            found += free.leading_ones() as usize;
            if free != Bits::MAX {
                break;
            }
        }
        found.min(most)
    }

    /// Claims all of `run`, or nothing.
    ///
    /// Words are taken in address order, so of the threads that overlap, the one furthest on wins.
    pub fn claim(&self, run: Run) -> Option<Claim> {
        let end =
            self.words(run).take_while(|word| word.claim()).last().map_or(run.start, Word::end);
        // SAFETY: this thread cleared the free bits up to there.
        let claim = unsafe { Claim::assume(Run { end, ..run }) };
        let won = if end == run.end {
            Some(claim)
        } else {
            self.release(claim);
            None
        };
        // Also after a loss: the winner may have stopped before it got here, and the summaries
        // would send every search back to its run.
        self.invalidate(run);
        won
    }

    pub fn release(&self, claim: Claim) {
        let run = claim.into_run();
        self.words(run).for_each(Word::release);
        self.invalidate(run);
    }

    fn invalidate(&self, run: Run) {
        let pieces =
            run.cut(REGION).map_while(|piece| Some((self.find_region(piece.start)?, piece)));
        pieces.for_each(|(region, piece)| region.invalidate(piece));
    }

    /// Marks the caller's `run` warm, and says how many of its pages were not.
    pub fn set_warm(&self, run: Run) -> usize {
        self.count(run, |word| word.set_warm(true))
    }

    /// Marks the caller's pages that read as zeros cold, and says how many were not.
    pub fn set_cold(&self, run: Run) -> usize {
        self.set_unproven(run, false);
        self.count(run, |word| word.set_warm(false))
    }

    pub fn set_unproven(&self, run: Run, unproven: bool) {
        self.words(run).for_each(|word| word.set_unproven(unproven));
    }

    /// Marks the pages that are free and warm now as stale.
    pub fn mark_stale(&self) {
        self.idle_groups().flat_map(|group| self.words(group)).for_each(Word::mark_stale);
    }
}

/// Searching.
impl PageMap {
    /// The lowest run that looks free, of this `kind` and shape.
    pub fn find(&self, request: Request<'_>, kind: Kind) -> Option<Run> {
        self.find_from(Page(0), request, kind)
    }

    fn find_from(&self, from: Page, request: Request<'_>, kind: Kind) -> Option<Run> {
        let zone = self.bounds(request.zone);
        let regions =
            self.regions_within(Run::between(zone.start.max(from.floor(GROUP)), zone.end));
        let fit = search::lowest_fit(regions, from, request, kind)?;
        if request.most == request.pages {
            return Some(fit);
        }
        let more = self.free_prefix(Run::between(fit.end, fit.start + request.most), kind).len();
        Some(Run::new(fit.start, request.pages + more - more % request.pages))
    }

    /// Claims the lowest fit, or for a crowded [`SearchCursor`] one further on. A thread that loses a
    /// fit to another looks again, and never waits.
    pub fn claim_first(&self, request: Request<'_>, kind: Kind) -> Option<Claim> {
        let home =
            || request.cursor.filter(|_| kind == Kind::Warm)?.home(self.bounds(request.zone));
        let (mut from, mut spread) = (home(), 1);
        loop {
            let further = from.and_then(|from| self.find_from(from, request, kind));
            let fit = further.or_else(|| self.find(request, kind))?;
            if let Some(claim) = self.claim(fit) {
                return Some(claim);
            }
            if let Some(cursor) = request.cursor {
                cursor.note_loss(fit.start);
                // Cold pages are taken close together, or their huge pages would be half used.
                spread = CLAIM_SPREAD.min(4 * spread);
                from = home().or(Some(fit.end + cursor.pick(spread) * fit.len()));
            }
        }
    }

    /// Claims from one huge page up to `most` pages of whole ones, in either zone.
    pub fn claim_huge_pages(
        &self,
        most: usize,
        kind: Kind,
        cursor: Option<&SearchCursor>,
    ) -> Option<Claim> {
        Request::huge_pages(most, cursor)
            .into_iter()
            .find_map(|request| self.claim_first(request, kind))
    }
}
