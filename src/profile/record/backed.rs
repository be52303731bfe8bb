//! Tells the threads that write a recording how far its file has been grown.

use crate::sync::{Acquire, AtomicU64, Release};

/// A length that the file is known to have. It only rises.
#[derive(Debug, Default)]
pub struct Backed(AtomicU64);

impl Backed {
    /// The caller's page faults and system calls then find the file at least that long.
    #[inline]
    pub fn get(&self) -> u64 {
        // Acquire pairs with `raise`.
        self.0.load(Acquire)
    }

    /// For a thread that has made the file `length` bytes long, or found it so.
    pub fn raise(&self, length: u64) {
        // Release pairs with `get`.
        self.0.fetch_max(length, Release);
    }
}
