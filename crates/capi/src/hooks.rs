//! Functions with the signatures that other frameworks' allocator hooks have.

use std::ffi::{c_int, c_void};
use std::ptr;

use tensalloc::internal::cuda::{Context, StreamRef};
use tensalloc::internal::global;
use tensalloc::storage::Error;
use tensalloc_hooks::{device, framework, torch, warn};

use crate::boundary::guard;
use crate::error::{Failure, Result, Status};
use crate::heap;

const LITE_CPU: c_int = 0;
const LITE_CUDA: c_int = 1;

/// What a pool's blocks are aligned to.
const POOL_ALIGN: usize = 512;

/// The body of a hook. Its caller knows nothing of `tensalloc_last_error`.
fn reported<T>(call: impl FnOnce() -> Result<T>) -> Option<T> {
    guard(call).map_err(warn).ok()
}

fn unknown_lite_device(device_type: c_int) -> Failure {
    let advice = "set one of those in its config";
    Failure::new(
        Status::Unsupported,
        format_args!("Lite's device type {device_type} is neither the CPU nor CUDA: {advice}"),
    )
}

/// Lite passes the model's own number for a GPU, which is -1 if it names none, and then uses the first.
fn lite_ordinal(device: c_int) -> c_int {
    if device == -1 { 0 } else { device }
}

fn context(device: c_int) -> std::result::Result<Context, Error> {
    Ok(Context::open(device::pool(device)?.ordinal())?)
}

/// A block that any stream may use at once.
fn allocate_for_any_stream(device: c_int, size: usize, align: usize) -> Result<*mut c_void> {
    if !POOL_ALIGN.is_multiple_of(align) {
        return Err(Failure::invalid(format_args!(
            "GPU memory is aligned to {POOL_ALIGN} bytes, and not to {align}"
        )));
    }
    let stream = StreamRef::legacy(context(device)?);
    // SAFETY: the legacy stream is always valid. Lite would take the null of size 0 for a failure.
    let block = unsafe { device::allocate(size.max(1), device, ptr::null_mut()) }?;
    // The stream may have yet to finish with the block, or to wait for another that has.
    if let Err(error) = stream.synchronize() {
        // SAFETY: nobody has seen the block.
        unsafe { device::free(block) }?;
        return Err(Error::from(error).into());
    }
    Ok(block)
}

#[unsafe(no_mangle)]
extern "C" fn tensalloc_lite_alloc(
    device_type: c_int,
    device: c_int,
    size: usize,
    align: usize,
) -> *mut c_void {
    let align = heap::alignment(align);
    let block = reported(|| match device_type {
        LITE_CPU => match global::allocate(size, align) {
            block if block.is_null() => Err(heap::refused(size, align)),
            block => Ok(block.cast()),
        },
        LITE_CUDA => allocate_for_any_stream(lite_ordinal(device), size, align),
        _ => Err(unknown_lite_device(device_type)),
    });
    block.unwrap_or(ptr::null_mut())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_lite_free(device_type: c_int, device: c_int, block: *mut c_void) {
    reported(|| match device_type {
        _ if block.is_null() => Ok(()),
        LITE_CPU => {
            // SAFETY: Lite frees each block once.
            unsafe { global::free(block.cast()) };
            Ok(())
        }
        LITE_CUDA => {
            let idle = context(lite_ordinal(device)).and_then(|context| Ok(context.synchronize()?));
            // SAFETY: as above; and whichever streams used the block have finished.
            Ok(device::excuse_ending(idle.and_then(|()| unsafe { device::free(block) }))?)
        }
        _ => Err(unknown_lite_device(device_type)),
    });
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn tensalloc_torch_alloc(
    size: usize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    // SAFETY: the header has the same contract.
    unsafe { torch::alloc(size, device, stream) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_torch_free(
    block: *mut c_void,
    size: usize,
    device: c_int,
    stream: *mut c_void,
) {
    // SAFETY: the header has the same contract.
    unsafe { torch::free(block, size, device, stream) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn tensalloc_torch_record_stream(block: *mut c_void, stream: *mut c_void) {
    // SAFETY: the header has the same contract.
    unsafe { torch::record_stream(block, stream) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_cupy_alloc(
    stream: *mut c_void,
    size: usize,
    device: c_int,
) -> *mut c_void {
    // SAFETY: the header's rule for streams.
    reported(|| Ok(unsafe { framework::allocate(size, device, stream) }?))
        .unwrap_or(ptr::null_mut())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_cupy_free(_stream: *mut c_void, block: *mut c_void, device: c_int) {
    // SAFETY: CuPy frees a block with its last array, under the rule of its own pool.
    reported(|| Ok(unsafe { framework::free(device, block) }?));
}
