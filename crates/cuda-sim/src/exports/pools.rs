//! The driver's stream-ordered pools.

use std::ffi::c_void;

use super::{Grants, Out, Properties, given};
use crate::model::Handle;
use crate::process::call;
use crate::status::{Status, require};

/// The start of `CUmemPoolProps`. Before CUDA 12.2 the limit is reserved, and so 0.
#[repr(C)]
struct PoolProperties {
    common: Properties,
    security: *const c_void,
    limit: u64,
}

/// Attributes up to this one are 32 bits wide, and the rest 64.
const LAST_NARROW_ATTRIBUTE: u32 = 3;

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetDefaultMemPool(pool: Out<Handle>, device: i32) -> Status {
    call!(cuDeviceGetDefaultMemPool, |machine| pool
        .set(machine.device_at(device).and_then(|it| machine.default_pool(it))?))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetMemPool(pool: Out<Handle>, device: i32) -> Status {
    call!(cuDeviceGetMemPool, |machine| pool
        .set(machine.device_at(device).and_then(|it| machine.default_pool(it))?))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolCreate(pool: Out<Handle>, properties: Option<&PoolProperties>) -> Status {
    call!(cuMemPoolCreate, |machine| {
        let properties = given(properties)?;
        let device = properties.common.device(machine)?;
        machine.forbid_during_capture()?;
        pool.set(machine.create_pool(device, properties.limit)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolDestroy(pool: Handle) -> Status {
    call!(cuMemPoolDestroy, |machine| machine
        .forbid_during_capture()
        .and_then(|()| machine.destroy_pool(pool)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolTrimTo(pool: Handle, keep: u64) -> Status {
    call!(cuMemPoolTrimTo, |machine| machine
        .forbid_during_capture()
        .and_then(|()| machine.trim_pool(pool, keep)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemPoolGetAttribute(
    pool: Handle,
    attribute: u32,
    value: *mut u64,
) -> Status {
    call!(cuMemPoolGetAttribute, |machine| {
        require!(!value.is_null(), "the value is null");
        let found = machine.pool_attribute(pool, attribute)?;
        // SAFETY: `value` points to the attribute's type.
        unsafe {
            if attribute <= LAST_NARROW_ATTRIBUTE {
                *value.cast() = found as u32
            } else {
                *value = found
            }
        };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemPoolSetAttribute(
    pool: Handle,
    attribute: u32,
    value: *const u64,
) -> Status {
    call!(cuMemPoolSetAttribute, |machine| {
        require!(!value.is_null(), "the value is null");
        // SAFETY: `value` points to the attribute's type.
        let value = unsafe {
            if attribute <= LAST_NARROW_ATTRIBUTE { (*value.cast::<u32>()).into() } else { *value }
        };
        machine.set_pool_attribute(pool, attribute, value)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemPoolSetAccess(pool: Handle, grants: Grants, count: usize) -> Status {
    call!(cuMemPoolSetAccess, |machine| {
        // SAFETY: `count` is the length of the array.
        let grants = unsafe { grants.read(count, machine) }?;
        machine.set_pool_access(pool, &grants)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: Out<u64>, size: u64, stream: Handle) -> Status {
    call!(cuMemAllocAsync, |machine| {
        let stream = machine.stream(stream)?;
        let pool =
            machine.device_of(stream.context).and_then(|device| machine.default_pool(device))?;
        address.set(machine.allocate_async(size, pool, stream)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocFromPoolAsync(
    address: Out<u64>,
    size: u64,
    pool: Handle,
    stream: Handle,
) -> Status {
    call!(cuMemAllocFromPoolAsync, |machine| {
        let stream = machine.stream(stream)?;
        address.set(machine.allocate_async(size, pool, stream)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> Status {
    call!(cuMemFreeAsync, |machine| machine
        .stream(stream)
        .and_then(|stream| machine.free_async(address, stream)))
}
