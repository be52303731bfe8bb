//! Virtual memory management.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, IntoRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::process;

use super::{Grants, Location, Out, Properties, given};
use crate::model::{GRANULE, Handle};
use crate::process::call;
use crate::status::{Status, invalid, require};

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
const DESCRIPTOR: u32 = 1;

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(
    granularity: Out<u64>,
    properties: Option<&Properties>,
    _option: u32,
) -> Status {
    call!(cuMemGetAllocationGranularity, |machine| {
        machine.check_vmm()?;
        given(properties)?.device(machine)?;
        granularity.set(GRANULE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(
    address: Out<u64>,
    size: u64,
    alignment: u64,
    hint: u64,
    flags: u64,
) -> Status {
    call!(cuMemAddressReserve, |machine| {
        require!(flags == 0, "the flags are not 0");
        address.set(machine.reserve(size, alignment, hint)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(address: u64, size: u64) -> Status {
    call!(cuMemAddressFree, |machine| machine.unreserve(address, size))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(
    handle: Out<Handle>,
    size: u64,
    properties: Option<&Properties>,
    flags: u64,
) -> Status {
    call!(cuMemCreate, |machine| {
        require!(flags == 0, "the flags are not 0");
        let properties = given(properties)?;
        let device = properties.device(machine)?;
        handle.set(machine.create(size, device, properties.handle_types & DESCRIPTOR != 0)?)
    })
}

/// The descriptor is a file that names this process and the handle. It does not keep the memory alive.
#[unsafe(no_mangle)]
extern "C" fn cuMemExportToShareableHandle(
    descriptor: Out<RawFd>,
    handle: Handle,
    sort: u32,
    flags: u64,
) -> Status {
    call!(cuMemExportToShareableHandle, |machine| {
        require!(sort == DESCRIPTOR && flags == 0, "only a file descriptor can be exported");
        machine.check_exportable(handle)?;
        let name = format!("{} {}", process::id(), handle.0);
        let file = tempfile::tempfile()
            .and_then(|file| file.write_all_at(name.as_bytes(), 0).map(|()| file));
        descriptor.set(file.map_err(|_| Status::OUT_OF_MEMORY)?.into_raw_fd())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemImportFromShareableHandle(
    handle: Out<Handle>,
    descriptor: usize,
    sort: u32,
) -> Status {
    call!(cuMemImportFromShareableHandle, |machine| {
        require!(sort == DESCRIPTOR, "only a file descriptor can be imported");
        // SAFETY: the caller's descriptor is open, and is not closed here.
        let file = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor as RawFd) });
        let mut name = [0; 64];
        let len = file.read_at(&mut name, 0).unwrap_or(0);
        let name = String::from_utf8_lossy(&name[..len]);
        let number =
            name.strip_prefix(&format!("{} ", process::id())).and_then(|it| it.parse().ok());
        let exported = Handle(number.ok_or_else(|| invalid("this process did not export that"))?);
        machine.import(exported)?;
        handle.set(exported)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: Handle) -> Status {
    call!(cuMemRelease, |machine| machine.release(handle))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRetainAllocationHandle(handle: Out<Handle>, address: u64) -> Status {
    call!(cuMemRetainAllocationHandle, |machine| handle.set(machine.retain_handle_at(address)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(address: u64, size: u64, offset: u64, handle: Handle, flags: u64) -> Status {
    call!(cuMemMap, |machine| {
        require!(flags == 0, "the flags are not 0");
        machine.map(address, size, offset, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(address: u64, size: u64) -> Status {
    call!(cuMemUnmap, |machine| machine.unmap(address, size))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemSetAccess(
    address: u64,
    size: u64,
    grants: Grants,
    count: usize,
) -> Status {
    call!(cuMemSetAccess, |machine| {
        // SAFETY: `count` is the length of the array.
        let grants = unsafe { grants.read(count, machine) }?;
        machine.set_access(address, size, &grants)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAccess(flags: Out<u64>, location: Option<&Location>, address: u64) -> Status {
    call!(cuMemGetAccess, |machine| flags
        .set(machine.access(address, given(location)?.device(machine)?)?.into()))
}
