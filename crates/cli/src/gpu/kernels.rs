//! The kernels that write and check memory.
//!
//! `ptxas` accepts them for `sm_50`, `sm_75`, `sm_90` and `sm_100`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use cudarc::driver::{CudaFunction, CudaStream, LaunchArgs, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use tensalloc::cuda::{Buffer, PoolStream};
use tensalloc::internal::cuda::Context;

/// The driver compiles it, so no toolkit is needed.
const PTX: &str = include_str!("kernels.ptx");

/// The kernels stride over their words, so any grid will do. This one fills a card.
const GRID: LaunchConfig =
    LaunchConfig { grid_dim: (256, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };

const ONE_THREAD: LaunchConfig =
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

pub struct Kernels {
    pub context: Context,
    fill: CudaFunction,
    check: CudaFunction,
    spin: CudaFunction,
}

pub fn cudarc(stream: &PoolStream) -> Result<&Arc<CudaStream>> {
    // SAFETY: this program captures only through `PoolStream::capture`.
    Ok(unsafe { stream.cudarc() }?)
}

/// # Safety
///
/// The arguments are the kernel's, and its memory is the caller's until it has run.
unsafe fn launch(arguments: &mut LaunchArgs<'_>, grid: LaunchConfig) -> Result<()> {
    // SAFETY: the caller's contract.
    unsafe { arguments.launch(grid) }.map(drop).context("cannot launch a kernel")
}

impl Kernels {
    pub fn load(context: Context) -> Result<Self> {
        let module = context.cudarc_default_stream()?.context().load_module(Ptx::from_src(PTX));
        let module = module.context("the driver cannot compile the kernels")?;
        let [fill, check, spin] = ["fill", "check", "spin"].map(|name| module.load_function(name));
        Ok(Self { context, fill: fill?, check: check?, spin: spin? })
    }

    /// Queues the setting of every word to `value`.
    pub fn fill(&self, stream: &PoolStream, to: &mut Buffer<u32>, value: u32) -> Result<()> {
        let (stream, words) = (cudarc(stream)?, to.len() as u64);
        let to = to.arg_mut(stream)?;
        // SAFETY: these are the kernel's parameters.
        unsafe { launch(stream.launch_builder(&self.fill).arg(&to).arg(&words).arg(&value), GRID) }
    }

    /// # Safety
    ///
    /// `bytes` from `to` are the caller's to write on `stream`.
    pub unsafe fn fill_at(&self, stream: &CudaStream, to: u64, bytes: usize) -> Result<()> {
        let words = bytes as u64 / 4;
        // SAFETY: the caller's contract, and these are the kernel's parameters.
        unsafe { launch(stream.launch_builder(&self.fill).arg(&to).arg(&words).arg(&0u32), GRID) }
    }

    /// Queues the adding to `wrong` of how many words are not `value`.
    pub fn check(
        &self,
        stream: &PoolStream,
        from: &Buffer<u32>,
        value: u32,
        wrong: &mut Buffer<u32>,
    ) -> Result<()> {
        assert!(!wrong.is_empty());
        let (stream, words) = (cudarc(stream)?, from.len() as u64);
        let (from, wrong) = (from.arg(stream)?, wrong.arg_mut(stream)?);
        let mut arguments = stream.launch_builder(&self.check);
        // SAFETY: these are the kernel's parameters.
        unsafe { launch(arguments.arg(&from).arg(&words).arg(&value).arg(&wrong), GRID) }
    }

    /// Keeps `stream` busy, so that the host runs ahead of it.
    pub fn spin(&self, stream: &CudaStream, time: Duration) -> Result<()> {
        let nanoseconds = time.as_nanos() as u64;
        // SAFETY: this is the kernel's parameter.
        unsafe { launch(stream.launch_builder(&self.spin).arg(&nanoseconds), ONE_THREAD) }
    }
}
