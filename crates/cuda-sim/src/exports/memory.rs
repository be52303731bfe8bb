//! Blocks, pinned memory, and questions about pointers.

use super::Out;
use crate::model::{Backing, Handle};
use crate::process::{Locked, call};
use crate::status::{Result, Status, invalid};

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Status {
    call!(cuMemGetInfo, |machine| {
        let device = &machine.devices[machine.current_device()?];
        free.offer(device.free());
        total.offer(device.capacity);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, size: u64) -> Status {
    call!(cuMemAlloc, |machine| address.set(machine.allocate(size)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    call!(cuMemFree, |machine| {
        machine.forbid_during_capture()?;
        if address == 0 {
            return Ok(());
        }
        let backing = machine.allocation(address)?.backing;
        // A card waits, but `cuda.h` does not promise that it will.
        machine.expect_idle(address);
        if let Backing::Block { context } = backing {
            let ends = machine.queues.tails(Some(context));
            machine.wait(&ends)?;
        }
        machine.free(address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: Out<u64>, size: u64, _flags: u32) -> Status {
    call!(cuMemHostAlloc, |machine| address.set(machine.allocate_pinned(size)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(address: Out<u64>, size: u64) -> Status {
    call!(cuMemAllocHost, |machine| address.set(machine.allocate_pinned(size)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostRegister_v2(address: u64, size: u64, _flags: u32) -> Status {
    call!(cuMemHostRegister, |machine| machine.register(address, size))
}

fn unpin(machine: &mut Locked, address: u64, backing: Backing) -> Result {
    machine.forbid_during_capture()?;
    machine.check_pinned(address, backing)?;
    // As for `cuMemFree`, the wait is not promised.
    machine.expect_idle(address);
    let ends = machine.queues.tails(None);
    machine.wait(&ends)?;
    machine.unpin(address, backing)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: u64) -> Status {
    call!(cuMemFreeHost, |machine| if address == 0 {
        Ok(())
    } else {
        unpin(machine, address, Backing::Pinned)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(address: u64) -> Status {
    call!(cuMemHostUnregister, |machine| unpin(machine, address, Backing::Registered))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(pointer: Out<u64>, address: u64, _flags: u32) -> Status {
    call!(cuMemHostGetDevicePointer, |machine| {
        machine
            .region(address)
            .filter(|(_, region)| region.backing.is_host())
            .ok_or(Status::INVALID_VALUE)?;
        pointer.set(address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange_v2(base: Out<u64>, size: Out<u64>, address: u64) -> Status {
    call!(cuMemGetAddressRange, |machine| {
        let (start, region) = machine.region(address).ok_or(Status::NOT_FOUND)?;
        base.offer(start);
        size.offer(region.size);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttribute(
    value: *mut u64,
    attribute: u32,
    address: u64,
) -> Status {
    call!(cuPointerGetAttribute, |machine| {
        let (start, region) =
            machine.region(address).filter(|_| !value.is_null()).ok_or(Status::INVALID_VALUE)?;
        let range = machine.reservation(address).unwrap_or(start..start + region.size);
        let context = if let Backing::Block { context } = region.backing {
            context.handle()
        } else {
            Handle::NULL
        };
        // SAFETY: `value` points to the attribute's type.
        unsafe {
            match attribute {
                1 => *value = context.0,
                2 => *value.cast::<u32>() = if region.backing.is_host() { 1 } else { 2 },
                3 => *value = address,
                9 => *value.cast::<u32>() = region.device as u32,
                11 => *value = range.start,
                12 => *value = range.end - range.start,
                _ => return Err(Status::NOT_SUPPORTED.into()),
            }
        }
        Ok(())
    })
}

/// The handle names the block, but no other process can open it.
#[unsafe(no_mangle)]
extern "C" fn cuIpcGetMemHandle(handle: Out<[u8; 64]>, address: u64) -> Status {
    call!(cuIpcGetMemHandle, |machine| {
        let block = machine
            .region(address)
            .filter(|(_, region)| matches!(region.backing, Backing::Block { .. }));
        let (start, _) =
            block.ok_or_else(|| invalid(format!("{address:#x} is not from cuMemAlloc")))?;
        if start != address {
            machine.report(
                crate::Kind::Invalid,
                format!("the handle of {address:#x} would open at {start:#x}"),
            );
        }
        handle.set(std::array::from_fn(|index| start.to_le_bytes()[index % 8]))
    })
}
