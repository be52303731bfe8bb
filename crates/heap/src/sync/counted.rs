//! The standard atomics with their writes counted, under `--cfg tensalloc_count`.
//!
//! A few cores hide contention, since each thread runs alone for milliseconds. So every
//! read-modify-write first yields the core, between its load and its exchange if it has both. Threads
//! then interleave as if each had a core of its own.

#![allow(dead_code, reason = "each type is used for some of its methods")]

use core::ops::Deref;
use core::panic::Location;
use core::ptr;
use core::sync::atomic::Ordering::{self, Relaxed};
use core::sync::atomic::{self as plain};

const LINE: usize = 64;
const LINES: usize = 1 << 22;

/// For each cache line, by its number: that number and the thread that last wrote the line.
static WRITERS: [(plain::AtomicUsize, plain::AtomicUsize); LINES] =
    [const { (plain::AtomicUsize::new(0), plain::AtomicUsize::new(0)) }; LINES];

/// More than there are places in the crate that write an atomic.
const SITES: usize = 1024;

/// The counts of each place, in an open-addressed table.
static COUNTS: [(plain::AtomicPtr<Location>, [plain::AtomicU64; 3]); SITES] =
    [const { (plain::AtomicPtr::new(ptr::null_mut()), [const { plain::AtomicU64::new(0) }; 3]) };
        SITES];

thread_local! {
    /// Its address names the thread.
    static THREAD: u8 = const { 0 };
}

/// For each place in the source: its read-modify-writes, its writes to a cache line that another
/// thread wrote last, and its compare-and-swaps that failed.
pub fn counts() -> impl Iterator<Item = (&'static Location<'static>, [u64; 3])> {
    COUNTS.iter().filter_map(|(site, counts)| {
        // SAFETY: only locations are stored, and they are constants.
        let site = unsafe { site.load(Relaxed).as_ref() }?;
        Some((site, counts.each_ref().map(|count| count.load(Relaxed))))
    })
}

#[track_caller]
fn note_write<T>(atomic: &T, locked: bool, failed: bool) {
    let (line, thread) = (ptr::from_ref(atomic).addr() / LINE, THREAD.with(ptr::from_ref).addr());
    let (last_line, last_thread) = &WRITERS[line % LINES];
    let shared =
        (last_line.swap(line, Relaxed) == line) & (last_thread.swap(thread, Relaxed) != thread);
    let here = ptr::from_ref(Location::caller()).cast_mut();
    let mut slots = COUNTS.iter().cycle().skip(here.addr() / size_of::<Location>() % SITES);
    let slot = slots.find(|(site, _)| {
        site.compare_exchange(ptr::null_mut(), here, Relaxed, Relaxed).err().unwrap_or(here) == here
    });
    for (count, happened) in slot.iter().flat_map(|slot| &slot.1).zip([locked, shared, failed]) {
        count.fetch_add(happened.into(), Relaxed);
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

        impl$(<$param>)? Deref for $name$(<$param>)? {
            type Target = plain::$name$(<$param>)?;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        impl$(<$param>)? $name$(<$param>)? {
            pub const fn new(value: $value) -> Self {
                Self(plain::$name::new(value))
            }

            pub fn into_inner(self) -> $value {
                self.0.into_inner()
            }

            /// # Safety
            ///
            /// As for the standard type.
            pub unsafe fn from_ptr<'a>(place: *mut $value) -> &'a Self {
                // SAFETY: the caller's contract, and the type is transparent.
                unsafe { &*place.cast() }
            }

            #[track_caller]
            pub fn store(&self, value: $value, order: Ordering) {
                note_write(self, false, false);
                self.0.store(value, order);
            }

            #[track_caller]
            pub fn compare_exchange(
                &self,
                current: $value,
                new: $value,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$value, $value> {
                std::thread::yield_now();
                let result = self.0.compare_exchange(current, new, success, failure);
                note_write(self, true, result.is_err());
                result
            }

            super::fetch_update!($value);

            $(
                #[track_caller]
                pub fn $update(&self, operand: $value, order: Ordering) -> $value {
                    std::thread::yield_now();
                    note_write(self, true, false);
                    self.0.$update(operand, order)
                }
            )*
        }
    };
}

super::every_atomic!(atomic);
