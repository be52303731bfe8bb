//! Device elements for cudarc's copies, kernels and libraries.
//!
//! The invariant: cudarc gets an address only for a stream that follows every earlier use that it conflicts
//! with, and the storage is released only behind all of them.

mod kernel_arg;
mod part;
mod tracked;

use core::fmt;
use core::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};

pub use kernel_arg::KernelArg;
pub use part::Part;
use tracked::Tracked;

use crate::cuda::driver::Context;
use crate::cuda::order::lending;
use crate::cuda::pool::PoolStream;
use crate::storage::{Appender, Error};
use crate::{Device, Storage};

/// A device [`Storage`] as elements of `T`. It goes wherever cudarc takes a `DevicePtr` or a
/// `DevicePtrMut`, and into kernels by [`arg`](Self::arg) and [`arg_mut`](Self::arg_mut).
///
/// It holds memory, unlike a `plan::Buffer`, which is only a size and a lifetime for the planner.
///
/// It may be used on any stream. Each use is ordered after the earlier ones that it conflicts with,
/// and the memory's reuse after all of them, so a buffer can be dropped while its work is queued.
///
/// ```
/// # #[cfg(not(target_os = "linux"))] return Ok(());
/// # #[cfg(target_os = "linux")] let _sim = cuda_sim::Sim::new(Default::default());
/// use tensalloc::cuda::{Buffer, Pool};
///
/// let pool = Pool::new(0)?;
/// let (own, theirs) = (pool.stream()?, cudarc::driver::CudaContext::new(0)?.new_stream()?);
/// let mut numbers = Buffer::<f32>::zeroed(&own, 3)?;
/// // SAFETY: nothing captures the stream.
/// unsafe { own.cudarc() }?.memcpy_htod(&[1.0, 2.0, 3.0], &mut numbers)?;
/// assert_eq!(theirs.clone_dtoh(&numbers.part(1..)?)?, [2.0, 3.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Writing bytes that other storages share copies them first, as [`Storage::make_unique`] does.
///
/// The host waits in three cases: to drop a buffer over foreign memory; to write or drop the source of
/// cudarc's copy between devices, which does not say what stream it runs on; and when a capture needs
/// earlier work from another stream.
///
/// cudarc's traits return no error. If a use cannot be tracked, or that copy fails, the call gets a
/// null address, cudarc's next call on the context fails, and so does a capture on the stream. cudarc's
/// copies refuse the address, but a cuBLAS kernel would fault: give it its output as
/// [`part_mut(..)`](Self::part_mut). `arg` and `arg_mut` return the error.
///
/// A stream that uses a buffer must belong to a primary context.
///
/// # Hazards of cudarc
///
/// cudarc 0.19 has some hazards that a `Buffer` cannot prevent, any more than cudarc's own `CudaSlice`
/// can:
///
/// - `memcpy_dtoh` copies as many elements as its *destination* has, even past the source's end.
/// - `begin_capture` and `CudaGraph::launch` are safe functions, though a graph keeps the address of
///   any `Vec` that it copies, and its launches are ordered with no other stream.
/// - `DevicePtr` is a safe trait with public events, so safe code can name any address or cut a use's
///   tracking short.
/// - If the driver fails to record an event, cudarc only leaves an error in the context. A buffer that
///   finds the error waits for the whole GPU. But cudarc's other calls take that error out for a
///   moment, and another thread can miss it just then.
pub struct Buffer<T> {
    memory: Tracked,
    stream: Arc<CudaStream>,
    element: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    /// The elements in `storage`, which is on a GPU. It may be foreign; then dropping the buffer
    /// blocks until its work is complete.
    pub fn new(storage: Storage) -> Result<Self, Error> {
        const { assert!(size_of::<T>() != 0, "bytes cannot be counted in elements of size 0") };
        let Device::Cuda(ordinal) = storage.device() else {
            return Err(Error::Unsupported("a device buffer over host memory"));
        };
        let (address, len) = (storage.as_ptr().addr(), storage.len());
        if len != 0 && (address % align_of::<T>() != 0 || len % size_of::<T>() != 0) {
            return Err(Error::ElementMismatch {
                element: core::any::type_name::<T>(),
                address,
                len,
            });
        }
        let context = Context::open(ordinal)?;
        let stream = lending::to_cudarc(context, storage.stream())?;
        Ok(Self { memory: Tracked::new(storage, context), stream, element: PhantomData })
    }

    /// `len` zeros, from the pool of `stream`.
    pub fn zeroed(stream: &PoolStream, len: usize) -> Result<Self, Error> {
        let builder = stream.builder().align(align_of::<T>());
        Self::new(builder.zeroed(len.saturating_mul(size_of::<T>()))?)
    }

    /// `len` elements for an output, from the pool of `stream`, with no work queued to zero them. Until they
    /// are written they hold arbitrary values, such as those of a tensor that was freed.
    ///
    /// ```
    /// # #[cfg(not(target_os = "linux"))] return Ok(());
    /// # #[cfg(target_os = "linux")] let _sim = cuda_sim::Sim::new(Default::default());
    /// use tensalloc::cuda::{Buffer, Pool};
    ///
    /// let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
    /// let mut output = Buffer::<f32>::for_overwrite(&Pool::new(0)?.stream()?, 2)?;
    /// stream.memcpy_htod(&[1.0, 2.0], &mut output)?;
    /// assert_eq!(stream.clone_dtoh(&output)?, [1.0, 2.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn for_overwrite(stream: &PoolStream, len: usize) -> Result<Self, Error> {
        let builder = stream.builder().align(align_of::<T>());
        // SAFETY: no slice covers a device's bytes, and a copy of them to the host is initialised.
        Self::new(unsafe { builder.uninit(len.saturating_mul(size_of::<T>())) }?)
    }

    /// Appends `len` elements to an [`Appender`] on a GPU. `write` queues the kernels or copies that write
    /// them where they will stay, on any stream. Elements that it leaves out are as those of
    /// [`for_overwrite`](Self::for_overwrite). If it fails, nothing is appended.
    ///
    /// ```
    /// # #[cfg(not(target_os = "linux"))] return Ok(());
    /// # #[cfg(target_os = "linux")] let _sim = cuda_sim::Sim::new(Default::default());
    /// use std::error::Error;
    /// use tensalloc::cuda::{Buffer, Pool};
    ///
    /// let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
    /// let mut keys = Pool::new(0)?.stream()?.builder().appender(64 << 20)?;
    /// for key in [1.0f32, 2.0] {
    ///     Buffer::append_to::<Box<dyn Error>>(&mut keys, 1, |mut new| {
    ///         Ok(stream.memcpy_htod(&[key], &mut new)?)
    ///     })?;
    /// }
    /// assert_eq!(stream.clone_dtoh(&Buffer::<f32>::new(keys.storage())?)?, [1.0, 2.0]);
    /// # Ok::<(), Box<dyn Error>>(())
    /// ```
    pub fn append_to<E: From<Error>>(
        appender: &mut Appender,
        len: usize,
        write: impl FnOnce(Part<&mut Self>) -> Result<(), E>,
    ) -> Result<(), E> {
        let write = |tail| {
            let mut tail = Self::new(tail)?;
            tail.memory.write_in_place();
            write(tail.part_mut(..)?)?;
            Ok(tail.memory.settled().map(drop)?)
        };
        // SAFETY: a part gives out no storage, and once the buffer is settled, the appender's stream follows
        // its writes. Bytes that were left out are as in `for_overwrite`, since `new` refuses the host's.
        unsafe { appender.append_raw(len.saturating_mul(size_of::<T>()), write) }
    }

    /// A copy of `elements`, from the pool of `stream`.
    pub fn from_slice(stream: &PoolStream, elements: &[T]) -> Result<Self, Error> {
        Self::new(stream.builder().copy_of_slice(elements)?)
    }

    /// How many elements there are.
    pub fn len(&self) -> usize {
        self.memory.len() / size_of::<T>()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes, to share, copy or export. Their stream's later work follows the buffer's writes.
    pub fn storage(&self) -> Result<&Storage, Error> {
        self.memory.storage()
    }

    /// The bytes, whose later uses follow all of the buffer's.
    pub fn into_storage(mut self) -> Result<Storage, Error> {
        self.memory.settled().cloned()
    }

    /// The address, for a kernel on `stream` that only reads it.
    pub fn arg<'a>(&'a self, stream: &'a CudaStream) -> Result<KernelArg<'a>, Error> {
        let guard = self.memory.read(stream)?;
        Ok(KernelArg::new(self.memory.address(), guard))
    }

    /// The address, for a kernel on `stream` that may write it.
    pub fn arg_mut<'a>(&'a mut self, stream: &'a CudaStream) -> Result<KernelArg<'a>, Error> {
        let (address, guard) = self.memory.write(stream)?;
        Ok(KernelArg::new(address, guard))
    }

    /// [`arg`](Self::arg) for cudarc's own calls, which may not run on the stream that they name.
    fn source<'a>(&'a self, stream: &'a CudaStream) -> Result<KernelArg<'a>, Error> {
        if core::ptr::eq(stream, &*self.stream) {
            self.memory.expect_peer()?;
        }
        self.arg(stream)
    }
}

impl<T: Pod> DeviceSlice<T> for Buffer<T> {
    fn len(&self) -> usize {
        self.len()
    }

    /// The storage's stream if cudarc made it, and else the default stream. A pool's stream comes only
    /// from [`PoolStream::cudarc`].
    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

impl<T: Pod> DevicePtr<T> for Buffer<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        KernelArg::or_null(self.source(stream), stream, self.memory.context())
    }
}

impl<T: Pod> DevicePtrMut<T> for Buffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        let context = self.memory.context();
        KernelArg::or_null(self.arg_mut(stream), stream, context)
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("address", &format_args!("{:#x}", self.memory.address()))
            .field("bytes", &self.memory.len())
            .finish_non_exhaustive()
    }
}
