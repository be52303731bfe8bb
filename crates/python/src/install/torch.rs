//! PyTorch's CPU tensors.
//!
//! `SetCPUAllocator` would miss whatever asks for the default allocator by name, as `deepcopy` and
//! `UntypedStorage` do. So the default allocator itself gets a copy of its vtable, with two
//! functions replaced.

use core::ffi::c_void;
use core::ptr;
use std::sync::OnceLock;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tensalloc::internal::global;
use tensalloc::internal::interpreter::VtablePointer;
use tensalloc::storage::{ALIGN, OutOfMemory};
use tensalloc_hooks::torch::throw_out_of_memory;

use super::c10::{Allocator, DataPtr, DefaultAllocator, Deleter, Reporter, Vtable};
use super::is_ours;

struct Installed {
    reporter: Reporter,
    previous_deleter: Deleter,
}

static INSTALLED: OnceLock<Installed> = OnceLock::new();

/// `libc10.so` must be loaded. The GIL keeps two calls apart.
#[pyfunction]
pub fn install_torch() -> PyResult<()> {
    if INSTALLED.get().is_some() {
        return Ok(());
    }
    let default = DefaultAllocator::find().map_err(PyRuntimeError::new_err)?;
    let vtable = default.vtable.0.to_vec().leak();
    vtable[Vtable::ALLOCATE] = (allocate as *const ()).expose_provenance();
    vtable[default.raw_deleter] = (raw_deleter as *const ()).expose_provenance();
    INSTALLED.get_or_init(|| Installed {
        reporter: default.reporter,
        previous_deleter: default.deleter,
    });
    // SAFETY: the object is a mutable static of a library that stays loaded. A thread that is
    // allocating sees one table or the other, and `free` takes the blocks of both.
    let pointer = unsafe { &*default.object.cast::<VtablePointer<usize>>() };
    pointer.replace(vtable.as_mut_ptr().wrapping_add(Vtable::HEADER));
    Ok(())
}

/// # Safety
///
/// The caller is C++, which can catch the exception.
unsafe extern "C-unwind" fn allocate(_: *mut Allocator, size: usize) -> DataPtr {
    if size == 0 {
        return DataPtr::on_cpu(ptr::null_mut(), free);
    }
    let reporter = &INSTALLED.wait().reporter;
    let block = global::allocate(size, ALIGN).cast::<c_void>();
    if block.is_null() {
        reporter.refused(size);
        let shortage = OutOfMemory::on_heap(size);
        // SAFETY: the caller's contract.
        unsafe {
            // Libraries that search for a batch size look for these first words.
            throw_out_of_memory(format_args!(
                "DefaultCPUAllocator: can't allocate memory: tensalloc: {shortage}"
            ))
        };
    }
    reporter.allocated(block, size);
    DataPtr::on_cpu(block, free)
}

extern "C" fn raw_deleter(_: *mut Allocator) -> Deleter {
    free
}

/// # Safety
///
/// `block` is null, or a live block of this allocator. It may be from before the takeover: oneDNN
/// keeps bare pointers, and asks for the deleter when it frees them.
unsafe extern "C" fn free(block: *mut c_void) {
    let installed = INSTALLED.wait();
    // SAFETY: the caller's contract.
    unsafe {
        if is_ours(block) {
            installed.reporter.freeing(block);
            global::free(block.cast());
        } else {
            (installed.previous_deleter)(block);
        }
    }
}
