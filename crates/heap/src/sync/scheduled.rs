//! The standard atomics with a pause on each side of every operation, under `--cfg tensalloc_shuttle`.
//!
//! Shuttle switches threads at those pauses. Its own atomics would add nothing, since they too are
//! sequentially consistent, and they could not lie in zeroed metadata or in a shared segment. The pause
//! after an operation lets other threads act on it before the system call or the plain write that follows.

#![allow(dead_code, reason = "each type is used for some of its methods")]

use core::cell::Cell;
use core::fmt;
use core::panic::Location;
use core::sync::atomic::{self as plain, Ordering};

/// What `shuttle_tests` does at each atomic operation.
pub trait Scheduler {
    /// May run other threads.
    fn pause(&self);
    /// Takes note of an operation that has just been done.
    fn note(&self, site: &'static Location<'static>, step: fmt::Arguments<'_>);
}

thread_local! {
    /// Shuttle's threads take turns on one real thread, so they all see this.
    static SCHEDULER: Cell<Option<&'static dyn Scheduler>> = const { Cell::new(None) };
}

/// With `None`, the atomics act as the standard ones.
pub fn set_scheduler(scheduler: Option<&'static dyn Scheduler>) {
    SCHEDULER.set(scheduler);
}

fn pause() {
    SCHEDULER.get().inspect(|scheduler| scheduler.pause());
}

#[track_caller]
fn finish(step: fmt::Arguments<'_>) {
    if let Some(scheduler) = SCHEDULER.get() {
        scheduler.note(Location::caller(), step);
        scheduler.pause();
    }
}

macro_rules! atomic {
    ($name:ident $(<$param:ident>)?, $value:ty $(, $update:ident)*) => {
        #[derive(Debug)]
        #[repr(transparent)]
        pub struct $name$(<$param>)?(plain::$name$(<$param>)?);

        impl$(<$param>)? Default for $name$(<$param>)? {
            fn default() -> Self {
                Self(Default::default())
            }
        }

        impl$(<$param>)? From<$value> for $name$(<$param>)? {
            fn from(value: $value) -> Self {
                Self::new(value)
            }
        }

        impl$(<$param>)? $name$(<$param>)? {
            pub const fn new(value: $value) -> Self {
                Self(plain::$name::new(value))
            }

            pub fn into_inner(self) -> $value {
                self.0.into_inner()
            }

            pub fn as_ptr(&self) -> *mut $value {
                self.0.as_ptr()
            }

            /// # Safety
            ///
            /// As for the standard type.
            pub unsafe fn from_ptr<'a>(place: *mut $value) -> &'a Self {
                // SAFETY: the caller's contract, and the type is transparent.
                unsafe { &*place.cast() }
            }

            #[track_caller]
            pub fn load(&self, order: Ordering) -> $value {
                pause();
                let value = self.0.load(order);
                finish(format_args!("load {value:?}"));
                value
            }

            #[track_caller]
            pub fn store(&self, value: $value, order: Ordering) {
                pause();
                self.0.store(value, order);
                finish(format_args!("store {value:?}"));
            }

            #[track_caller]
            pub fn compare_exchange(
                &self,
                current: $value,
                new: $value,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$value, $value> {
                pause();
                let result = self.0.compare_exchange(current, new, success, failure);
                finish(format_args!("exchange {current:?} for {new:?}: {result:?}"));
                result
            }

            super::fetch_update!($value);

            $(
                #[track_caller]
                pub fn $update(&self, operand: $value, order: Ordering) -> $value {
                    pause();
                    let before = self.0.$update(operand, order);
                    finish(format_args!("{} {operand:?}, was {before:?}", stringify!($update)));
                    before
                }
            )*
        }
    };
}

super::every_atomic!(atomic);
