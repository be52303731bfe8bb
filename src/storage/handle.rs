//! [`Storage`]: making one, counting it, and asking what it is.

use core::fmt;
use core::ops::RangeBounds;
use core::panic::{RefUnwindSafe, UnwindSafe};
use core::ptr::NonNull;

use bytemuck::Pod;

use super::allocation::Init;
use super::counts::Left;
use super::header::Header;
use super::memory::{Memory, Region};
use super::{ALIGN, Allocator, Block, Builder, Error, Stream, block, plain, registry};
use crate::Device;

/// A counted reference to a range of initialised bytes on one device.
///
/// Clones and [views](Self::view) share the bytes, which are released with the last of them. Any of
/// them can read; writing, resizing and moving need the only reference.
///
/// A GPU storage is filled, resized and freed on the stream that it was made on. A copy runs on the
/// destination's stream, or on the source's if the destination is the host. The host waits only for
/// work that touches host memory or memory that tensalloc did not allocate, and for a copy between two
/// GPUs on a stream that no pool owns.
///
/// ```
/// use tensalloc::Storage;
///
/// let mut weights = Storage::zeroed(4 * size_of::<f32>())?;
/// weights.as_mut_slice::<f32>()?[3] = 1.5;
///
/// let tail = weights.view(8..)?;
/// assert_eq!(tail.as_slice::<f32>()?, [0.0, 1.5]);
/// assert!(weights.as_mut_slice::<f32>().is_err());
///
/// weights.make_mut::<f32>()?[3] = 2.0; // copies, since `tail` shares the bytes
/// assert_eq!(tail.as_slice::<f32>()?, [0.0, 1.5]);
/// # Ok::<(), tensalloc::storage::Error>(())
/// ```
///
/// # Panics
///
/// Making a reference panics if 2³¹ − 1 of its kind exist already.
pub struct Storage {
    pub(super) header: NonNull<Header>,
    /// With `len`, a range within the header's memory.
    pub(super) start: NonNull<u8>,
    pub(super) len: usize,
}

// SAFETY: the counts are atomic, the bytes are written only through a unique reference, allocators
// and streams are `Send + Sync`, and an owner is `Send` and is lent out only if it is `Sync`.
unsafe impl Send for Storage {}
// SAFETY: as above.
unsafe impl Sync for Storage {}

impl UnwindSafe for Storage {}
impl RefUnwindSafe for Storage {}

impl Storage {
    /// Chooses a device, allocator, stream or alignment other than the default.
    #[inline]
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// `len` zero bytes from the host's current allocator. Length 0 takes no block, only the counts.
    #[inline]
    pub fn zeroed(len: usize) -> Result<Self, Error> {
        let plain = Self::plain(len, ALIGN, Init::Zeros);
        plain::or_else(plain, move || Self::builder().allocate_any(len, Init::Zeros))
    }

    /// A copy of `elements`, from the host's current allocator.
    #[inline]
    pub fn from_slice<T: Pod>(elements: &[T]) -> Result<Self, Error> {
        let plain = Self::plain(size_of_val(elements), ALIGN.max(align_of::<T>()), Init::Anything);
        // SAFETY: the storage is new, on the host, and as long as the elements.
        let plain = plain.inspect(|storage| unsafe { plain::copy(elements, storage) });
        plain::or_else(plain, move || Self::builder().copy_of_any_slice(elements))
    }

    #[inline(always)]
    fn plain(len: usize, align: usize, init: Init) -> Option<Self> {
        if registry::is_heap(Device::Host) { plain::create(len, align, init, true) } else { None }
    }

    /// The only reference to `memory`.
    #[inline]
    pub(super) fn new(memory: Memory) -> Result<Self, Error> {
        let (start, len) = (memory.start(), memory.len);
        let header = Header::create(memory)?;
        Ok(Self { header, start, len })
    }

    /// A storage for `range` of these bytes, which keeps all of them alive. It allocates nothing.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        let (start, end) = block::ends(range, self.len);
        if start > end || end > self.len {
            return Err(Error::OutOfBounds { start, end, len: self.len });
        }
        let mut view = self.clone();
        view.start = block::advance(self.start, start);
        view.len = end - start;
        Ok(view)
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first byte, in the address space of the storage's device. Never null.
    ///
    /// The pointer is valid until the memory is released, resized or moved. Writing through it is
    /// sound only if the memory is writable and no slice of those bytes is in use.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// How many bytes into the underlying memory this view starts.
    pub fn offset(&self) -> usize {
        self.start.addr().get() - self.memory().start().addr().get()
    }

    /// Where the bytes are.
    #[inline]
    pub fn device(&self) -> Device {
        self.memory().device
    }

    /// The stream on which the storage is filled, resized and freed.
    pub fn stream(&self) -> &Stream {
        self.memory().stream()
    }

    /// The allocator that made the memory; `None` if it is foreign.
    pub fn allocator(&self) -> Option<&dyn Allocator> {
        Some(self.memory().allocation()?.supplier.get())
    }

    /// The whole block, for its allocator to look at; `None` if the memory is foreign or has no bytes.
    pub(crate) fn block(&self) -> Option<&Block> {
        Some(&self.memory().allocation()?.block).filter(|block| block.size() != 0)
    }

    /// Tells the allocator that work about to be queued on `stream` uses the storage, so that the
    /// memory is not reused before that work is done.
    ///
    /// Foreign device memory has no allocator to tell, and gives [`Error::Unsupported`]: keep a clone
    /// until the work is done.
    pub fn record_use(&self, stream: &Stream) -> Result<(), Error> {
        self.memory().record_use(stream)
    }

    /// Whether the two keep the same memory alive, whichever parts of it they cover.
    pub fn shares_memory_with(&self, other: &Self) -> bool {
        self.header == other.header
    }

    /// How many storages, views and exports share the memory, this one included. All the counts on
    /// one pointer are one reference.
    pub fn strong_count(&self) -> usize {
        self.header().counts.load().strong()
    }

    /// How many [`WeakStorage`](super::WeakStorage)s refer to the memory.
    pub fn weak_count(&self) -> usize {
        self.header().counts.load().weak()
    }

    /// Whether no other reference, strong or weak, exists.
    #[inline]
    pub fn is_unique(&self) -> bool {
        self.header().counts.load().is_unique()
    }

    #[inline]
    pub(super) fn header(&self) -> &Header {
        // SAFETY: this reference keeps the header alive.
        unsafe { self.header.as_ref() }
    }

    #[inline]
    pub(super) fn memory(&self) -> &Memory {
        // SAFETY: the memory changes only through `&mut` of the only reference, or after the last.
        self.header().memory.with(|memory| unsafe { &**memory })
    }

    pub(super) fn region(&self) -> Region<'_> {
        Region { memory: self.memory(), start: self.start, len: self.len }
    }
}

impl Clone for Storage {
    #[inline]
    fn clone(&self) -> Self {
        self.header().counts.add_strong();
        Self { ..*self }
    }
}

impl Drop for Storage {
    #[inline]
    fn drop(&mut self) {
        match self.header().counts.drop_strong() {
            Left::Strong => {}
            // SAFETY: this was the last strong reference.
            left => unsafe { Header::release(self.header, left) },
        }
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Storage")
            .field("start", &self.start)
            .field("len", &self.len)
            .field("device", &self.device())
            .field("access", &self.access())
            .finish_non_exhaustive()
    }
}

/// Why a storage could not be turned into something else, with the storage as it was.
#[derive(Debug)]
pub struct IntoError {
    /// The storage that was given.
    pub storage: Storage,
    /// The reason.
    pub error: Error,
}

impl fmt::Display for IntoError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for IntoError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

impl From<IntoError> for Error {
    fn from(refused: IntoError) -> Self {
        refused.error
    }
}
