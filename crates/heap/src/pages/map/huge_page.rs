//! What the page map knows about each aligned 2 MiB.

use crate::os::{Backing, blank};
use crate::sync::{Acquire, AtomicU8, Relaxed, Release, fence};

/// How the kernel maps one huge page's addresses. `FOLLOWED` and `ADVISING` order the reclaimer's advice
/// with moves. The other flags only steer, so they are Relaxed.
pub struct HugePage {
    flags: AtomicU8,
}
blank!(HugePage { flags });

impl HugePage {
    const MAPPED: u8 = 1;
    /// The heap's last advice was for a huge page, and not for small ones.
    const HUGE: u8 = 2;
    /// A move or advice may have made it a mapping of its own.
    const PATCHED: u8 = 4;
    /// It was the heap's and is not now. Its addresses may be free to map again.
    const VACATED: u8 = 8;
    /// It was granted as a huge page, and has not been seen written.
    const OWED: u8 = 16;
    /// It is new and has not been seen touched, so the reclaimer may advise it.
    const FOLLOWED: u8 = 32;
    /// The reclaimer is doing that.
    const ADVISING: u8 = 64;
    /// When it was last followed, that was for a block that may be a sparse table.
    const DOUBTED: u8 = 128;

    fn has(&self, flag: u8) -> bool {
        self.flags.load(Relaxed) & flag != 0
    }

    pub fn is_mapped(&self) -> bool {
        self.has(Self::MAPPED)
    }

    pub fn is_patched(&self) -> bool {
        self.has(Self::PATCHED)
    }

    pub fn is_vacated(&self) -> bool {
        self.has(Self::VACATED)
    }

    pub fn is_owed(&self) -> bool {
        self.has(Self::OWED)
    }

    pub fn is_followed(&self) -> bool {
        self.has(Self::FOLLOWED)
    }

    pub fn is_doubted(&self) -> bool {
        self.has(Self::DOUBTED)
    }

    pub(super) fn is_being_advised(&self) -> bool {
        self.has(Self::ADVISING)
    }

    pub fn backing(&self) -> Backing {
        if self.has(Self::HUGE) { Backing::Huge } else { Backing::Small }
    }

    /// Replaces every flag but [`OWED`](Self::OWED), which goes with a count.
    fn reset(&self, flag: u8) {
        let _ = self.flags.fetch_update(Relaxed, Relaxed, |flags| Some(flags & Self::OWED | flag));
    }

    pub(super) fn set_mapped(&self) {
        self.reset(Self::MAPPED);
    }

    pub(super) fn set_vacated(&self) {
        self.reset(Self::VACATED);
    }

    pub fn set_backing(&self, backing: Backing) {
        let huge = if backing == Backing::Huge { Self::HUGE } else { 0 };
        let change = |flags| Some(flags & !Self::HUGE | huge | Self::PATCHED);
        let _ = self.flags.fetch_update(Relaxed, Relaxed, change);
    }

    /// Says whether that is a change.
    fn set(&self, flag: u8, value: bool) -> bool {
        let change = |flags| (value != (flags & flag != 0)).then_some(flags ^ flag);
        self.flags.fetch_update(Relaxed, Relaxed, change).is_ok()
    }

    /// Says whether that is a change.
    pub fn set_owed(&self, owed: bool) -> bool {
        self.set(Self::OWED, owed)
    }

    pub fn set_doubted(&self, doubted: bool) {
        self.set(Self::DOUBTED, doubted);
    }

    /// The caller owns some of its pages.
    pub fn follow(&self) {
        // Release pairs with `begin_advice`, so that advice comes after any earlier move.
        self.flags.fetch_or(Self::FOLLOWED, Release);
    }

    /// Says whether the reclaimer is then certain to leave it alone.
    pub fn unfollow(&self) -> bool {
        let clear = |flags| (flags & Self::FOLLOWED != 0).then_some(flags & !Self::FOLLOWED);
        let (Ok(flags) | Err(flags)) = self.flags.fetch_update(Relaxed, Relaxed, clear);
        // It pairs with `end_advice`, for the backing and the debt, which move with the pages.
        fence(Acquire);
        flags & Self::ADVISING == 0
    }

    /// Says whether the caller may advise it, until [`end_advice`](Self::end_advice).
    pub fn begin_advice(&self) -> bool {
        let is_free = |flags| flags & (Self::FOLLOWED | Self::ADVISING) == Self::FOLLOWED;
        let mark = |flags| is_free(flags).then_some(flags | Self::ADVISING);
        self.flags.fetch_update(Acquire, Relaxed, mark).is_ok()
    }

    pub(super) fn end_advice(&self) {
        self.flags.fetch_and(!Self::ADVISING, Release);
    }
}
