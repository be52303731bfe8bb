//! `tensalloc_weak`, which is a [`WeakStorage`] on the heap.

use std::ptr;

use tensalloc::{Storage, WeakStorage};

use crate::boundary::{Handle, Out, required, returning};
use crate::error::Status;

#[unsafe(no_mangle)]
extern "C" fn tensalloc_storage_downgrade(
    storage: Option<&Storage>,
    out: Out<'_, WeakStorage>,
) -> Status {
    returning(out, || Ok(Handle::reserve()?.hold(required(storage, "storage")?.downgrade())))
}

#[unsafe(no_mangle)]
extern "C" fn tensalloc_weak_upgrade(weak: Option<&WeakStorage>, out: Out<'_, Storage>) -> Status {
    returning(out, || match required(weak, "weak")?.upgrade() {
        Some(storage) => Ok(Handle::reserve()?.hold(storage)),
        None => Ok(ptr::null_mut()),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_weak_release(weak: *mut WeakStorage) {
    // SAFETY: by the header, the handle ends here.
    unsafe { Handle::release(weak) }
}
