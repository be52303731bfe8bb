//! Tells ThreadSanitizer of the orderings that it cannot see. In any other build these do nothing.
//!
//! It follows the orderings of atomic operations, but neither a fence nor `membarrier`. So where one of those
//! hands over plain memory, the code says so here. The sanitizer takes that on trust, and loom checks it.

#[cfg(is_thread_sanitized)]
unsafe extern "C" {
    safe fn __tsan_acquire(place: *const ());
    safe fn __tsan_release(place: *const ());
}

/// Stands for the light fences of all threads.
#[cfg(is_thread_sanitized)]
static LIGHT_FENCES: core::sync::atomic::AtomicU8 = core::sync::atomic::AtomicU8::new(0);

/// Call this after an Acquire fence that pairs with the Releases on `_atomic`.
#[inline(always)]
pub fn note_acquire<T>(_atomic: &T) {
    #[cfg(is_thread_sanitized)]
    __tsan_acquire(core::ptr::from_ref(_atomic).cast());
}

/// The caller's accesses so far come before any later [`note_fence_of_all_threads`].
#[cfg(not(tensalloc_loom))]
#[inline(always)]
pub(super) fn note_light_fence() {
    #[cfg(is_thread_sanitized)]
    __tsan_release(LIGHT_FENCES.as_ptr().cast());
}

/// Call this after `Os::fence_all_threads`, before reading what other threads wrote before a light fence.
#[inline(always)]
pub fn note_fence_of_all_threads() {
    #[cfg(is_thread_sanitized)]
    note_acquire(&LIGHT_FENCES);
}
