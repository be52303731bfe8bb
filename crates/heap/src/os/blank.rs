//! Metadata that starts as zeros, so that a fresh mapping holds it without being written.

use crate::sync::{
    AtomicBool, AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize,
};

/// A type whose initial state is all zero bytes.
///
/// # Safety
///
/// Outside loom, whose atomics cannot be zeroed, zero bytes must be the value of `blank()`.
pub unsafe trait Blank: Sized {
    /// The initial state.
    fn blank() -> Self;
}

/// Implements [`Blank`] for a struct. It compiles only if every field is named and is `Blank`.
macro_rules! blank {
    ($name:ty { $($field:ident),+ $(,)? }) => {
        // SAFETY: every field is `Blank`.
        unsafe impl $crate::os::Blank for $name {
            fn blank() -> Self {
                Self { $($field: $crate::os::Blank::blank()),+ }
            }
        }
    };
}
pub(crate) use blank;

macro_rules! blank_by_default {
    ($($name:ty),+) => {$(
        // SAFETY: the default is zero.
        unsafe impl Blank for $name {
            fn blank() -> Self {
                Self::default()
            }
        }
    )+};
}
blank_by_default!(u8, u32, u64, usize);
blank_by_default!(AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, AtomicIsize);

// SAFETY: null is zero.
unsafe impl<T> Blank for AtomicPtr<T> {
    fn blank() -> Self {
        Self::new(core::ptr::null_mut())
    }
}

// SAFETY: a cell is laid out as its content.
unsafe impl<T: Blank> Blank for crate::sync::Cell<T> {
    fn blank() -> Self {
        Self::new(T::blank())
    }
}

// SAFETY: an array is nothing but its elements.
unsafe impl<T: Blank, const N: usize> Blank for [T; N] {
    fn blank() -> Self {
        core::array::from_fn(|_| T::blank())
    }
}
