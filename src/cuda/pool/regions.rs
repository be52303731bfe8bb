//! Regions: parts of a pool whose memory can go back to the device, and return at the same addresses.
//!
//! A region is a pool of its own, so it shares no handle with other memory. Its parent counts it, trims it,
//! finds its blocks by address, and shares a limit with it.

use core::iter;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

// Not `crate::sync`: a pool needs the driver, so no model has one.
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::tuning::REGIONS;
use super::{Pool, Shared};
use crate::cuda::driver::{self, Context};
use crate::storage::Error;

/// What [`Pool::pause`] does with the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// They are arbitrary after the resume.
    Drop,
    /// They wait in the host's memory.
    Keep,
}

/// A pool's place in its family.
#[derive(Default)]
pub struct Regions {
    /// `None` unless this pool is a region.
    parent: Option<Weak<Shared>>,
    /// Filled from the start, and read without a lock.
    tagged: [OnceLock<(Box<str>, Pool)>; REGIONS],
    /// Held to add a region, and through a pause or a resume.
    changing: Mutex<()>,
    /// An allocation that races with a pause counts as before it, so this orders nothing.
    paused: AtomicBool,
}

impl Regions {
    #[inline]
    pub fn is_region(&self) -> bool {
        self.parent.is_some()
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        self.paused.load(Relaxed)
    }

    #[inline]
    pub fn unless_paused(&self) -> Result<(), Error> {
        if self.is_paused() {
            Err(Error::Unsupported("allocating in a paused region"))
        } else {
            Ok(())
        }
    }

    #[inline]
    fn iter(&self) -> impl Iterator<Item = &(Box<str>, Pool)> {
        self.tagged.iter().map_while(OnceLock::get)
    }

    fn change<T>(&self, change: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        driver::unless_forked()?;
        let _changing = self.changing.lock().unwrap_or_else(PoisonError::into_inner);
        change()
    }
}

impl Pool {
    /// The region with this tag, which the first call makes: a pool that can be [`pause`](Self::pause)d on
    /// its own. This pool's statistics, trims and limit cover it. A pool has at most 16 regions.
    ///
    /// ```
    /// # #[cfg(not(target_os = "linux"))] return Ok(());
    /// # #[cfg(target_os = "linux")] let _sim = cuda_sim::Sim::new(Default::default());
    /// use tensalloc::cuda::{Contents, Pool};
    ///
    /// let pool = Pool::new(0)?;
    /// let weights = pool.region("weights")?;
    /// let layer = weights.stream()?.builder().filled(1 << 20, 7)?;
    /// // SAFETY: nothing uses the layer until the resume.
    /// unsafe { weights.pause(Contents::Keep) }?;
    /// assert_eq!(pool.stats().resident, 0);
    /// weights.resume()?;
    /// assert_eq!(tensalloc::Storage::builder().copy_of(&layer)?.as_slice::<u8>()?[0], 7);
    /// # Ok::<(), tensalloc::storage::Error>(())
    /// ```
    pub fn region(&self, tag: &str) -> Result<&Self, Error> {
        let (shared, regions) = (&*self.0, &self.0.regions);
        let make = || {
            if regions.is_region() {
                return Err(Error::Unsupported("a region inside a region"));
            }
            shared.unless_in_segments()?;
            let slot = regions.tagged.iter().find(|slot| slot.get().is_none());
            let slot = slot.ok_or(Error::Unsupported("a 17th region on one GPU"))?;
            let place = Regions { parent: Some(Arc::downgrade(&self.0)), ..Regions::default() };
            let region = Self::with(shared.context, Arc::clone(&shared.ledger), place)?;
            // Locked until the region can be found, so that it misses no grant.
            let state = shared.lock()?;
            state.backing.peers().iter().try_for_each(|&peer| region.grant_access(peer))?;
            Ok(&slot.get_or_init(|| (tag.into(), region)).1)
        };
        match self.existing_region(tag) {
            Some(region) => Ok(region),
            None => regions.change(|| self.existing_region(tag).map_or_else(make, Ok)),
        }
    }

    /// The region with this tag, if [`region`](Self::region) has made it.
    pub fn existing_region(&self, tag: &str) -> Option<&Self> {
        self.0.regions.iter().find(|(its, _)| **its == *tag).map(|(_, region)| region)
    }

    /// Waits for the device, and gives all of this region's memory back to it. Blocks keep their addresses,
    /// so graphs that use them run again after [`resume`](Self::resume). Until then they can be freed, and
    /// allocating is an error. A pool that is no region can be paused too, without its regions.
    ///
    /// If the host has no room for the contents, the error leaves the region as it was. After any error,
    /// `resume` makes it whole.
    ///
    /// # Safety
    ///
    /// From this call until a resume has succeeded, no work that uses the region's memory is queued.
    pub unsafe fn pause(&self, contents: Contents) -> Result<(), Error> {
        let shared = &*self.0;
        shared.unless_in_segments()?;
        shared.regions.change(|| {
            shared.regions.paused.store(true, Relaxed);
            let pause = || {
                shared.shrink();
                let peers = shared.lock()?.backing.peers().to_vec();
                for ordinal in peers.into_iter().chain([shared.context.ordinal()]) {
                    let device = Context::open(ordinal)?;
                    device.synchronize_beside_captures().or_else(|_| device.synchronize())?;
                }
                // SAFETY: the work that was queued is complete, and by the contract there is no other.
                unsafe { shared.lock()?.backing.pause(contents == Contents::Keep) }
            };
            pause().inspect_err(|_| {
                let is_whole = shared.lock().is_ok_and(|state| state.backing.paused == 0);
                shared.regions.paused.store(!is_whole, Relaxed);
            })
        })
    }

    /// Puts memory behind a paused region's blocks again, with their contents if those were kept. If it
    /// does not fit, the region stays paused and loses nothing. It does nothing unless the region is paused.
    pub fn resume(&self) -> Result<(), Error> {
        let shared = &*self.0;
        shared.regions.change(|| {
            if shared.regions.is_paused() {
                // The blocks that were freed meanwhile need no memory.
                shared.shrink();
                let attempt = || shared.lock()?.backing.resume();
                attempt().or_else(|error| match error {
                    Error::OutOfMemory(_) => {
                        shared.shrink_all_that_share_the_limit();
                        attempt()
                    }
                    _ => Err(error),
                })?;
                shared.regions.paused.store(false, Relaxed);
            }
            Ok(())
        })
    }
}

impl Shared {
    /// This pool, and then its regions.
    #[inline]
    pub(super) fn with_regions(&self) -> impl Iterator<Item = &Self> {
        iter::once(self).chain(self.regions.iter().map(|(_, region)| &*region.0))
    }

    #[inline]
    pub(super) fn may_hold(&self, pointer: *const u8) -> bool {
        self.range.as_ref().is_none_or(|range| range.contains(&(pointer.addr() as u64)))
    }

    /// The region that has `pointer` among its addresses, or else this pool.
    #[inline]
    pub(super) fn holder(&self, pointer: *const u8) -> &Self {
        self.with_regions().find(|pool| pool.may_hold(pointer)).unwrap_or(self)
    }

    pub(super) fn shrink_all_that_share_the_limit(&self) {
        let parent = self.regions.parent.as_ref().and_then(Weak::upgrade);
        parent.as_deref().unwrap_or(self).with_regions().for_each(|pool| _ = pool.shrink());
    }

    fn unless_in_segments(&self) -> Result<(), Error> {
        let unsupported = Error::Unsupported("a region on a GPU without virtual memory management");
        self.range.as_ref().map(drop).ok_or(unsupported)
    }
}
