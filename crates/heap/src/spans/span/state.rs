//! A span's state word.

use crate::spans::class::Class;

/// A sum of levels, or a change in one.
pub type Levels = i32;

/// Bits 0..8 are flags. Bits 8..32 are the sum of the levels, which is signed: a holder can take
/// blocks whose level has yet to be added.
#[derive(Clone, Copy, Debug)]
pub struct State(pub(super) u32);

impl State {
    /// The span is on a free list, or with the one thread that will put it there or clear this.
    pub(super) const LINKED: u32 = 1;
    /// The span has a holder.
    pub(super) const HELD: u32 = 1 << 1;
    /// The span was empty, and one thread or one cache has the right to retire it.
    pub(super) const PARKED: u32 = 1 << 2;
    /// The pages are gone. The descriptor is reused once it comes off its list.
    pub(super) const RETIRED: u32 = 1 << 3;
    /// Blocks have been allocated since a purge last looked.
    pub(super) const USED: u32 = 1 << 4;
    /// Pages under free blocks may have been purged.
    pub(super) const PURGED: u32 = 1 << 5;
    const FLAG_BITS: u32 = 8;

    #[inline]
    pub(super) fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }

    #[inline]
    pub(super) fn with(self, flag: u32, set: bool) -> Self {
        Self(self.0 & !flag | if set { flag } else { 0 })
    }

    #[inline]
    pub(super) fn plus(self, change: Levels) -> Self {
        Self(self.0.wrapping_add_signed(change << Self::FLAG_BITS))
    }

    #[inline]
    pub fn levels(self) -> Levels {
        self.0.cast_signed() >> Self::FLAG_BITS
    }

    /// Whether every block is free, and nobody is taking any.
    #[inline]
    pub(super) fn is_empty(self, class: Class) -> bool {
        self.levels() == 2 * class.span_words() as Levels && !self.is_held()
    }

    #[inline]
    pub fn is_held(self) -> bool {
        self.has(Self::HELD)
    }

    pub fn is_linked(self) -> bool {
        self.has(Self::LINKED)
    }

    pub fn is_parked(self) -> bool {
        self.has(Self::PARKED)
    }

    #[inline]
    pub fn is_retired(self) -> bool {
        self.has(Self::RETIRED)
    }

    #[inline]
    pub fn is_purged(self) -> bool {
        self.has(Self::PURGED)
    }
}
