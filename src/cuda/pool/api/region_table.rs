//! A pool's regions by tag, and whether it is paused itself.

use std::sync::{Mutex, OnceLock, PoisonError};

// Not `crate::sync`: a pool needs the driver, so no model has one.
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::cuda::driver;
use crate::storage::Error;

/// The regions that a pool may have. Each reserves nine times the device's memory in addresses, and eight
/// GPUs of 80 GiB with this many each fill most of a process's 128 TiB.
const REGIONS: usize = 16;

pub struct RegionTable<P> {
    /// Filled from the start, and read without a lock.
    tagged: [OnceLock<(Box<str>, P)>; REGIONS],
    /// Held to add a region, and through a pause or a resume.
    changing: Mutex<()>,
    /// An allocation that races with a pause counts as before it, so this orders nothing.
    paused: AtomicBool,
}

impl<P> RegionTable<P> {
    pub fn new() -> Self {
        let (tagged, changing, paused) = Default::default();
        Self { tagged, changing, paused }
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &P> {
        self.tagged.iter().map_while(OnceLock::get).map(|(_, region)| region)
    }

    pub fn get(&self, tag: &str) -> Option<&P> {
        let mut all = self.tagged.iter().map_while(OnceLock::get);
        all.find_map(|(its, region)| (**its == *tag).then_some(region))
    }

    /// The place for the next region. Call it in a [`change`](Self::change).
    pub fn vacancy(&self) -> Result<&OnceLock<(Box<str>, P)>, Error> {
        let slot = self.tagged.iter().find(|slot| slot.get().is_none());
        slot.ok_or(Error::Unsupported("a 17th region on one GPU"))
    }

    /// Runs `change` while no other does.
    pub fn change<T>(&self, change: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        driver::unless_forked()?;
        let _changing = self.changing.lock().unwrap_or_else(PoisonError::into_inner);
        change()
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        self.paused.load(Relaxed)
    }

    pub fn set_paused(&self, paused: bool) {
        self.paused.store(paused, Relaxed);
    }

    #[inline]
    pub fn unless_paused(&self) -> Result<(), Error> {
        match self.is_paused() {
            true => Err(Error::Unsupported("allocating in a paused region")),
            false => Ok(()),
        }
    }
}
