//! Values and arrays that the first thread to need them creates.

use core::ptr::{self, NonNull};

use crate::os::{Blank, Os};
use crate::sync::{Acquire, AtomicPtr, Release};

/// A `T` that the first thread to need it creates. Threads that race each make one, and none waits.
pub struct Lazy<T>(AtomicPtr<T>);

// SAFETY: the one field is `Blank`.
unsafe impl<T> Blank for Lazy<T> {
    fn blank() -> Self {
        Self(Blank::blank())
    }
}

impl<T: Blank + Sync> Lazy<T> {
    #[inline]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: a published `T` is never destroyed. Acquire pairs with the Release in
        // `get_or_create`.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    pub fn get_or_create(&self, os: &impl Os) -> Option<&T> {
        if let Some(value) = self.get() {
            return Some(value);
        }
        let fresh = os.create::<T>()?;
        // Release publishes `fresh`; Acquire pairs with the winner's Release.
        let value = match self.0.compare_exchange(ptr::null_mut(), fresh.as_ptr(), Release, Acquire)
        {
            Ok(_) => fresh,
            Err(winner) => {
                // SAFETY: no other thread has seen `fresh`.
                unsafe { os.destroy(fresh) };
                NonNull::new(winner)?
            }
        };
        // SAFETY: as in `get`.
        Some(unsafe { value.as_ref() })
    }
}

/// An array of `CHUNKS * CHUNK` values, created a chunk at a time.
pub struct Chunked<T, const CHUNK: usize, const CHUNKS: usize>([Lazy<[T; CHUNK]>; CHUNKS]);

// SAFETY: the one field is `Blank`.
unsafe impl<T, const CHUNK: usize, const CHUNKS: usize> Blank for Chunked<T, CHUNK, CHUNKS> {
    fn blank() -> Self {
        Self(Blank::blank())
    }
}

impl<T: Blank + Sync, const CHUNK: usize, const CHUNKS: usize> Chunked<T, CHUNK, CHUNKS> {
    #[inline]
    pub fn get(&self, index: usize) -> Option<&T> {
        Some(&self.0.get(index / CHUNK)?.get()?[index % CHUNK])
    }

    pub fn get_or_create(&self, index: usize, os: &impl Os) -> Option<&T> {
        Some(&self.0.get(index / CHUNK)?.get_or_create(os)?[index % CHUNK])
    }
}
