//! Virtual memory management.

use super::{Grants, Location, Out, Properties, given};
use crate::model::{GRANULE, Handle};
use crate::process::call;
use crate::status::{Status, require};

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
        let device = given(properties)?.device(machine)?;
        handle.set(machine.create(size, device)?)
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
