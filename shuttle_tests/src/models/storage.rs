//! The counts of a few storages, whose references pass between threads.
//!
//! The model counts a reference from after it is made until before it is dropped, so its counts are never
//! above the real ones. A thread holds few references, which keeps the counts near one and zero.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use fastrand::Rng;
use tensalloc::Storage;
use tensalloc::storage::{Access, WeakStorage};

use super::Shelf;
use crate::runner::{explore, pause, race, saw};

const TURNS: usize = 60;
const LEN: usize = 8;

/// The truth about one storage. A storage's owner must be `Send`, so it has the standard library's
/// atomics, at which threads do not switch.
#[derive(Default)]
struct Truth {
    strong: AtomicUsize,
    weak: AtomicUsize,
    /// The exports that may write it.
    writers: AtomicUsize,
    is_released: AtomicBool,
}

impl Truth {
    fn assert_alive(&self) {
        assert!(!self.is_released.load(Relaxed), "a storage is used after its release");
    }

    fn assert_unique(&self) {
        let counts = (self.strong.load(Relaxed), self.weak.load(Relaxed));
        assert_eq!(counts, (1, 0), "a storage is written beside another reference");
    }
}

struct Owner(Arc<Truth>, Vec<u8>);

impl Drop for Owner {
    fn drop(&mut self) {
        assert_eq!(self.0.strong.load(Relaxed), 0, "a storage is released under a reference");
        assert!(!self.0.is_released.swap(true, Relaxed), "a storage is released twice");
    }
}

struct Strong(Storage, Arc<Truth>);

impl Strong {
    fn new(storage: Storage, truth: &Arc<Truth>) -> Self {
        truth.assert_alive();
        truth.strong.fetch_add(1, Relaxed);
        Self(storage, truth.clone())
    }

    fn create() -> Self {
        let truth = Arc::new(Truth::default());
        let mut owner = Owner(truth.clone(), vec![0; LEN]);
        let start = NonNull::new(owner.1.as_mut_ptr()).unwrap();
        // SAFETY: the vector's bytes live, untouched, as long as the owner.
        let storage = unsafe { Storage::builder().foreign(start, LEN, Access::Exclusive, owner) };
        Self::new(storage.unwrap(), &truth)
    }

    fn read(&self) {
        if let Ok(bytes) = self.0.as_slice::<u8>() {
            let first = bytes[0];
            pause();
            assert_eq!(self.1.writers.load(Relaxed), 0, "a slice beside a writable export");
            assert!(bytes.iter().all(|&byte| byte == first), "a slice has changed: {bytes:?}");
        }
    }

    fn write(&mut self, value: u8) {
        if let Ok(bytes) = self.0.as_mut_slice::<u8>() {
            saw("unique accesses", 1);
            for half in bytes.chunks_mut(LEN / 2) {
                self.1.assert_unique();
                half.fill(value);
                pause();
            }
        }
    }

    /// Lets a clone go to other threads while an export may write.
    fn export(&mut self, shelf: &Shelf<Self>) {
        if let Ok(export) = self.0.export_mut() {
            let others = self.1.writers.fetch_add(1, Relaxed);
            saw("exports beside another", others);
            shelf.put(Self::new(self.0.clone(), &self.1));
            self.1.writers.fetch_sub(1, Relaxed);
            drop(export);
        }
    }
}

impl Drop for Strong {
    fn drop(&mut self) {
        self.1.assert_alive();
        self.1.strong.fetch_sub(1, Relaxed);
    }
}

struct Weak(WeakStorage, Arc<Truth>);

impl Weak {
    fn new(weak: WeakStorage, truth: &Arc<Truth>) -> Self {
        truth.weak.fetch_add(1, Relaxed);
        Self(weak, truth.clone())
    }

    fn upgrade(&self) -> Option<Strong> {
        let strong = self.0.upgrade().map(|storage| Strong::new(storage, &self.1));
        saw(if strong.is_some() { "upgrades" } else { "refused upgrades" }, 1);
        assert!(strong.is_some() || self.1.strong.load(Relaxed) == 0, "a live storage is refused");
        strong
    }
}

impl Drop for Weak {
    fn drop(&mut self) {
        self.1.weak.fetch_sub(1, Relaxed);
    }
}

struct World {
    strong: Shelf<Strong>,
    weak: Shelf<Weak>,
    truths: Shelf<Arc<Truth>>,
}

impl World {
    /// Gets a strong reference from another thread, from a weak one, or by making a storage.
    fn acquire(&self, rng: &mut Rng) -> Option<Strong> {
        if let Some(strong) = self.strong.take(rng) {
            return Some(strong);
        }
        let Some(weak) = self.weak.take(rng) else {
            let strong = Strong::create();
            self.truths.put(strong.1.clone());
            return Some(strong);
        };
        if rng.u8(..3) == 0 {
            self.weak.put(Weak::new(weak.0.clone(), &weak.1));
        }
        weak.upgrade()
    }

    fn turn(&self, rng: &mut Rng) {
        let Some(mut held) = self.acquire(rng) else { return };
        for _ in 0..rng.u8(..4) {
            match rng.u8(..12) {
                0 => self.strong.put(Strong::new(held.0.clone(), &held.1)),
                1 => self.strong.put(Strong::new(held.0.view(..).unwrap(), &held.1)),
                2..5 => self.weak.put(Weak::new(held.0.downgrade(), &held.1)),
                5 | 6 => held.export(&self.strong),
                7 | 8 => held.read(),
                _ => held.write(rng.u8(..)),
            }
        }
    }
}

#[test]
fn clones_drops_upgrades_and_unique_access() {
    explore(1024, |rng| {
        for event in ["unique accesses", "upgrades", "refused upgrades", "exports beside another"] {
            saw(event, 0);
        }
        let world = World { strong: Shelf::new([]), weak: Shelf::new([]), truths: Shelf::new([]) };
        race(rng, |_, rng| (0..TURNS).for_each(|_| world.turn(rng)));
        drop(world.strong);
        let is_released = |truth: &Arc<Truth>| truth.is_released.load(Relaxed);
        assert!(world.truths.0.take().iter().all(is_released), "a storage has leaked");
    });
}
