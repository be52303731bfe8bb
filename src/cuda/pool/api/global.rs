//! The process's one pool for each device.

use std::sync::{Arc, OnceLock};

use super::Pool;
use super::pointers::Request;
use crate::cuda::order::register_context;
use crate::storage::{Error, registry};

/// More than any one machine has.
const DEVICES: usize = 64;

static POOLS: [OnceLock<Pool>; DEVICES] = [const { OnceLock::new() }; DEVICES];

impl Pool {
    /// The process's pool for the GPU with this ordinal. The first call makes it, and
    /// [registers](registry::register) it at priority 0, so that storages on that device come from it.
    #[inline]
    pub fn global(ordinal: u16) -> Result<&'static Self, Error> {
        Self::existing(ordinal).map_or_else(|| Self::make_global(ordinal), Ok)
    }

    #[cold]
    fn make_global(ordinal: u16) -> Result<&'static Self, Error> {
        let made = Self::new(ordinal)?;
        let slot = POOLS.get(usize::from(ordinal));
        Ok(slot.ok_or(Error::Unsupported("a global pool beyond the 64th GPU"))?.get_or_init(|| {
            // An allocator of a higher priority keeps its place.
            let _ = registry::register(Arc::new(made.clone()), 0);
            register_context(made.0.context);
            made
        }))
    }

    /// The process's pool for this GPU, if [`global`](Self::global) has made it. It never loads the
    /// driver. For the C library and the Python package.
    #[doc(hidden)]
    #[inline]
    pub fn existing(ordinal: u16) -> Option<&'static Self> {
        POOLS.get(usize::from(ordinal))?.get()
    }

    /// Each pool that [`global`](Self::global) has made.
    #[doc(hidden)]
    #[inline]
    pub fn all_global() -> impl Iterator<Item = &'static Self> {
        POOLS.iter().filter_map(OnceLock::get)
    }

    /// The global pool whose [`allocate_raw`](Self::allocate_raw) gave this live block. A forked
    /// child finds none. For the C library.
    #[doc(hidden)]
    pub fn owning(pointer: *const u8) -> Option<&'static Self> {
        Self::owning_with_request(pointer).map(|(pool, _)| pool)
    }

    /// [`owning`](Self::owning), with what the block was asked for as. For the Python package.
    #[doc(hidden)]
    #[inline]
    pub fn owning_with_request(pointer: *const u8) -> Option<(&'static Self, Request)> {
        Self::all_global().find_map(|pool| Some((pool, pool.request_of(pointer)?)))
    }
}
