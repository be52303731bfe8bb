//! The reference counts of one storage.

use crate::sync::{Acquire, AtomicU32, AtomicU64, Relaxed, Release, fence, sanitizer};

const STRONG: u64 = 1;
const WEAK: u64 = 1 << 32;
/// One strong reference, and the weak one that all strong references hold between them.
const UNIQUE: u64 = STRONG + WEAK;
/// Half of each field is headroom for threads that have added one and are about to take it back.
const MAX: usize = i32::MAX as usize;

/// The strong count in the low half of a word and the weak count in the high half, so that one load
/// proves a reference unique and one subtraction frees a storage.
pub struct Counts(AtomicU64);

#[derive(Clone, Copy, PartialEq)]
pub struct Snapshot(u64);

impl Snapshot {
    #[inline]
    pub fn strong(self) -> usize {
        self.0 as u32 as usize
    }

    #[inline]
    fn weak_field(self) -> usize {
        (self.0 >> 32) as usize
    }

    /// Leaves out the weak reference that the strong ones hold.
    pub fn weak(self) -> usize {
        self.weak_field() - usize::from(self.strong() > 0)
    }

    #[inline]
    pub fn is_unique(self) -> bool {
        self.0 == UNIQUE
    }
}

/// What is left after a strong reference has gone.
#[derive(PartialEq)]
pub enum Left {
    Strong,
    /// Weak references, among them the one that the caller now holds for the strong ones.
    Weak,
    Nothing,
}

impl Counts {
    #[inline]
    pub fn new() -> Self {
        Self(AtomicU64::new(UNIQUE))
    }

    /// If the result is unique, every other reference's use of the storage is over.
    #[inline]
    pub fn load(&self) -> Snapshot {
        // Acquire pairs with `drop_strong` and `drop_weak`.
        Snapshot(self.0.load(Acquire))
    }

    #[inline]
    pub fn add_strong(&self) {
        if Snapshot(self.0.fetch_add(STRONG, Relaxed)).strong() >= MAX {
            self.overflow(STRONG);
        }
    }

    #[inline]
    pub fn add_weak(&self) {
        if Snapshot(self.0.fetch_add(WEAK, Relaxed)).weak_field() >= MAX {
            self.overflow(WEAK);
        }
    }

    #[cold]
    fn overflow(&self, added: u64) -> ! {
        self.0.fetch_sub(added, Relaxed);
        panic!("a storage cannot have more than {MAX} references of one kind");
    }

    /// Adds a strong reference unless the last one has gone. No ordering is needed: nothing is
    /// written through a unique reference while a weak one exists.
    pub fn upgrade(&self) -> bool {
        let add = |word| (Snapshot(word).strong() > 0).then_some(word + STRONG);
        match self.0.fetch_update(Relaxed, Relaxed, add) {
            Ok(before) if Snapshot(before).strong() >= MAX => self.overflow(STRONG),
            result => result.is_ok(),
        }
    }

    #[inline]
    pub fn drop_strong(&self) -> Left {
        // Release pairs with the fence below and with `load`.
        let before = Snapshot(self.0.fetch_sub(STRONG, Release));
        if before.strong() != 1 {
            return Left::Strong;
        }
        // Acquire pairs with the subtraction above and the one in `drop_weak`.
        fence(Acquire);
        sanitizer::note_acquire(&self.0);
        if before.is_unique() { Left::Nothing } else { Left::Weak }
    }

    /// Takes back a `drop_strong` that left nothing.
    pub fn revive(&self) {
        self.0.store(UNIQUE, Relaxed);
    }

    /// Says whether that was the last reference of either kind.
    pub fn drop_weak(&self) -> bool {
        // Release pairs with the fence below, the one in `drop_strong`, and `load`.
        let last = self.0.fetch_sub(WEAK, Release) == WEAK;
        if last {
            // Acquire pairs with the subtraction above.
            fence(Acquire);
            sanitizer::note_acquire(&self.0);
        }
        last
    }
}

/// How many exports may write the storage. Each holds a strong reference, so this cannot overflow.
pub struct Writers(AtomicU32);

impl Writers {
    #[inline]
    pub fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    /// If not, what earlier writers wrote is visible.
    #[inline]
    pub fn any(&self) -> bool {
        // Acquire pairs with `leave`.
        self.0.load(Acquire) != 0
    }

    #[inline]
    pub fn enter(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    /// Enters only beside another writer, whose presence shows that no slice exists.
    pub fn join(&self) -> bool {
        let add = |writers| (writers > 0).then_some(writers + 1);
        self.0.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    #[inline]
    pub fn leave(&self) {
        // Release pairs with `any`.
        self.0.fetch_sub(1, Release);
    }
}

#[cfg(all(test, not(tensalloc_loom)))]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    #[test]
    fn a_full_count_panics_and_stays_as_it_was() {
        let full = MAX as u64 * UNIQUE;
        let adders: [fn(&Counts); 3] = [Counts::add_strong, Counts::add_weak, |counts| {
            counts.upgrade();
        }];
        for add in adders {
            let counts = Counts(AtomicU64::new(full - UNIQUE));
            add(&counts);
            let before = counts.load();
            assert!(catch_unwind(|| add(&counts)).is_err());
            assert!(counts.load() == before);
        }
    }
}
