//! The metadata of one aligned region of address space.
//!
//! A page's free bit is its lock, and nobody waits for it. Only the page's holder changes its other
//! bits, so those are Relaxed, and to anyone else they are hints. The one exception is that the reclaimer may
//! mark any page unproven, which is always safe.

use core::ops::ControlFlow;

use super::huge_page::HugePage;
use super::summary::{Kind, Summaries, Summary};
use crate::geometry::{AtomicBits, Bits, GROUP, HUGE_PAGE, REGION, WORD};
use crate::os::blank;
use crate::pages::run::{Page, Run};
use crate::sync::{Acquire, AtomicU32, Relaxed, Release, SeqCst, fence};

type Bitmap = [AtomicBits; REGION / WORD];

/// Blank means "not the heap's".
#[repr(C)]
pub struct Region {
    /// The page is the page heap's. Clearing the bit claims it.
    free: Bitmap,
    /// The page may be resident and may hold anything. Otherwise it is cold, and reads as zeros.
    warm: Bitmap,
    /// The page has been free since the last decay.
    stale: Bitmap,
    /// The page is warm only because it was handed out. The program may never have touched it.
    unproven: Bitmap,
    groups: [Summaries; REGION / GROUP],
    whole: Summaries,
    huge_pages: [HugePage; REGION / HUGE_PAGE],
    entries: [AtomicU32; REGION],
    tags: [AtomicU32; REGION],
}
blank!(Region { free, warm, stale, unproven, groups, whole, huge_pages, entries, tags });

impl Region {
    /// Passes the longest runs of free pages of this `kind` in `group` to `see`, in address order, until
    /// that breaks. Every search spends its time here, so it only stops at the edges of runs.
    #[inline]
    pub(super) fn each_run<B>(
        &self,
        group: Run,
        kind: Kind,
        mut see: impl FnMut(Run) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        let first = group.start.0 % REGION / WORD;
        let words = self.free[first..][..GROUP / WORD].iter().zip(&self.warm[first..]);
        // All ones while a run is open, which began at `start`.
        let (mut open, mut start) = (0 as Bits, group.start);
        for (index, (free, warm)) in words.enumerate() {
            let bits = match (free.load(Relaxed), kind) {
                (0, _) => 0,
                (free, Kind::Warm) => free & warm.load(Relaxed),
                (free, Kind::Cold) => free & !warm.load(Relaxed),
                (free, Kind::Any) => free,
            };
            let mut edges = bits ^ (bits << 1 | open & 1);
            while edges != 0 {
                let page = group.start + (index * WORD + edges.trailing_zeros() as usize);
                if open != 0 {
                    see(Run { start, end: page })?;
                }
                (open, start, edges) = (!open, page, edges & (edges - 1));
            }
        }
        if open == 0 { ControlFlow::Continue(()) } else { see(Run { start, ..group }) }
    }

    /// `run` lies in one word of this region.
    #[inline]
    pub fn word(&self, run: Run) -> Word<'_> {
        Word { region: self, run }
    }

    pub(super) fn huge_page(&self, page: Page) -> &HugePage {
        &self.huge_pages[page.0 % REGION / HUGE_PAGE]
    }

    #[inline]
    pub(super) fn entries(&self) -> &[AtomicU32; REGION] {
        &self.entries
    }

    #[inline]
    pub(super) fn tags(&self) -> &[AtomicU32; REGION] {
        &self.tags
    }

    #[inline]
    pub fn group(&self, group: Run) -> &Summaries {
        &self.groups[group.start.0 % REGION / GROUP]
    }

    #[inline]
    pub fn whole(&self) -> &Summaries {
        &self.whole
    }

    pub(super) fn summarise_group(&self, group: Run, kind: Kind) -> Summary {
        self.group(group).get_or_compute(kind, || {
            let mut summary = Summary::default();
            let _ = self.each_run(group, kind, |run| {
                summary = summary.with(group, run);
                ControlFlow::<()>::Continue(())
            });
            summary
        })
    }

    pub(super) fn summarise(&self, region: Run, kind: Kind) -> Summary {
        self.whole.get_or_compute(kind, || {
            let mut longest = 0;
            let edges = region.cut(GROUP).flat_map(|group| {
                let summary = self.summarise_group(group, kind);
                longest = longest.max(summary.longest);
                summary.edges(group)
            });
            let summary = Summary::of(region, edges.filter(|edge| !edge.is_empty()));
            Summary { longest: summary.longest.max(longest), ..summary }
        })
    }

    /// Forgets the summaries above `run`, whose free bits have changed.
    pub(super) fn invalidate(&self, run: Run) {
        // Each fence pairs with the one in `get_or_compute`, for the level that follows it.
        fence(SeqCst);
        run.cut(GROUP).for_each(|group| self.group(group).forget());
        fence(SeqCst);
        self.whole.forget();
    }
}

/// The part of a run that lies in one word of each bitmap.
#[derive(Clone, Copy)]
pub struct Word<'a> {
    region: &'a Region,
    run: Run,
}

impl<'a> Word<'a> {
    #[inline]
    fn of(self, bitmap: &'a Bitmap) -> &'a AtomicBits {
        &bitmap[self.run.start.0 % REGION / WORD]
    }

    #[inline]
    fn mask(self) -> Bits {
        Bits::MAX >> (WORD - self.run.len()) << (self.run.start.0 % WORD)
    }

    #[inline]
    fn get(self, bitmap: &'a Bitmap) -> Bits {
        self.of(bitmap).load(Relaxed) & self.mask()
    }

    /// Gives this part's bits a `value`, and returns those that had the other.
    #[inline]
    fn set(self, bitmap: &'a Bitmap, value: bool) -> Bits {
        let changes = self.get(bitmap) ^ if value { self.mask() } else { 0 };
        if changes != 0 && value {
            self.of(bitmap).fetch_or(changes, Relaxed);
        } else if changes != 0 {
            self.of(bitmap).fetch_and(!changes, Relaxed);
        }
        changes
    }

    #[inline]
    pub(super) fn end(self) -> Page {
        self.run.end
    }

    #[inline]
    pub fn warm(self) -> Bits {
        self.get(&self.region.warm)
    }

    #[inline]
    pub fn cold(self) -> Bits {
        self.warm() ^ self.mask()
    }

    #[inline]
    pub fn unproven(self) -> Bits {
        self.get(&self.region.unproven)
    }

    /// The pages that are warm, and have been free since the last decay.
    #[inline]
    pub fn stale(self) -> Bits {
        self.free(Kind::Warm) & self.get(&self.region.stale)
    }

    #[inline]
    pub fn free(self, kind: Kind) -> Bits {
        let free = self.get(&self.region.free);
        match kind {
            Kind::Warm if free != 0 => free & self.warm(),
            Kind::Cold if free != 0 => free & self.cold(),
            _ => free,
        }
    }

    /// The runs of ones in `bits`.
    #[inline]
    pub fn runs(self, mut bits: Bits) -> impl Iterator<Item = Run> {
        let base = self.run.start.floor(WORD);
        core::iter::from_fn(move || {
            let start = (bits != 0).then(|| bits.trailing_zeros())?;
            let len = (bits >> start).trailing_ones();
            // Adding the run's lowest bit carries through the run and clears it.
            bits &= bits.wrapping_add(1 << start);
            Some(Run::new(base + start as usize, len as usize))
        })
    }

    /// Takes all these pages or none, and says which.
    #[inline]
    pub fn claim(self) -> bool {
        let mask = self.mask();
        let take = |free| (free & mask == mask).then_some(free & !mask);
        // Acquire pairs with the Release in `release`, and takes over the pages.
        let won = self.of(&self.region.free).fetch_update(Acquire, Relaxed, take).is_ok();
        if won {
            self.set(&self.region.stale, false);
        }
        won
    }

    #[inline]
    pub fn release(self) {
        // Release pairs with the Acquire in `claim`.
        self.of(&self.region.free).fetch_or(self.mask(), Release);
    }

    /// Returns the bits that this changes.
    pub(super) fn set_warm(self, warm: bool) -> Bits {
        self.set(&self.region.warm, warm)
    }

    pub(super) fn set_unproven(self, unproven: bool) {
        self.set(&self.region.unproven, unproven);
    }

    /// Marks the pages that are free and warm now as stale. Claiming one clears the mark.
    pub(super) fn mark_stale(self) {
        let idle = self.free(Kind::Warm);
        if idle != self.get(&self.region.stale) {
            self.of(&self.region.stale).store(idle, Relaxed);
        }
    }
}
