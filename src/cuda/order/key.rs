//! What a timeline is found by.

use core::ffi::c_void;
use core::num::NonZeroU64;
use core::ptr;
// Not `crate::sync`: the count orders nothing.
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::cuda::driver::{Result, StreamRef};

/// Tells timelines apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    /// A stream's id, which unlike its handle is never reused.
    Stream(u64),
    /// A capture's id, and one stream in it, which cannot be asked for its own id.
    Capture(u64, StreamName),
    /// The blocks of one stream that are known by pointer.
    Pointers(HomeStream),
}

/// What a stream's handle means on the calling thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StreamName {
    Handle(usize),
    /// `CU_STREAM_PER_THREAD`, which is a different stream on each.
    PerThread(u64),
}

thread_local! {
    /// A number that no other thread has had.
    static THREAD: u64 = {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        NEXT.fetch_add(1, Relaxed)
    };
}

impl StreamName {
    pub fn of(stream: StreamRef<'_>) -> Self {
        match stream.is_per_thread() {
            true => Self::PerThread(THREAD.with(|&number| number)),
            false => Self::Handle(stream.handle().addr()),
        }
    }
}

/// The stream that a block known by pointer was made on. As in PyTorch and CuPy, that is a handle. Only
/// the per-thread default stream, whose handle every thread shares, goes by its id, with the top bit set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HomeStream(pub NonZeroU64);

impl HomeStream {
    /// `CU_STREAM_LEGACY`, which null means too.
    pub const LEGACY: Self = Self(NonZeroU64::MIN);
    const PER_THREAD: u64 = 1 << 63;

    /// `stream` is not capturing.
    #[inline]
    pub fn of(stream: StreamRef<'_>) -> Result<Self> {
        match stream.is_per_thread() {
            true => Ok(Self::of_word(stream.id()? | Self::PER_THREAD)),
            false => Ok(Self::of_handle(stream.handle())),
        }
    }

    /// Does not tell threads' default streams apart.
    #[inline]
    pub fn of_handle(handle: *mut c_void) -> Self {
        Self::of_word(handle.addr() as u64)
    }

    #[inline]
    fn of_word(word: u64) -> Self {
        NonZeroU64::new(word).map_or(Self::LEGACY, Self)
    }

    /// The `CUstream`.
    #[inline]
    pub fn handle(self) -> *mut c_void {
        match self.0.get() {
            1 => ptr::null_mut(),
            Self::PER_THREAD.. => ptr::without_provenance_mut(2),
            handle => ptr::with_exposed_provenance_mut(handle as usize),
        }
    }
}
