//! `tensalloc_storage`, which is a [`Storage`] on the heap.
//!
//! Nothing here makes a slice of a storage's bytes, so C may write them whenever it likes.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use tensalloc::Storage;
use tensalloc::storage::{ALIGN, Access, Builder, Stream};

use crate::boundary::{Handle, Out, fill, required, returning, status};
use crate::device::{DeviceCode, open};
use crate::error::{Failure, Result, Status};
use crate::heap::alignment;

const UNINITIALIZED: u32 = 1;
const READ_ONLY: u32 = 2;

/// Whether `flags` is `flag`, the only one that the call knows.
fn has_flag(flags: u32, flag: u32) -> Result<bool> {
    match flags & !flag {
        0 => Ok(flags != 0),
        unknown => Err(Failure::invalid(format_args!("this call has no flag {unknown:#x}"))),
    }
}

/// # Safety
///
/// As for [`Stream::from_raw`].
unsafe fn builder(device: DeviceCode, stream: *mut c_void) -> Result<Builder> {
    // SAFETY: the caller's contract.
    Ok(Storage::builder().device(device.device()?).stream(unsafe { Stream::from_raw(stream) }))
}

/// The body of a function that returns a storage.
pub fn returning_storage(out: Out<'_, Storage>, make: impl FnOnce() -> Result<Storage>) -> Status {
    returning(out, || Ok(Handle::reserve()?.hold(make()?)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_storage_new(
    device: DeviceCode,
    stream: *mut c_void,
    size: usize,
    align: usize,
    flags: u32,
    out: Out<'_, Storage>,
) -> Status {
    returning_storage(out, || {
        open(device.device()?)?;
        // SAFETY: the header's rule for streams.
        let builder = unsafe { builder(device, stream) }?.align(alignment(align));
        Ok(match has_flag(flags, UNINITIALIZED)? {
            // SAFETY: no slice ever covers the bytes.
            true => unsafe { builder.uninit(size) }?,
            false => builder.zeroed(size)?,
        })
    })
}

type ReleaseOwner = unsafe extern "C" fn(owner: *mut c_void);

/// Releases a C owner when dropped, but only once it has been given the function for that.
struct Owner {
    context: *mut c_void,
    release: OnceLock<ReleaseOwner>,
}

// SAFETY: by the header any thread may release the owner, and nothing else is done with it.
unsafe impl Send for Owner {}
// SAFETY: as above.
unsafe impl Sync for Owner {}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(release) = self.release.get() {
            // SAFETY: this is the one call that the header promises.
            unsafe { release(self.context) };
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_storage_foreign(
    device: DeviceCode,
    stream: *mut c_void,
    data: *mut c_void,
    size: usize,
    flags: u32,
    release: Option<ReleaseOwner>,
    context: *mut c_void,
    out: Out<'_, Storage>,
) -> Status {
    returning_storage(out, || {
        let nowhere = NonNull::new(ptr::without_provenance_mut(ALIGN)).filter(|_| size == 0);
        let start = required(NonNull::new(data.cast()).or(nowhere), "data")?;
        let read_only = has_flag(flags, READ_ONLY)?;
        let access = if read_only { Access::SharedReadOnly } else { Access::Shared };
        let owner = Owner { context, release: OnceLock::new() };
        // SAFETY: by the header the stream and the memory last until the owner is released.
        let storage = unsafe { builder(device, stream)?.foreign(start, size, access, owner) }?;
        // Only now, since after a failure the memory is still the caller's.
        if let Some((owner, release)) = storage.owner::<Owner>().zip(release) {
            owner.release.get_or_init(|| release);
        }
        Ok(storage)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensalloc_storage_clone(storage: Option<&Storage>, out: Out<'_, Storage>) -> Status {
    returning_storage(out, || Ok(required(storage, "storage")?.clone()))
}

#[unsafe(no_mangle)]
extern "C" fn tensalloc_storage_view(
    storage: Option<&Storage>,
    offset: usize,
    size: usize,
    out: Out<'_, Storage>,
) -> Status {
    let range = offset..offset.saturating_add(size);
    returning_storage(out, || Ok(required(storage, "storage")?.view(range)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_storage_release(storage: *mut Storage) {
    // SAFETY: by the header, the handle ends here.
    unsafe { Handle::release(storage) }
}

#[unsafe(no_mangle)]
extern "C" fn tensalloc_storage_data(storage: Option<&Storage>) -> *mut c_void {
    storage.map_or(ptr::null_mut(), |storage| storage.as_ptr().cast())
}

/// `tensalloc_storage_info`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Info {
    size: usize,
    offset: usize,
    strong_count: usize,
    weak_count: usize,
    stream: *mut c_void,
    device: DeviceCode,
    flags: u32,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_storage_get_info(
    storage: Option<&Storage>,
    out: *mut Info,
    out_size: usize,
) -> Status {
    status(|| {
        let storage = required(storage, "storage")?;
        let info = Info {
            size: storage.len(),
            offset: storage.offset(),
            strong_count: storage.strong_count(),
            weak_count: storage.weak_count(),
            stream: storage.stream().as_raw().unwrap_or(ptr::null_mut()),
            device: DeviceCode::of(storage.device()),
            flags: if storage.access().is_writable() { 0 } else { READ_ONLY },
        };
        // SAFETY: by the header, `out` has `out_size` bytes.
        unsafe { fill(out, out_size, info) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensalloc_storage_resize(storage: Option<&mut Storage>, size: usize) -> Status {
    status(|| Ok(required(storage, "storage")?.resize(size)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_storage_copy_from(
    to: Option<&Storage>,
    from: Option<&Storage>,
) -> Status {
    status(|| {
        let (to, from) = (required(to, "to")?, required(from, "from")?);
        let distance = to.as_ptr().addr().abs_diff(from.as_ptr().addr());
        if to.device() == from.device() && distance < to.len().min(from.len()) {
            return Err(Failure::invalid("the storages overlap: copy through a third"));
        }
        // Foreign memory may be the first that this library sees of its GPU.
        [to, from].into_iter().try_for_each(|end| open(end.device()))?;
        // SAFETY: they do not overlap, and by the header the caller orders other accesses.
        Ok(unsafe { to.clone().copy_from_unchecked(from) }?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_storage_record_use(
    storage: Option<&Storage>,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the header's rule for streams.
    let stream = unsafe { Stream::from_raw(stream) };
    status(|| Ok(required(storage, "storage")?.record_use(&stream)?))
}
