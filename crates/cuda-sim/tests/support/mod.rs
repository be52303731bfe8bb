//! Short forms of raw driver calls. Device memory is simulated, so a wrong address harms nothing.
#![allow(dead_code, unused_imports, reason = "each test program uses a part")]

use std::ffi::c_void;
use std::ptr::{self, null_mut};

pub use cuda_sim::{Config, Failure, Kind, Schedule, Sim};
pub use cudarc::driver::sys::cudaError_enum::*;
pub use cudarc::driver::sys::{CUmemPool_attribute::*, CUstreamCaptureMode::*, *};

pub const MIB: usize = 1 << 20;
pub const GRANULE: usize = 2 * MIB;
/// The distance from one granule to the next.
pub const STEP: u64 = GRANULE as u64;
pub const LEGACY: CUstream = ptr::without_provenance_mut(1);
pub const PER_THREAD: CUstream = ptr::without_provenance_mut(2);

/// The result of a call. A first argument of `_` is a result that is thrown away.
macro_rules! cu {
    ($name:ident(_ $(, $argument:expr)*)) => { cu!($name(std::mem::MaybeUninit::uninit().as_mut_ptr() $(, $argument)*)) };
    ($name:ident($($argument:expr),*)) => {{
        #[allow(unused_unsafe)]
        // SAFETY: host pointers in these tests are valid for as long as their work is queued.
        let result = unsafe { $name($($argument),*) };
        result
    }};
}

/// A call that must succeed.
macro_rules! ok {
    ($($call:tt)*) => { assert_eq!(cu!($($call)*), CUDA_SUCCESS, "{}", stringify!($($call)*)) };
}

/// What a call that must succeed puts in its first argument, which is written `_`.
macro_rules! get {
    ($name:ident(_ $(, $argument:expr)*)) => {{
        let mut out = std::mem::MaybeUninit::uninit();
        ok!($name(out.as_mut_ptr() $(, $argument)*));
        // SAFETY: the call succeeded.
        unsafe { out.assume_init() }
    }};
}

/// Makes a device's primary context current.
pub fn enter(device: i32) -> CUcontext {
    ok!(cuInit(0));
    let context = get!(cuDevicePrimaryCtxRetain(_, device));
    ok!(cuCtxSetCurrent(context));
    context
}

/// Runs `calls` on a new thread, which has no context.
pub fn elsewhere<T>(calls: impl FnOnce() -> T) -> T {
    struct Sent<T>(T);
    // SAFETY: these hold only the driver's handles, and this thread waits meanwhile.
    unsafe impl<T> Send for Sent<T> {}
    let calls = Sent(calls);
    std::thread::scope(|scope| scope.spawn(|| Sent({ calls }.0())).join().unwrap().0)
}

pub fn stream() -> CUstream {
    get!(cuStreamCreate(_, CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
}

pub fn blocking_stream() -> CUstream {
    get!(cuStreamCreate(_, 0))
}

pub fn stream_id(stream: CUstream) -> u64 {
    let mut id = 0;
    ok!(cuStreamGetId(stream, &mut id));
    id
}

pub fn event() -> CUevent {
    get!(cuEventCreate(_, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))
}

/// A new event for the work queued so far.
pub fn mark(stream: CUstream) -> CUevent {
    let event = event();
    ok!(cuEventRecord(event, stream));
    event
}

/// Orders the later work of `second` after the earlier work of `first`.
pub fn order(first: CUstream, second: CUstream) {
    ok!(cuStreamWaitEvent(second, mark(first), 0));
}

pub fn block(size: usize) -> u64 {
    get!(cuMemAlloc_v2(_, size))
}

pub fn pinned(size: usize) -> *mut c_void {
    get!(cuMemHostAlloc(_, size, 0))
}

pub fn location(device: i32) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device }
}

pub fn on_device() -> CUmemAllocationProp {
    // SAFETY: zero is valid in every field.
    let mut properties: CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = location(0);
    properties
}

pub fn grant(device: i32) -> CUmemAccessDesc {
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    CUmemAccessDesc { location: location(device), flags }
}

pub fn range(granules: usize) -> u64 {
    get!(cuMemAddressReserve(_, granules * GRANULE, 0, 0, 0))
}

pub fn handle(granules: usize) -> u64 {
    get!(cuMemCreate(_, granules * GRANULE, &on_device(), 0))
}

pub fn map(at: u64, granules: usize, handle: u64) -> CUresult {
    cu!(cuMemMap(at, granules * GRANULE, 0, handle, 0))
}

pub fn unmap(at: u64, granules: usize) -> CUresult {
    cu!(cuMemUnmap(at, granules * GRANULE))
}

/// Lets device 0 read and write.
pub fn allow(at: u64, granules: usize) -> CUresult {
    cu!(cuMemSetAccess(at, granules * GRANULE, &grant(0), 1))
}

/// A range that starts with a mapping of each of these sizes. No device has access yet.
pub fn mappings(granules: usize, sizes: &[usize]) -> u64 {
    let start = range(granules);
    sizes.iter().fold(start, |at, &size| {
        assert_eq!(map(at, size, handle(size)), CUDA_SUCCESS);
        at + size as u64 * STEP
    });
    start
}

/// A new address at which device 0 can use a handle of one granule.
pub fn view(handle: u64) -> u64 {
    let at = range(1);
    assert_eq!([map(at, 1, handle), allow(at, 1)], [CUDA_SUCCESS; 2]);
    at
}

/// A pool of the driver's that keeps what is freed. A `limit` of 0 is none.
pub fn pool(limit: usize) -> CUmemoryPool {
    // SAFETY: zero is valid in every field.
    let mut properties: CUmemPoolProps = unsafe { std::mem::zeroed() };
    (properties.allocType, properties.location) = (on_device().type_, location(0));
    // CUDA 12.2 names these bytes `maxSize`.
    properties.reserved[..8].copy_from_slice(&limit.to_ne_bytes());
    let (pool, mut keep) = (get!(cuMemPoolCreate(_, &properties)), u64::MAX);
    ok!(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, (&raw mut keep).cast()));
    pool
}

pub fn attribute(pool: CUmemoryPool, which: CUmemPool_attribute) -> u64 {
    let mut value = 0u64;
    ok!(cuMemPoolGetAttribute(pool, which, (&raw mut value).cast()));
    value
}

pub fn reserved_mib(pool: CUmemoryPool) -> u64 {
    attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) / MIB as u64
}

/// Queues a write of 64 bytes.
pub fn write(at: u64, byte: u8, stream: CUstream) {
    ok!(cuMemsetD8Async(at, byte, 64, stream));
}

/// Whether 64 bytes hold `byte` once the stream gets to them.
pub fn holds(at: u64, byte: u8, stream: CUstream) -> bool {
    let mut bytes = [!byte; 64];
    ok!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), at, 64, stream));
    ok!(cuStreamSynchronize(stream));
    bytes == [byte; 64]
}

pub fn begin(stream: CUstream, mode: CUstreamCaptureMode) {
    ok!(cuStreamBeginCapture_v2(stream, mode));
}

pub fn end(stream: CUstream) -> CUresult {
    cu!(cuStreamEndCapture(stream, &mut null_mut()))
}

/// The work that `queue` puts on a stream, ready to launch.
pub fn captured(stream: CUstream, queue: impl FnOnce()) -> CUgraphExec {
    let mut graph = null_mut();
    begin(stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    queue();
    ok!(cuStreamEndCapture(stream, &mut graph));
    let executable = get!(cuGraphInstantiateWithFlags(_, graph, 0));
    ok!(cuGraphDestroy(graph));
    executable
}

/// Runs `calls` in relaxed capture mode.
pub fn relaxed<T>(calls: impl FnOnce() -> T) -> T {
    let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    ok!(cuThreadExchangeStreamCaptureMode(&mut mode));
    let result = calls();
    ok!(cuThreadExchangeStreamCaptureMode(&mut mode));
    result
}

/// A closure as a `CUhostFn` and its argument. The caller keeps what it borrows alive.
pub fn callback<F: FnOnce()>(function: F) -> (CUhostFn, *mut c_void) {
    unsafe extern "C" fn call<F: FnOnce()>(function: *mut c_void) {
        // SAFETY: the box below, which the driver hands back once.
        unsafe { Box::from_raw(function.cast::<F>())() }
    }
    (Some(call::<F>), Box::into_raw(Box::new(function)).cast())
}

pub fn call_back(stream: CUstream, function: impl FnOnce()) {
    let (function, argument) = callback(function);
    ok!(cuLaunchHostFunc(stream, function, argument));
}

/// Runs `child` in a forked process, and waits for it. A panic there fails the test.
pub fn forked(child: impl FnOnce()) {
    // SAFETY: the child makes only calls that its parent has made already, and leaves by `_exit`.
    unsafe {
        let (process, mut status) = (libc::fork(), -1);
        if process == 0 {
            libc::_exit(
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).is_err().into(),
            );
        }
        libc::waitpid(process, &mut status, 0);
        assert_eq!(status, 0);
    }
}
