//! Which pages a kernel would have resident, and which of those the program has written.
//!
//! These are only bits, so a test can fill gigabytes and use no memory for it.

use std::ops::Range;

use tensalloc_heap::internal::heap::{Extent, HUGE_PAGE, PAGE, Presence};

use super::ledger::Ledger;
use super::memory::ARENA;

/// A set of the arena's pages.
struct PageSet {
    words: Vec<u64>,
    len: usize,
}

/// Each word that `pages` touch, with their bits in it.
fn masks(pages: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    let words = if pages.is_empty() { 0..0 } else { pages.start / 64..pages.end.div_ceil(64) };
    words.map(move |word| {
        let (low, high) = (pages.start.saturating_sub(64 * word), (pages.end - 64 * word).min(64));
        (word, u64::MAX >> (64 - (high - low)) << low)
    })
}

impl PageSet {
    fn new() -> Self {
        Self { words: vec![0; ARENA / PAGE / 64], len: 0 }
    }

    fn has(&self, page: usize) -> bool {
        self.words[page / 64] >> (page % 64) & 1 != 0
    }

    fn count(&self, pages: Range<usize>) -> usize {
        masks(pages).map(|(word, mask)| (self.words[word] & mask).count_ones() as usize).sum()
    }

    /// Gives `pages` the bits that `change` makes of each word's index and its old bits.
    fn update(&mut self, pages: Range<usize>, change: impl Fn(usize, u64) -> u64) {
        for (word, mask) in masks(pages) {
            let old = self.words[word];
            let new = old & !mask | change(word, old) & mask;
            if new != old {
                self.words[word] = new;
                self.len = self.len + new.count_ones() as usize - old.count_ones() as usize;
            }
        }
    }

    fn set(&mut self, pages: Range<usize>, value: bool) {
        self.update(pages, |_, _| if value { u64::MAX } else { 0 });
    }

    /// Adds the pages from `to` on whose counterparts among `from` are in the set.
    fn add_copy(&mut self, from: Range<usize>, to: usize) {
        for (word, mask) in masks(from.clone()) {
            let bits = self.words[word] & mask;
            if bits != 0 {
                let first = 64 * word + mask.trailing_zeros() as usize - from.start + to;
                let shifted = u128::from(bits >> mask.trailing_zeros()) << (first % 64);
                self.update(first..first + mask.count_ones() as usize, |word, old| {
                    old | (shifted >> (64 * (word - first / 64))) as u64
                });
            }
        }
    }
}

pub struct Residency {
    start: usize,
    /// Pages in a kernel page.
    kernel_page: usize,
    resident: PageSet,
    /// Mapped, but not to a page of the process's own: only read, or shared since a fork.
    borrowed: PageSet,
    /// The program has written them since they turned resident, or what they are a copy of.
    written: PageSet,
    /// They hold something other than zeros, which is taken to be one byte in the middle.
    data: PageSet,
    /// The pages of huge pages that are in one piece. The kernel holds these even once they are purged.
    compound: PageSet,
}

impl Residency {
    pub fn new(start: usize, page_size: usize) -> Self {
        let [resident, borrowed, written, data, compound] = [(); 5].map(|()| PageSet::new());
        Self { start, kernel_page: page_size / PAGE, resident, borrowed, written, data, compound }
    }

    /// The pages that `extent` touches.
    fn outer(&self, extent: Extent) -> Range<usize> {
        let offset = extent.addr - self.start;
        offset / PAGE..if extent.len == 0 { 0 } else { (offset + extent.len).div_ceil(PAGE) }
    }

    /// The pages whose middle it covers.
    fn middles(&self, extent: Extent) -> Range<usize> {
        let page = |addr: usize| (addr - self.start + PAGE / 2 - 1) / PAGE;
        page(extent.addr)..page(extent.addr + extent.len)
    }

    /// The pages of each frame that `pages` touch.
    fn frames(pages: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let frames = pages.start / HUGE_PAGE..pages.end.div_ceil(HUGE_PAGE);
        frames.map(|frame| frame * HUGE_PAGE..(frame + 1) * HUGE_PAGE)
    }

    /// Takes the faults of a write. The first in a frame that is advised as huge brings in all of it.
    fn fault(&mut self, pages: Range<usize>, ledger: &Ledger) {
        if pages.is_empty() {
            return;
        }
        for frame in Self::frames(pages.clone()) {
            if ledger.takes_huge_fault(self.start + frame.start * PAGE)
                && self.resident.count(frame.clone()) == 0
            {
                self.resident.set(frame.clone(), true);
                self.borrowed.set(frame.clone(), false);
                self.compound.set(frame, true);
            }
        }
        let unit = self.kernel_page;
        let whole = pages.start / unit * unit..pages.end.next_multiple_of(unit);
        self.resident.set(whole.clone(), true);
        self.borrowed.set(whole, false);
    }

    /// The program writes to each page of `extent`.
    pub fn write(&mut self, extent: Extent, ledger: &Ledger) {
        let pages = self.outer(extent);
        self.fault(pages.clone(), ledger);
        self.written.set(pages.clone(), true);
        self.data.set(pages, true);
    }

    /// The program writes zeros to each page of `extent`.
    pub fn write_zeros(&mut self, extent: Extent, ledger: &Ledger) {
        self.zero(extent, ledger);
        self.written.set(self.outer(extent), true);
    }

    pub fn read(&mut self, extent: Extent) {
        let resident = &self.resident.words;
        self.borrowed.update(self.outer(extent), |word, old| old | !resident[word]);
    }

    /// The heap writes zeros.
    pub fn zero(&mut self, extent: Extent, ledger: &Ledger) {
        self.fault(self.outer(extent), ledger);
        self.data.set(self.middles(extent), false);
    }

    /// The heap copies bytes.
    pub fn copy(&mut self, from: Extent, to: usize, ledger: &Ledger) {
        self.read(from);
        self.zero(Extent { addr: to, ..from }, ledger);
        let source = self.middles(from);
        let first = (source.start * PAGE + PAGE / 2 + to - from.addr) / PAGE;
        self.written.add_copy(source.clone(), first);
        self.data.add_copy(source, first);
    }

    fn sets(&mut self) -> [&mut PageSet; 5] {
        let Self { resident, borrowed, written, data, compound, .. } = self;
        [resident, borrowed, written, data, compound]
    }

    /// The kernel moves pages to where there are none.
    pub fn transfer(&mut self, from: Extent, to: usize) {
        let (source, to) = (self.outer(from), (to - self.start) / PAGE);
        self.sets().into_iter().for_each(|set| set.add_copy(source.clone(), to));
        self.discard(from);
    }

    pub fn discard(&mut self, extent: Extent) {
        let pages = self.outer(extent);
        let [others @ .., _compound] = self.sets();
        others.into_iter().for_each(|set| set.set(pages.clone(), false));
        for frame in Self::frames(pages) {
            if self.resident.count(frame.clone()) == 0 {
                self.compound.set(frame, false);
            }
        }
    }

    /// Breaks up the huge pages that `part` touches.
    pub fn split(&mut self, part: Extent) {
        Self::frames(self.outer(part)).for_each(|frame| self.compound.set(frame, false));
    }

    pub fn fork(&mut self) {
        let resident = &self.resident.words;
        self.borrowed.update(0..ARENA / PAGE, |word, old| old | resident[word]);
    }

    pub fn presence(&self, addr: usize) -> Presence {
        let page = (addr - self.start) / PAGE;
        match (self.borrowed.has(page), self.resident.has(page)) {
            (true, _) => Presence::Unknown,
            (_, true) => Presence::Own,
            _ => Presence::Absent,
        }
    }

    /// Whether `extent` holds data.
    pub fn has_data(&self, extent: Extent) -> bool {
        self.data.count(self.middles(extent)) > 0
    }

    /// The bytes that the kernel reports as resident.
    pub fn resident(&self) -> usize {
        self.resident.len * PAGE
    }

    /// Those of them that the program has written.
    pub fn written(&self) -> usize {
        self.written.len * PAGE
    }

    /// The bytes that were purged from huge pages that are still in one piece.
    pub fn stranded(&self) -> usize {
        let frames = Self::frames(0..ARENA / PAGE).filter(|frame| self.compound.has(frame.start));
        frames.map(|frame| HUGE_PAGE - self.resident.count(frame)).sum::<usize>() * PAGE
    }
}
