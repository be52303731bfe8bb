//! A reference that does not keep a storage's memory alive.

use core::fmt;
use core::panic::{RefUnwindSafe, UnwindSafe};
use core::ptr::NonNull;

use super::Storage;
use super::counts::Counts;
use super::header::Header;

/// Refers to a [`Storage`] without keeping its memory, owner or allocator alive.
///
/// It could become a reader at any moment, so the storage is not unique while it exists. It keeps only
/// the allocation that holds the counts, which a block of up to 256 bytes from the heap shares.
///
/// ```
/// use tensalloc::Storage;
///
/// let storage = Storage::zeroed(64)?;
/// let weak = storage.downgrade();
/// assert!(weak.upgrade().is_some());
///
/// drop(storage);
/// assert!(weak.upgrade().is_none());
/// # Ok::<(), tensalloc::storage::Error>(())
/// ```
pub struct WeakStorage {
    header: NonNull<Header>,
    /// With `len`, the range to come back to. The memory cannot move while this reference exists.
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it touches only the atomic counts, and turns into a `Storage`, which is `Send + Sync`.
unsafe impl Send for WeakStorage {}
// SAFETY: as above.
unsafe impl Sync for WeakStorage {}

impl UnwindSafe for WeakStorage {}
impl RefUnwindSafe for WeakStorage {}

impl Storage {
    /// A weak reference to the same range of bytes.
    #[must_use]
    pub fn downgrade(&self) -> WeakStorage {
        self.header().counts.add_weak();
        let Self { header, start, len } = *self;
        WeakStorage { header, start, len }
    }
}

impl WeakStorage {
    /// The storage, unless its release has begun.
    #[must_use]
    pub fn upgrade(&self) -> Option<Storage> {
        let Self { header, start, len } = *self;
        self.counts().upgrade().then(|| Storage { header, start, len })
    }

    /// How many strong references there are; 0 once release has begun.
    pub fn strong_count(&self) -> usize {
        self.counts().load().strong()
    }

    fn counts(&self) -> &Counts {
        // SAFETY: this reference keeps the header alive, though not its memory.
        unsafe { &(*self.header.as_ptr()).counts }
    }
}

impl Clone for WeakStorage {
    fn clone(&self) -> Self {
        self.counts().add_weak();
        Self { ..*self }
    }
}

impl Drop for WeakStorage {
    fn drop(&mut self) {
        // SAFETY: this reference is not used again.
        unsafe { Header::drop_weak(self.header) }
    }
}

impl fmt::Debug for WeakStorage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeakStorage")
            .field("start", &self.start)
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}
