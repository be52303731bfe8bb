//! The queue of device work that an operation is ordered on.

use core::any::Any;
use core::ffi::c_void;
use core::fmt;
use std::sync::Arc;

/// A queue of device work. Only the [`Allocator`](super::Allocator) that is given one looks inside,
/// and host allocators ignore it.
///
/// ```
/// use std::sync::Arc;
/// use tensalloc::storage::Stream;
///
/// struct Queue(u32);
///
/// let stream = Stream::new(Arc::new(Queue(7)));
/// assert_eq!(stream.downcast_ref::<Queue>().unwrap().0, 7);
/// assert_ne!(stream, Stream::DEFAULT);
/// ```
#[derive(Clone)]
pub struct Stream(Kind);

#[derive(Clone)]
enum Kind {
    Raw(*mut c_void),
    Counted(Arc<dyn Any + Send + Sync>),
}

// SAFETY: `from_raw` demands a handle that any thread may use; the other kind is `Send + Sync`.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// The device's default stream, whose raw handle is null.
    pub const DEFAULT: Self = Self(Kind::Raw(core::ptr::null_mut()));

    /// A stream that `queue` stands for. Storages made on it keep `queue` alive.
    pub fn new(queue: Arc<dyn Any + Send + Sync>) -> Self {
        Self(Kind::Counted(queue))
    }

    /// A stream that belongs to someone else, such as a `CUstream`.
    ///
    /// # Safety
    ///
    /// `handle` is a stream of the driver whose allocators it may reach. It stays valid, and names the
    /// same stream on every thread that uses it, while this value or a clone lives. Each storage made
    /// on it, and each copy-on-write of those, holds a clone.
    pub const unsafe fn from_raw(handle: *mut c_void) -> Self {
        Self(Kind::Raw(handle))
    }

    /// The handle given to [`from_raw`](Self::from_raw), or `None` for a stream from
    /// [`new`](Self::new).
    #[inline]
    pub fn as_raw(&self) -> Option<*mut c_void> {
        match self.0 {
            Kind::Raw(handle) => Some(handle),
            Kind::Counted(_) => None,
        }
    }

    /// Tells streams apart in a profile; 0 for the default.
    pub(super) fn id(&self) -> u64 {
        match &self.0 {
            Kind::Raw(handle) => handle.addr() as u64,
            Kind::Counted(queue) => Arc::as_ptr(queue).addr() as u64,
        }
    }

    /// The queue given to [`new`](Self::new).
    #[cfg(feature = "cuda")]
    pub(crate) fn queue(&self) -> Option<&Arc<dyn Any + Send + Sync>> {
        match &self.0 {
            Kind::Raw(_) => None,
            Kind::Counted(queue) => Some(queue),
        }
    }

    /// The queue given to [`new`](Self::new), if it is a `T`.
    pub fn downcast_ref<T: Any>(&self) -> Option<&T> {
        match &self.0 {
            Kind::Raw(_) => None,
            Kind::Counted(queue) => queue.downcast_ref(),
        }
    }
}

impl Default for Stream {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Kind::Raw(a), Kind::Raw(b)) => a == b,
            (Kind::Counted(a), Kind::Counted(b)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Raw(handle) => write!(f, "Stream(raw {handle:p})"),
            Kind::Counted(queue) => write!(f, "Stream({:p})", Arc::as_ptr(queue).cast::<()>()),
        }
    }
}
