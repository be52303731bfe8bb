//! Reads memory that an interpreter frees as it exits, without holding the exit up.

use crate::sync::{Acquire, fence};

/// What `read` returned, unless the interpreter may have freed the memory by then. An interpreter says that it
/// is exiting before it frees anything, so the check comes second, as a sequence lock's does.
#[inline]
pub fn read_before_exit<T>(
    read: impl FnOnce() -> T,
    is_exiting: impl FnOnce() -> bool,
) -> Option<T> {
    let value = read();
    // Pairs with the locks that the interpreter takes between saying so and freeing.
    fence(Acquire);
    (!is_exiting()).then_some(value)
}
