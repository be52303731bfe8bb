//! Finding the driver, and calling its entry points.
//!
//! cudarc supplies the types and signatures. Its loader is not used: it panics at a missing library or
//! symbol, and prefers `libcuda.so`, which may be the toolkit's stub.

// Not `crate::sync`: these are facts about the process, and outlive any one of loom's executions.
use core::ffi::{c_int, c_uint};
use core::mem;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::OnceLock;

use cudarc::driver::sys;
use libloading::Library;

use super::error::{Cause, Result};

/// The driver's own name comes first. The second is for a stand-in, such as the simulator.
const FILES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };

/// Lists each entry point once, so that none can be called without having been found. A dependant
/// chooses cudarc's CUDA version, so each must be bound in all of them; the others are in [`Driver`].
macro_rules! entry_points {
    ($($name:ident)+) => {
        #[allow(non_camel_case_types, reason = "the names are the driver's")]
        pub(super) enum Entry {
            $($name),+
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
    cuMemMap cuMemUnmap cuMemSetAccess cuMemAlloc_v2 cuMemFree_v2
    cuMemExportToShareableHandle cuMemImportFromShareableHandle
    cuMemPoolCreate cuMemPoolDestroy cuMemPoolSetAttribute cuMemPoolGetAttribute cuMemPoolTrimTo
    cuMemPoolSetAccess cuMemAllocFromPoolAsync cuMemFreeAsync
    cuMemsetD8Async cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2
    cuMemcpyPeerAsync cuMemHostRegister_v2 cuMemHostUnregister
}

/// The type of one of cudarc's wrappers, from which that of the C function behind it follows.
pub(super) trait Wrapper: Sized {
    /// It returns an integer, since a newer driver has statuses that cudarc's enum lacks.
    type Function: Copy;

    /// # Safety
    ///
    /// `self` is cudarc's wrapper of `entry`.
    #[inline]
    unsafe fn function(self, driver: &Driver, entry: Entry) -> Self::Function {
        // SAFETY: the wrapper passes its arguments on unchanged.
        unsafe { mem::transmute_copy(&driver.entries[entry as usize]) }
    }
}

macro_rules! wrappers {
    ($(($($type:ident)*))*) => {$(
        impl<$($type),*> Wrapper for unsafe fn($($type),*) -> sys::CUresult {
            type Function = unsafe extern "C" fn($($type),*) -> c_uint;
        }
    )*};
}
wrappers!(() (A) (A B) (A B C) (A B C D) (A B C D E) (A B C D E F));

/// Calls an entry point, unless this is a forked child.
macro_rules! call {
    (@infer $argument:expr) => { _ };
    ($name:ident($($argument:expr),* $(,)?)) => {
        match $crate::cuda::driver::library::usable() {
            Ok(driver) => {
                use $crate::cuda::driver::library::{Entry, Wrapper};
                let wrapper: unsafe fn($(call!(@infer $argument)),*) -> _ = cudarc::driver::sys::$name;
                let status = wrapper.function(driver, Entry::$name)($($argument),*);
                $crate::cuda::driver::error::check(stringify!($name), status)
            }
            Err(error) => Err(error),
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

/// Drivers have it since 12.5, and the pool can do without.
pub(super) const RECORD_CONTEXT: &str = "cuCtxRecordEvent";
type RecordContext = unsafe extern "C" fn(context: sys::CUcontext, event: sys::CUevent) -> c_uint;

/// A driver that has every entry point.
pub(super) struct Driver {
    /// By [`Entry`].
    entries: Box<[unsafe extern "C" fn()]>,
    pub record_context: Option<RecordContext>,
    pub capture_info: CaptureInfo,
    pub stream_id: StreamId,
    _library: Library,
}

static DRIVER: OnceLock<Driver> = OnceLock::new();
/// Whether the driver has been initialised. Only loading it leaves a forked child free to use it.
static STARTED: AtomicBool = AtomicBool::new(false);
static FORKED: AtomicBool = AtomicBool::new(false);

/// Whether this process was forked from one that had initialised the driver.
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
        FORKED.store(STARTED.load(Relaxed), Relaxed);
    }
    // SAFETY: the handler only touches atomics.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

/// Loads the driver, once. A failure is not remembered: the library may turn up later.
#[inline]
pub(super) fn load() -> Result<&'static Driver> {
    match DRIVER.get() {
        Some(driver) => Ok(driver),
        None => probe().map(|driver| DRIVER.get_or_init(|| driver)),
    }
}

/// The driver, unless this is a forked child.
#[inline]
pub(super) fn usable() -> Result<&'static Driver> {
    unless_forked().and_then(|()| load())
}

/// A stand-in that the program has loaded on purpose, or else the first of [`FILES`] that loads.
fn open() -> Option<Library> {
    #[cfg(target_os = "linux")]
    {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        // SAFETY: a library that is loaded already runs no initialiser.
        let loaded = unsafe { libloading::os::unix::Library::open(Some(FILES[1]), flags) };
        if let Ok(library) = loaded {
            return Some(library.into());
        }
    }
    // SAFETY: a library of this name is the driver, whose initialisers are safe to run.
    FILES.iter().find_map(|&file| unsafe { Library::new(file) }.ok())
}

#[cold]
fn probe() -> Result<Driver> {
    let library = open().ok_or(Cause::NoLibrary(FILES[0]))?;
    // SAFETY: each symbol is a function, which `call` gives its true type.
    let find =
        |&name| unsafe { library.get(name).map(|it| *it).map_err(|_| Cause::NoSymbol(name)) };
    let entries = SYMBOLS.iter().map(find).collect::<Result<_, _>>()?;
    // SAFETY: as for `capture_info`, below.
    let record_context = unsafe { library.get(RECORD_CONTEXT) }.ok().map(|it| *it);
    // SAFETY: this is its signature in `cuda.h`, and `Driver` keeps the library loaded.
    let capture_info = unsafe { library.get::<CaptureInfo>(CAPTURE_INFO) };
    let capture_info = *capture_info.map_err(|_| Cause::NoSymbol(CAPTURE_INFO))?;
    // SAFETY: as for `capture_info`.
    let stream_id = unsafe { library.get::<StreamId>(STREAM_ID) };
    let stream_id = *stream_id.map_err(|_| Cause::NoSymbol(STREAM_ID))?;
    Ok(Driver { entries, record_context, capture_info, stream_id, _library: library })
}

/// How many GPUs the driver has. Loads and initialises it.
pub fn device_count() -> Result<u16> {
    load()?;
    STARTED.store(true, Relaxed);
    let mut count: c_int = 0;
    // SAFETY: `count` is writable.
    unsafe {
        call!(cuInit(0))?;
        call!(cuDeviceGetCount(&mut count))?;
    }
    Ok(u16::try_from(count).unwrap_or(u16::MAX))
}

/// The newest CUDA version that the driver supports, as `1000 * major + 10 * minor`. This loads the
/// driver, and does not initialise it.
pub fn version() -> Result<u32> {
    load()?;
    let mut version: c_int = 0;
    // SAFETY: `version` is writable.
    unsafe { call!(cuDriverGetVersion(&mut version)) }?;
    Ok(version.cast_unsigned())
}
