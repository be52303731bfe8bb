//! Pages, runs of them, and runs that somebody owns.

use core::ops::{Add, Sub};

use crate::geometry::PAGE;
use crate::os::Extent;

/// A page, numbered from address zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Page(pub usize);

impl Page {
    #[inline]
    pub fn containing(addr: usize) -> Self {
        Self(addr / PAGE)
    }

    #[inline]
    pub fn addr(self) -> usize {
        self.0 * PAGE
    }

    /// Rounds down to a multiple of `unit`, a power of two.
    #[inline]
    pub fn floor(self, unit: usize) -> Self {
        Self(self.0 & !(unit - 1))
    }

    /// Rounds up to a multiple of `unit`, a power of two.
    #[inline]
    pub fn ceil(self, unit: usize) -> Self {
        (self + (unit - 1)).floor(unit)
    }

    /// A number that differs in no regular way from page to page.
    #[inline]
    pub fn scatter(self) -> usize {
        // One multiplication would take evenly spaced pages to evenly spaced numbers.
        const ODD: usize = 0x9e37_79b9_7f4a_7c15;
        let once = self.0.wrapping_mul(ODD);
        (once ^ once >> 32).wrapping_mul(ODD) >> 32
    }
}

impl Add<usize> for Page {
    type Output = Self;

    #[inline]
    fn add(self, pages: usize) -> Self {
        Self(self.0 + pages)
    }
}

impl Sub for Page {
    type Output = usize;

    #[inline]
    fn sub(self, earlier: Self) -> usize {
        self.0 - earlier.0
    }
}

/// The pages from `start` up to but not including `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub start: Page,
    pub end: Page,
}

impl Run {
    pub const EMPTY: Self = Self { start: Page(0), end: Page(0) };

    #[inline]
    pub fn new(start: Page, len: usize) -> Self {
        Self { start, end: start + len }
    }

    /// Empty if `end` is not after `start`.
    #[inline]
    pub fn between(start: Page, end: Page) -> Self {
        Self { start, end: end.max(start) }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.end - self.start
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    #[inline]
    pub fn contains(self, page: Page) -> bool {
        (self.start..self.end).contains(&page)
    }

    #[inline]
    pub fn extent(self) -> Extent {
        Extent { addr: self.start.addr(), len: self.len() * PAGE }
    }

    /// The first `len` pages, or all.
    #[inline]
    pub fn first(self, len: usize) -> Self {
        Self::new(self.start, len.min(self.len()))
    }

    /// What follows the first `len` pages.
    #[inline]
    pub fn skip(self, len: usize) -> Self {
        Self { start: self.first(len).end, end: self.end }
    }

    /// The shortest run that has the pages of both.
    pub fn cover(self, other: Self) -> Self {
        match (self.is_empty(), other.is_empty()) {
            (_, true) => self,
            (true, _) => other,
            _ => Self { start: self.start.min(other.start), end: self.end.max(other.end) },
        }
    }

    /// The whole `unit`s inside the run.
    #[inline]
    pub fn inner(self, unit: usize) -> Self {
        Self::between(self.start.ceil(unit), self.end.floor(unit))
    }

    /// The whole `unit`s that cover the run.
    #[inline]
    pub fn outer(self, unit: usize) -> Self {
        Self { start: self.start.floor(unit), end: self.end.ceil(unit) }
    }

    /// The run, cut at every multiple of `unit`.
    #[inline]
    pub fn cut(mut self, unit: usize) -> impl Iterator<Item = Self> {
        core::iter::from_fn(move || {
            let piece =
                Self { start: self.start, end: self.end.min(self.start.floor(unit) + unit) };
            self.start = piece.end;
            (!piece.is_empty()).then_some(piece)
        })
    }
}

/// Joins those of the ascending `runs` that touch.
pub fn coalesce(runs: impl Iterator<Item = Run>) -> impl Iterator<Item = Run> {
    let mut runs = runs.peekable();
    core::iter::from_fn(move || {
        let mut whole = runs.next()?;
        while let Some(next) = runs.next_if(|next| next.start == whole.end) {
            whole.end = next.end;
        }
        Some(whole)
    })
}

/// A run whose pages are its holder's alone.
#[must_use = "a claim that is dropped leaks its pages"]
#[derive(Debug)]
pub struct Claim(Run);

impl Claim {
    /// # Safety
    ///
    /// `run` is mapped heap memory that nothing else will use while the claim exists.
    #[inline]
    pub unsafe fn assume(run: Run) -> Self {
        Self(run)
    }

    #[inline]
    pub fn run(&self) -> Run {
        self.0
    }

    /// Gives up the proof of ownership, because the pages are now recorded elsewhere.
    #[inline]
    pub fn into_run(self) -> Run {
        self.0
    }

    /// The pages before `at`, and the rest.
    #[inline]
    fn split(self, at: Page) -> (Self, Self) {
        let at = at.max(self.0.start).min(self.0.end);
        (Self(Run { end: at, ..self.0 }), Self(Run { start: at, ..self.0 }))
    }

    /// The first `len` pages, and the rest.
    pub fn split_first(self, len: usize) -> (Self, Self) {
        let at = self.0.start + len;
        self.split(at)
    }

    /// The pages before `part`, those of it, and those after it.
    pub fn isolate(self, part: Run) -> (Self, Self, Self) {
        let (before, rest) = self.split(part.start);
        let (part, after) = rest.split(part.end);
        (before, part, after)
    }

    /// Adds the claim that starts where this one ends.
    pub fn join(self, next: Self) -> Self {
        debug_assert_eq!(self.0.end, next.0.start);
        Self(Run::new(self.0.start, self.0.len() + next.0.len()))
    }
}
