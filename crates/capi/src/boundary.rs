//! How values, structs and handles cross to C, and how panics do not.

use std::alloc::{GlobalAlloc, Layout};
use std::mem::{self, MaybeUninit};
use std::panic::{self, AssertUnwindSafe};
use std::ptr::{self, NonNull};

use tensalloc::Tensalloc;
use tensalloc::internal::global::uncancelled;
use tensalloc_hooks::describe_panic;

use crate::error::{Failure, Result, Status};
use crate::heap;

/// Runs `call`, and turns a panic into a failure. A request to cancel the thread waits meanwhile: the
/// driver and deleters make calls at which it would unwind through half-done work.
pub fn guard<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    uncancelled(|| panic::catch_unwind(AssertUnwindSafe(call)))
        .unwrap_or_else(|panic| Err(Failure::new(Status::InternalError, describe_panic(&*panic))))
}

/// The body of a function that returns only a status.
pub fn status(call: impl FnOnce() -> Result<()>) -> Status {
    guard(call).map_or_else(|failure| failure.status(), |()| Status::Ok)
}

/// Where C wants a pointer written. It may be null, and what it points to uninitialised.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<*mut T>>;

/// The body of a function that returns a pointer through `out`, or else null.
pub fn returning<T>(out: Out<'_, T>, call: impl FnOnce() -> Result<*mut T>) -> Status {
    status(|| {
        let out = required(out, "the pointer for the result")?.write(ptr::null_mut());
        *out = call()?;
        Ok(())
    })
}

pub fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| Failure::invalid(format_args!("{name} is NULL")))
}

/// Writes `value`, which has no padding, to a caller that may know an older or a newer `T`.
///
/// # Safety
///
/// `out` is null, or has `size` writable bytes.
pub unsafe fn fill<T: Copy>(out: *mut T, size: usize, value: T) -> Result<()> {
    let out = required(NonNull::new(out.cast::<u8>()), "the struct to fill")?;
    // SAFETY: the caller's contract; and no more is read than `value` has.
    unsafe {
        out.write_bytes(0, size);
        out.copy_from_nonoverlapping(NonNull::from(&value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

/// Room on the heap for a `T` that C will hold. Unlike a `Box`, it can fail to be made.
pub struct Handle<T>(NonNull<T>);

impl<T> Handle<T> {
    const LAYOUT: Layout = Layout::new::<T>();

    pub fn reserve() -> Result<Self> {
        const { assert!(size_of::<T>() > 0) };
        // SAFETY: the size is not zero.
        let room = NonNull::new(unsafe { Tensalloc.alloc(Self::LAYOUT) });
        room.map(|room| Self(room.cast())).ok_or_else(|| heap::exhausted(size_of::<T>()))
    }

    pub fn hold(self, value: T) -> *mut T {
        let room = mem::ManuallyDrop::new(self).0;
        // SAFETY: the room is new and has a `T`'s layout.
        unsafe { room.write(value) };
        room.as_ptr()
    }

    /// # Safety
    ///
    /// `handle` is null, or came from [`hold`](Self::hold) and is not used again.
    pub unsafe fn release(handle: *mut T) {
        if let Some(room) = NonNull::new(handle).map(Self) {
            status(|| {
                // SAFETY: the caller's contract.
                unsafe { room.0.drop_in_place() };
                Ok(())
            });
        }
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: the room that `reserve` took, which holds no value now.
        unsafe { Tensalloc.dealloc(self.0.as_ptr().cast(), Self::LAYOUT) }
    }
}
