//! Clears the flag that lets an object resize its memory, for as long as any storage borrows it.

use core::ptr;
use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;

use super::Reference;

/// How many latches each cleared flag has, by its address. It is only locked with the GIL, so no
/// fork from Python finds it locked.
static LATCHES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// Made and dropped with the GIL. The last one on a flag sets it again.
pub struct Latch {
    flag: usize,
    _owner: Reference,
}

impl Latch {
    /// `None` if the flag is clear for a reason of the owner's own.
    ///
    /// # Safety
    ///
    /// `flag` holds 0 or 1, and can be written as long as `owner` lives.
    pub unsafe fn new(owner: &Bound<'_, PyAny>, flag: *mut u8) -> Option<Self> {
        let mut latches = LATCHES.lock().unwrap_or_else(PoisonError::into_inner);
        let address = flag.expose_provenance();
        // SAFETY: the caller's contract.
        if unsafe { flag.replace(0) } == 0 && !latches.contains_key(&address) {
            return None;
        }
        *latches.entry(address).or_default() += 1;
        Some(Self { flag: address, _owner: Reference::to(owner) })
    }
}

impl Drop for Latch {
    fn drop(&mut self) {
        let mut latches = LATCHES.lock().unwrap_or_else(PoisonError::into_inner);
        let count = latches.get_mut(&self.flag).expect("`new` counted this latch");
        *count -= 1;
        if *count == 0 {
            latches.remove(&self.flag);
            // SAFETY: the owner is still alive.
            unsafe { ptr::with_exposed_provenance_mut::<u8>(self.flag).write(1) };
        }
    }
}
