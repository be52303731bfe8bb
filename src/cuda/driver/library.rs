//! Finding the driver. cudarc panics at a missing library or symbol, so both are probed first.

// Not `crate::sync`: these are facts about the process, and outlive any one of loom's executions.
use core::ffi::{c_int, c_uint};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::OnceLock;

use cudarc::driver::sys;
use libloading::Library;

use super::error::{Cause, Result};

/// In the order in which cudarc tries them.
const FILES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };

/// Lists each entry point once, so that none can be called without having been probed. A dependant
/// chooses cudarc's CUDA version, so each must be bound in all of them; the others are in [`Driver`].
macro_rules! entry_points {
    ($($name:ident)+) => {
        pub(super) mod entry {
            pub use cudarc::driver::sys::{$($name),+};
        }

        const SYMBOLS: &[&str] = &[$(stringify!($name)),+];
    };
}

entry_points! {
    cuInit cuDriverGetVersion cuDeviceGetCount cuDeviceGet cuDeviceGetName cuDeviceGetAttribute
    cuDeviceTotalMem_v2 cuDeviceCanAccessPeer cuDevicePrimaryCtxRetain
    cuCtxGetCurrent cuCtxGetDevice cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuCtxSynchronize cuMemGetInfo_v2
    cuStreamCreate cuStreamDestroy_v2 cuStreamSynchronize cuStreamQuery cuStreamWaitEvent
    cuStreamGetCtx
    cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery cuEventSynchronize
    cuThreadExchangeStreamCaptureMode cuStreamIsCapturing cuStreamBeginCapture_v2 cuStreamEndCapture
    cuGraphDestroy cuGraphInstantiateWithFlags cuGraphExecDestroy cuGraphLaunch
    cuUserObjectCreate cuUserObjectRelease cuGraphRetainUserObject
    cuMemGetAllocationGranularity cuMemAddressReserve cuMemAddressFree cuMemCreate cuMemRelease
    cuMemMap cuMemUnmap cuMemSetAccess
    cuMemPoolCreate cuMemPoolDestroy cuMemPoolSetAttribute cuMemPoolGetAttribute cuMemPoolTrimTo
    cuMemPoolSetAccess cuMemAllocFromPoolAsync cuMemFreeAsync
    cuMemsetD8Async cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2
    cuMemcpyPeerAsync cuMemHostRegister_v2 cuMemHostUnregister
}

/// Calls an entry point, unless this is a forked child. The driver has been [`load`]ed.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        if $crate::cuda::driver::is_forked() {
            Err($crate::cuda::driver::DriverError::from($crate::cuda::driver::error::Cause::Forked))
        } else {
            let status = $crate::cuda::driver::library::entry::$name($($argument),*);
            $crate::cuda::driver::error::check(stringify!($name), status as u32)
        }
    };
}
pub(super) use call;

/// Every driver since 11.3 has it, but cudarc binds it only for CUDA versions before 13.
pub(super) const CAPTURE_INFO: &str = "cuStreamGetCaptureInfo_v2";
type CaptureInfo = unsafe extern "C" fn(
    stream: sys::CUstream,
    status: *mut c_uint,
    id: *mut u64,
    graph: *mut sys::CUgraph,
    dependencies: *mut *const sys::CUgraphNode,
    dependency_count: *mut usize,
) -> c_uint;

/// Every driver since 12.0 has it, but cudarc does not bind it when built for CUDA 11.
pub(super) const STREAM_ID: &str = "cuStreamGetId";
type StreamId = unsafe extern "C" fn(stream: sys::CUstream, id: *mut u64) -> c_uint;

/// A driver that has every entry point.
pub(super) struct Driver {
    pub capture_info: CaptureInfo,
    pub stream_id: StreamId,
    _library: Library,
}

static DRIVER: OnceLock<Driver> = OnceLock::new();
static FORKED: AtomicBool = AtomicBool::new(false);

/// Whether this process was forked from one that had loaded the driver.
#[inline]
pub fn is_forked() -> bool {
    // Relaxed: written only while the child has one thread.
    FORKED.load(Relaxed)
}

/// Fails in such a process, where a lock may be held by a thread that is gone.
#[inline]
pub fn unless_forked() -> Result<()> {
    if is_forked() { Err(Cause::Forked.into()) } else { Ok(()) }
}

#[cfg(unix)]
crate::on_load::on_load!(watch_forks);

#[cfg(unix)]
fn watch_forks() {
    extern "C" fn in_child() {
        FORKED.store(DRIVER.get().is_some(), Relaxed);
    }
    // SAFETY: the handler only touches atomics.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

/// Loads the driver, once. A failure is not remembered: the library may turn up later.
pub(super) fn load() -> Result<&'static Driver> {
    match DRIVER.get() {
        Some(driver) => Ok(driver),
        None => probe().map(|driver| DRIVER.get_or_init(|| driver)),
    }
}

fn probe() -> Result<Driver> {
    // SAFETY: a library of this name is the driver, whose initialisers are safe to run.
    let library = FILES.iter().find_map(|&file| unsafe { Library::new(file) }.ok());
    let library = library.ok_or(Cause::NoLibrary(FILES[FILES.len() - 1]))?;
    for &name in SYMBOLS {
        // SAFETY: the symbol is only looked for.
        unsafe { library.get::<*const ()>(name) }.map_err(|_| Cause::NoSymbol(name))?;
    }
    // SAFETY: this is its signature in `cuda.h`, and `Driver` keeps the library loaded.
    let capture_info = unsafe { library.get::<CaptureInfo>(CAPTURE_INFO) };
    let capture_info = *capture_info.map_err(|_| Cause::NoSymbol(CAPTURE_INFO))?;
    // SAFETY: as for `capture_info`.
    let stream_id = unsafe { library.get::<StreamId>(STREAM_ID) };
    let stream_id = *stream_id.map_err(|_| Cause::NoSymbol(STREAM_ID))?;
    Ok(Driver { capture_info, stream_id, _library: library })
}

/// How many GPUs the driver has. Loads and initialises it.
pub fn device_count() -> Result<u16> {
    load()?;
    let mut count: c_int = 0;
    // SAFETY: `count` is writable.
    unsafe {
        call!(cuInit(0))?;
        call!(cuDeviceGetCount(&mut count))?;
    }
    Ok(u16::try_from(count).unwrap_or(u16::MAX))
}

/// The newest CUDA version that the driver supports, as `1000 * major + 10 * minor`.
pub fn version() -> Result<u32> {
    load()?;
    let mut version: c_int = 0;
    // SAFETY: `version` is writable.
    unsafe { call!(cuDriverGetVersion(&mut version)) }?;
    Ok(version.cast_unsigned())
}
