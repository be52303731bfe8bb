//! Atomics and cells: the standard library's, loom's under `--cfg tensalloc_loom`, or atomics at which
//! threads switch under `--cfg tensalloc_shuttle`.
//!
//! Every protocol takes its atomics from here, so that loom and shuttle check the code that ships.

#![allow(unused_imports, reason = "each platform uses its own subset")]

#[cfg(tensalloc_count)]
pub mod counted;
#[cfg(tensalloc_loom)]
pub mod modelled;
#[cfg(tensalloc_loom)]
mod mutation;
pub mod sanitizer;
#[cfg(tensalloc_shuttle)]
pub mod scheduled;

#[cfg(not(any(tensalloc_loom, tensalloc_count, tensalloc_shuttle)))]
pub use core::sync::atomic::{
    AtomicBool, AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, fence,
};
#[cfg(tensalloc_loom)]
pub use modelled::{
    AtomicBool, AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, fence,
};
#[cfg(tensalloc_count)]
pub use {
    core::sync::atomic::fence,
    counted::{AtomicBool, AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize},
};
#[cfg(tensalloc_shuttle)]
pub use {
    core::sync::atomic::fence,
    scheduled::{AtomicBool, AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize},
};

pub use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

#[cfg(not(tensalloc_loom))]
pub use core::cell::Cell;
#[cfg(tensalloc_loom)]
pub use loom::cell::Cell;

#[cfg(not(tensalloc_loom))]
pub use core::hint::spin_loop;
#[cfg(tensalloc_loom)]
pub use loom::{cell::UnsafeCell, hint::spin_loop};

#[cfg(tensalloc_loom)]
pub use loom::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};
#[cfg(not(tensalloc_loom))]
pub use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

/// One half of a fence that costs no instruction. It acts as a `SeqCst` fence towards a thread that calls
/// `Os::fence_all_threads`, which is the other half.
#[cfg(not(tensalloc_loom))]
#[inline]
pub fn light_fence() {
    sanitizer::note_light_fence();
    core::sync::atomic::compiler_fence(SeqCst);
}
#[cfg(tensalloc_loom)]
pub use modelled::light_fence;

/// [`core::cell::UnsafeCell`] with the calls of loom's, which checks each one for races.
#[cfg(not(tensalloc_loom))]
pub struct UnsafeCell<T>(core::cell::UnsafeCell<T>);

#[cfg(not(tensalloc_loom))]
impl<T> UnsafeCell<T> {
    #[inline]
    pub const fn new(value: T) -> Self {
        Self(core::cell::UnsafeCell::new(value))
    }

    #[inline]
    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    #[inline]
    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// A `const fn`, except under loom, whose atomics are made at run time.
#[macro_export]
#[doc(hidden)]
macro_rules! const_fn {
    ($(#[$attribute:meta])* $visibility:vis fn $($rest:tt)*) => {
        #[cfg(not(tensalloc_loom))]
        $(#[$attribute])* $visibility const fn $($rest)*
        #[cfg(tensalloc_loom)]
        $(#[$attribute])* $visibility fn $($rest)*
    };
}

/// Statics, which loom makes anew for each execution.
#[macro_export]
#[doc(hidden)]
macro_rules! shared_static {
    ($($(#[$attribute:meta])* static $name:ident: $type:ty = $value:expr;)+) => {$(
        #[cfg(not(tensalloc_loom))]
        $(#[$attribute])* static $name: $type = $value;
        #[cfg(tensalloc_loom)]
        loom::lazy_static! { static ref $name: $type = $value; }
    )+};
}

/// `[value; len]` for a static, where `value` holds atomics.
#[macro_export]
#[doc(hidden)]
macro_rules! array {
    ($value:expr; $len:expr) => {{
        #[cfg(not(tensalloc_loom))]
        let array = [const { $value }; $len];
        #[cfg(tensalloc_loom)]
        let array = core::array::from_fn(|_| $value);
        array
    }};
}

/// Calls `$atomic!` with the name, the value and the read-modify-writes of each atomic type.
#[cfg(any(tensalloc_loom, tensalloc_count, tensalloc_shuttle))]
macro_rules! every_atomic {
    ($atomic:ident) => {
        $atomic!(AtomicBool, bool, swap, fetch_and, fetch_or);
        $atomic!(AtomicPtr<T>, *mut T, swap);
        super::every_atomic!($atomic; AtomicIsize: isize, AtomicUsize: usize);
        super::every_atomic!($atomic; AtomicU8: u8, AtomicU32: u32, AtomicU64: u64);
    };
    ($atomic:ident; $($name:ident: $value:ty),+) => {$(
        $atomic!(
            $name, $value, swap, fetch_add, fetch_sub, fetch_and, fetch_or, fetch_max, fetch_min
        );
    )+};
}
#[cfg(any(tensalloc_loom, tensalloc_count, tensalloc_shuttle))]
use every_atomic;

/// Defines `fetch_update` by a wrapper's own `load` and `compare_exchange`, so that it sees each step.
#[cfg(any(tensalloc_count, tensalloc_shuttle))]
macro_rules! fetch_update {
    ($value:ty) => {
        #[track_caller]
        pub fn fetch_update(
            &self,
            set: Ordering,
            fetch: Ordering,
            mut update: impl FnMut($value) -> Option<$value>,
        ) -> Result<$value, $value> {
            let mut current = self.load(fetch);
            while let Some(new) = update(current) {
                match self.compare_exchange(current, new, set, fetch) {
                    Ok(_) => return Ok(current),
                    Err(actual) => current = actual,
                }
            }
            Err(current)
        }
    };
}
#[cfg(any(tensalloc_count, tensalloc_shuttle))]
use fetch_update;

pub use {array, const_fn, shared_static};
