//! Regions: parts of a pool whose memory can go back to the device, and return at the same addresses.
//!
//! A region is a pool of its own, so it shares no handle with other memory. Its parent counts it, trims it,
//! finds its blocks by address, and shares a limit with it.

use core::iter;
use std::sync::{Arc, Weak};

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
            if shared.parent.is_some() {
                return Err(Error::Unsupported("a region inside a region"));
            }
            shared.unless_in_segments()?;
            let (slot, parent) = (regions.vacancy()?, Arc::downgrade(&self.0));
            let region = Self::with(shared.context, Arc::clone(&shared.ledger), Some(parent))?;
            // Locked until the region can be found, so that it misses no grant.
            let books = shared.lock()?;
            books.placer.memory().peers().iter().try_for_each(|&peer| region.grant_access(peer))?;
            Ok(&slot.get_or_init(|| (tag.into(), region)).1)
        };
        match self.existing_region(tag) {
            Some(region) => Ok(region),
            None => regions.change(|| self.existing_region(tag).map_or_else(make, Ok)),
        }
    }

    /// The region with this tag, if [`region`](Self::region) has made it.
    pub fn existing_region(&self, tag: &str) -> Option<&Self> {
        self.0.regions.get(tag)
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
            shared.regions.set_paused(true);
            let pause = || {
                shared.trim();
                let peers = shared.lock()?.placer.memory().peers().to_vec();
                for ordinal in peers.into_iter().chain([shared.context.ordinal()]) {
                    Context::open(ordinal)?.finish()?;
                }
                // SAFETY: the work that was queued is complete, and by the contract there is no other.
                unsafe { shared.lock()?.placer.memory_mut().pause(contents == Contents::Keep) }
            };
            pause().inspect_err(|_| {
                let is_whole = shared.lock().is_ok_and(|books| books.placer.memory().is_whole());
                shared.regions.set_paused(!is_whole);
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
                shared.trim();
                let attempt = || shared.lock()?.placer.memory_mut().resume();
                attempt().or_else(|error| match error {
                    Error::OutOfMemory(_) => {
                        shared.trim_family();
                        attempt()
                    }
                    _ => Err(error),
                })?;
                shared.regions.set_paused(false);
            }
            Ok(())
        })
    }
}

impl Shared {
    /// This pool, and then its regions.
    #[inline]
    pub(super) fn with_regions(&self) -> impl Iterator<Item = &Self> {
        iter::once(self).chain(self.regions.iter().map(|region| &*region.0))
    }

    /// This pool or the region of it that has `pointer` among its addresses.
    #[inline(always)]
    pub(super) fn holder(&self, pointer: *const u8) -> Option<&Self> {
        let may_hold = |pool: &&Self| {
            pool.range.as_ref().is_none_or(|it| it.contains(&(pointer.addr() as u64)))
        };
        let by_range = Some(self).filter(may_hold).or_else(|| self.with_regions().find(may_hold));
        by_range.or_else(|| self.holder_outside_ranges(pointer.addr() as u64))
    }

    /// The pool with a block at `address`, in a stitch that has addresses of its own.
    #[cold]
    fn holder_outside_ranges(&self, address: u64) -> Option<&Self> {
        // A directory has a lock, which a thread of the parent's may hold.
        driver::unless_forked().ok()?;
        self.with_regions().find(|pool| pool.directory.find(&pool.headers, address).is_some())
    }

    /// Trims every pool that shares this one's limit.
    pub(super) fn trim_family(&self) {
        let parent = self.parent.as_ref().and_then(Weak::upgrade);
        parent.as_deref().unwrap_or(self).with_regions().for_each(|pool| _ = pool.trim());
    }

    fn unless_in_segments(&self) -> Result<(), Error> {
        let unsupported = Error::Unsupported("a region on a GPU without virtual memory management");
        self.range.as_ref().map(drop).ok_or(unsupported)
    }
}
