//! Bytes that grow at the end while their beginning is shared.
//!
//! The invariant: every storage that an appender gives out covers only bytes that are written, and the
//! appender writes only beyond those. It holds a reference, so no such storage is unique while it can
//! still write, and a storage can never be widened.

use core::fmt;

use bytemuck::Pod;

use super::allocation::Init;
use super::{Builder, Error, Storage, Writer};
use crate::Device;

/// A storage that is appended to while views of what is already written are shared: a KV cache.
///
/// Within its capacity nothing is copied and nothing moves. The heap and a GPU pool supply memory only
/// as it is written, so ask for all that may be needed. Past the capacity, the bytes are copied to a
/// block at least twice as large, and earlier views keep the old one.
///
/// | Allocator | What unwritten capacity costs |
/// |---|---|
/// | The heap | No RSS, though [`stats`](crate::stats), the limit and a profile count all of it |
/// | A GPU pool | No new memory. Idle memory at those addresses stays the appender's, so trim first if other blocks need it |
/// | Any other, a wrapper or an arena | The whole block |
///
/// A GPU pool maps memory as it is written, usually 2 MiB at a time. It takes the whole block at once if
/// that is no larger, if it has no virtual memory management, or if its appenders' unwritten capacity
/// would exceed the GPU's memory.
///
/// ```
/// use tensalloc::Storage;
///
/// let mut keys = Storage::builder().appender(1 << 20)?;
/// keys.append_slice(&[1.0f32, 2.0])?;
/// let earlier = keys.storage();
///
/// keys.append_slice(&[3.0f32])?;
/// assert_eq!(earlier.as_slice::<f32>()?, [1.0, 2.0]);
/// assert_eq!(keys.storage().as_slice::<f32>()?, [1.0, 2.0, 3.0]);
/// assert_eq!(keys.storage().as_ptr(), earlier.as_ptr());
/// # Ok::<(), tensalloc::storage::Error>(())
/// ```
pub struct Appender {
    /// As long as the capacity, and initialised only up to `len`. It is never lent out.
    whole: Storage,
    len: usize,
}

impl Builder {
    /// An empty [`Appender`], which can take `capacity` bytes without moving. For elements that need more
    /// than [`ALIGN`](super::ALIGN), set [`align`](Self::align) first.
    pub fn appender(&self, capacity: usize) -> Result<Appender, Error> {
        Ok(Appender { whole: self.allocate_any(capacity, Init::Uncommitted)?, len: 0 })
    }
}

impl Appender {
    /// How many bytes have been appended.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether none have.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many bytes it can hold without moving.
    pub fn capacity(&self) -> usize {
        self.whole.len()
    }

    /// A view of the bytes so far, which later appends leave as it is. It allocates nothing.
    pub fn storage(&self) -> Storage {
        self.whole.view(..self.len).expect("the length is within the capacity")
    }

    /// Appends a copy of `source`, which may be on another device.
    pub fn append(&mut self, source: &Storage) -> Result<(), Error> {
        source.check_stable()?;
        // SAFETY: the copy writes all of the tail, which no other storage covers.
        unsafe { self.append_raw(source.len(), |tail| tail.region().copy_from(source.region())) }
    }

    /// Appends a copy of `elements`.
    pub fn append_slice<T: Pod>(&mut self, elements: &[T]) -> Result<(), Error> {
        let bytes = bytemuck::cast_slice(elements);
        // SAFETY: as in `append`.
        unsafe { self.append_raw(bytes.len(), |tail| tail.region().copy_from_slice(bytes)) }
    }

    /// Appends `count` elements on the host, which `write` writes where they will stay. If it leaves
    /// any out, nothing is appended.
    pub fn append_with<T: Pod>(
        &mut self,
        count: usize,
        write: impl FnOnce(Writer<'_, T>),
    ) -> Result<(), Error> {
        let len = count.saturating_mul(size_of::<T>());
        // SAFETY: no other storage covers the tail, and a success proves all of it written.
        unsafe { self.append_raw(len, |tail| tail.initialise(write)) }
    }

    /// Gives `write` the next `len` bytes, and appends them if it succeeds.
    ///
    /// # Safety
    ///
    /// `write` keeps no reference to the bytes. If it succeeds, it has initialised them, or queued
    /// work that does, on their stream or on one that their allocator was told of.
    pub(crate) unsafe fn append_raw<E: From<Error>>(
        &mut self,
        len: usize,
        write: impl FnOnce(Storage) -> Result<(), E>,
    ) -> Result<(), E> {
        let end = self.len.saturating_add(len);
        if end > self.capacity() {
            self.move_to_hold(end)?;
        }
        self.whole.memory().commit(end)?;
        write(self.whole.view(self.len..end)?)?;
        if self.whole.device() != Device::Host {
            // A stream that read an earlier view just before the write was queued counts as having
            // followed it. This makes that stream's next read wait again.
            self.whole.record_use(self.whole.stream())?;
        }
        self.len = end;
        Ok(())
    }

    #[cold]
    fn move_to_hold(&mut self, len: usize) -> Result<(), Error> {
        let capacity = len.max(self.capacity().saturating_mul(2));
        let mut moved = Builder::like(self.whole.memory()).appender(capacity)?;
        moved.append(&self.storage())?;
        *self = moved;
        Ok(())
    }
}

impl fmt::Debug for Appender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Appender")
            .field("len", &self.len)
            .field("capacity", &self.capacity())
            .field("device", &self.whole.device())
            .finish_non_exhaustive()
    }
}
