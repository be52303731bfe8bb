//! Gives a C++ object other virtual functions while threads are calling it.

use crate::sync::{AtomicPtr, Release};

/// The first word of an object with virtual functions.
#[derive(Default)]
#[repr(transparent)]
pub struct VtablePointer<T>(pub AtomicPtr<T>);

impl<T> VtablePointer<T> {
    /// A virtual call that finds `functions` also sees all that the caller did before, such as filling them in.
    pub fn replace(&self, functions: *mut T) {
        // Release pairs with C++'s load of this word, on which its load of a function depends.
        self.0.store(functions, Release);
    }
}
