//! The tag that each thread gives its new GPU blocks, and pausing a tag's memory on every GPU.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tensalloc::cuda::{Contents, Pool};
use tensalloc::internal::cuda::unless_forked;
use tensalloc::storage::Error;

use crate::device;

thread_local! {
    static CURRENT: Cell<Option<Tag>> = const { Cell::new(None) };
}

/// The name of a region on each GPU. Tags are few, and are never forgotten.
#[derive(Clone, Copy, Debug)]
pub struct Tag(&'static str);

fn known() -> Result<MutexGuard<'static, BTreeSet<&'static str>>, Error> {
    static KNOWN: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    unless_forked()?;
    Ok(KNOWN.lock().unwrap_or_else(PoisonError::into_inner))
}

impl Tag {
    /// The tag with this name, which is new or not.
    pub fn new(name: &str) -> Result<Self, Error> {
        let mut known = known()?;
        let name = known.get(name).copied().unwrap_or_else(|| String::from(name).leak());
        known.insert(name);
        Ok(Self(name))
    }

    /// The tag with this name, if [`new`](Self::new) has made it.
    pub fn find(name: &str) -> Result<Option<Self>, Error> {
        Ok(known()?.get(name).copied().map(Self))
    }

    /// Its name.
    pub fn name(self) -> &'static str {
        self.0
    }

    fn regions(self) -> impl Iterator<Item = &'static Pool> {
        Pool::all_global().filter_map(move |pool| pool.existing_region(self.0))
    }

    /// Pauses the tag's region on each GPU, up to the first failure.
    ///
    /// # Safety
    ///
    /// As for [`Pool::pause`].
    pub unsafe fn pause(self, contents: Contents) -> Result<(), Error> {
        // SAFETY: the caller's contract.
        self.regions().try_for_each(|region| unsafe { region.pause(contents) })
    }

    /// Resumes the tag's region on each GPU, up to the first failure.
    pub fn resume(self) -> Result<(), Error> {
        self.regions().try_for_each(Pool::resume)
    }
}

/// Tags this thread's new blocks from now on, and returns the tag that they had.
pub fn set_current(tag: Option<Tag>) -> Option<Tag> {
    CURRENT.replace(tag)
}

/// The pool, or the region of it, that this thread's new blocks on `device` come from.
#[inline]
pub fn current_pool(device: c_int) -> Result<&'static Pool, Error> {
    let pool = device::pool(device)?;
    CURRENT.get().map_or(Ok(pool), |tag| pool.region(tag.0))
}
