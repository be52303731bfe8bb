//! A buffer's address in one kernel launch.

use core::marker::PhantomData;

use cudarc::driver::{CudaStream, LaunchArgs, PushKernelArg, SyncOnDrop};

use crate::cuda::driver::Context;
use crate::cuda::order::lending;
use crate::storage::Error;

/// A pointer argument for kernels on one stream. cudarc does not tell an argument which stream it is
/// launched on, so [`Buffer::arg`](super::Buffer::arg) is told instead.
///
/// It covers the launches on that stream while it lives, and marks them when it is dropped. A launch is
/// sound only on that stream, and if the argument is not leaked. A temporary lives long enough:
///
/// ```no_run
/// # use cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
/// # use tensalloc::cuda::Buffer;
/// # fn f(stream: &CudaStream, copy: &CudaFunction, to: &mut Buffer<u32>, from: &Buffer<u32>)
/// # -> Result<(), Box<dyn std::error::Error>> {
/// let count = from.len();
/// // SAFETY: these are the kernel's parameters.
/// unsafe {
///     stream
///         .launch_builder(copy)
///         .arg(&to.arg_mut(stream)?)
///         .arg(&from.arg(stream)?)
///         .arg(&count)
///         .launch(LaunchConfig::for_num_elems(count as u32))?;
/// }
/// # Ok(()) }
/// ```
///
/// The buffer cannot go before its argument:
///
/// ```compile_fail,E0505
/// # fn f(stream: &cudarc::driver::CudaStream, buffer: tensalloc::cuda::Buffer<u32>) {
/// let arg = buffer.arg(stream).unwrap();
/// drop(buffer);
/// # }
/// ```
///
/// Nor can the argument go to another thread, whose per-thread default stream it would mark instead:
///
/// ```compile_fail,E0277
/// fn send<T: Send>() {}
/// send::<tensalloc::cuda::KernelArg>();
/// ```
#[derive(Debug)]
#[must_use = "only launches made while this lives are tracked"]
pub struct KernelArg<'a> {
    address: u64,
    guard: SyncOnDrop<'a>,
    this_thread: PhantomData<*const ()>,
}

impl<'a> KernelArg<'a> {
    pub(super) fn new(address: u64, guard: SyncOnDrop<'a>) -> Self {
        Self { address, guard, this_thread: PhantomData }
    }

    pub(super) fn advanced(self, bytes: usize) -> Self {
        Self { address: self.address + bytes as u64, ..self }
    }

    pub(super) fn or_null(
        arg: Result<Self, Error>,
        stream: &CudaStream,
        likely: Context,
    ) -> (u64, SyncOnDrop<'a>) {
        match arg {
            Ok(Self { address, guard, .. }) => (address, guard),
            Err(error) => (0, lending::refuse(stream, likely, &error)),
        }
    }
}

// SAFETY: the kernel gets a device pointer, from a place that outlives the launch.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b KernelArg<'_>> for LaunchArgs<'a> {
    #[inline(always)]
    fn arg(&mut self, arg: &'b KernelArg<'_>) -> &mut Self {
        self.arg(&arg.address)
    }
}
