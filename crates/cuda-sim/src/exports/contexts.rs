//! Initialization, devices and contexts.

use std::ffi::c_void;

use super::Out;
use crate::model::{ContextId, Handle};
use crate::process::{Locked, call, life, published, thread};
use crate::status::{Result, Status, require};
use crate::violation::Kind;

const NAME: &[u8] = b"Simulated GPU";

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: Status, name: Out<*const u8>) -> Status {
    let text = status.name().ok_or(Status::INVALID_VALUE);
    let text = if life::is_exiting() { Err(Status::DEINITIALIZED) } else { text };
    name.offer(text.map_or(std::ptr::null(), str::as_ptr));
    text.err().unwrap_or(Status::SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(status: Status, text: Out<*const u8>) -> Status {
    cuGetErrorName(status, text)
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Status {
    call!(cuInit, |machine| {
        require!(flags == 0, "the flags are not 0");
        if machine.devices.is_empty() {
            return Err(Status::NO_DEVICE.into());
        }
        life::start();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<i32>) -> Status {
    call!(cuDriverGetVersion, |_| version.set(13_000))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Status {
    call!(cuDeviceGetCount, |machine| count.set(machine.devices.len() as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Status {
    call!(cuDeviceGet, |machine| device.set(machine.device_handle(machine.device(ordinal)?)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8, capacity: i32, device: i32) -> Status {
    call!(cuDeviceGetName, |machine| {
        machine.device_at(device)?;
        require!(!name.is_null() && capacity > 0, "there is no room for a name");
        let len = NAME.len().min(capacity as usize - 1);
        // SAFETY: the caller has room for `capacity` bytes, which is more than `len`.
        unsafe {
            name.copy_from(NAME.as_ptr(), len);
            name.add(len).write(0);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<u64>, device: i32) -> Status {
    call!(cuDeviceTotalMem, |machine| bytes
        .set(machine.devices[machine.device_at(device)?].capacity))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) -> Status {
    call!(cuDeviceGetAttribute, |machine| {
        machine.device_at(device)?;
        value.set(match attribute {
            1 => 1024,                                    // threads in a block
            10 => 32,                                     // warp size
            16 => 132,                                    // multiprocessors
            19 | 41 | 99 => 1, // mapped host memory, unified addresses, host registration
            75 => 9,           // major compute capability
            102 | 103 | 110 => machine.config.vmm.into(), // mapping, and its descriptors and RDMA
            115 => machine.config.pools.into(),
            _ => 0,
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceCanAccessPeer(can: Out<i32>, device: i32, peer: i32) -> Status {
    call!(cuDeviceCanAccessPeer, |machine| {
        can.set(
            (machine.device_at(device)? != machine.device_at(peer)? && machine.config.peer_access)
                .into(),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) -> Status {
    call!(cuDevicePrimaryCtxRetain, |machine| context.set(machine.retain_primary(device)?.handle()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Status {
    call!(cuDevicePrimaryCtxRelease, |machine| machine
        .release_primary(device)?
        .map_or(Ok(()), |it| destroy(machine, it)))
}

fn destroy(machine: &mut Locked, context: ContextId) -> Result {
    let ends = machine.queues.tails(Some(context));
    machine.wait(&ends)?;
    published::remove_streams(Some(context));
    machine.destroy_context(context)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v2(context: Out<Handle>, _flags: u32, device: i32) -> Status {
    call!(cuCtxCreate, |machine| {
        let created = machine.create_context(device)?;
        push(created)?;
        context.set(created.handle())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v3(
    context: Out<Handle>,
    _affinity: *const c_void,
    _count: i32,
    flags: u32,
    device: i32,
) -> Status {
    cuCtxCreate_v2(context, flags, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v4(
    context: Out<Handle>,
    _parameters: *const c_void,
    flags: u32,
    device: i32,
) -> Status {
    cuCtxCreate_v2(context, flags, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(context: Handle) -> Status {
    call!(cuCtxDestroy, |machine| {
        let context = machine.context(context)?;
        require!(
            !published::is_live_primary(context),
            "a primary context is released, not destroyed"
        );
        if thread::current() == Some(context) {
            thread::pop();
        }
        destroy(machine, context)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> Status {
    let get = || context.set(thread::current().map_or(Handle::NULL, ContextId::handle));
    call!(cuCtxGetCurrent, quick: || get().ok(), |_| get())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    call!(cuCtxSetCurrent, |machine| {
        thread::set_current(
            (context != Handle::NULL).then(|| machine.context(context)).transpose()?,
        );
        Ok(())
    })
}

fn push(context: ContextId) -> Result {
    thread::push(context)
        .ok_or_else(|| Status::OUT_OF_MEMORY.blame(Kind::Context, "contexts are not being popped"))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Status {
    call!(
        cuCtxPushCurrent,
        quick: || thread::push(ContextId::of(context).filter(|&it| published::is_live_primary(it))?),
        |machine| push(machine.context(context)?)
    )
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Out<Handle>) -> Status {
    let pop = || thread::pop().map(|popped| context.offer(popped.handle()));
    call!(cuCtxPopCurrent, quick: pop, |_| {
        pop().ok_or_else(|| Status::INVALID_CONTEXT.blame(Kind::Context, "no context is current"))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<i32>) -> Status {
    call!(cuCtxGetDevice, |machine| device.set(machine.device_handle(machine.current_device()?)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    call!(cuCtxSynchronize, |machine| {
        let context = machine.current()?;
        machine.forbid_in_captured(context)?;
        machine.forbid_during_capture()?;
        let ends = machine.queues.tails(Some(context));
        machine.wait(&ends)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxRecordEvent(context: Handle, event: Handle) -> Status {
    call!(cuCtxRecordEvent, |machine| machine
        .context(context)
        .and_then(|context| machine.record_context_event(event, context)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) -> Status {
    call!(cuCtxGetStreamPriorityRange, |machine| {
        least.offer(0);
        greatest.offer(0);
        machine.current().map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxEnablePeerAccess(peer: Handle, _flags: u32) -> Status {
    call!(cuCtxEnablePeerAccess, |machine| machine.set_peer_access(peer, true))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDisablePeerAccess(peer: Handle) -> Status {
    call!(cuCtxDisablePeerAccess, |machine| machine.set_peer_access(peer, false))
}
