//! Streams, events and host functions.

use std::ffi::c_void;

use super::{Out, given};
use crate::model::{Handle, HostFunction, Work};
use crate::process::{Locked, call, published};
use crate::status::{Result, Status};

fn create(machine: &mut Locked, flags: u32) -> Result<Handle> {
    let stream = machine.create_stream(flags)?;
    published::add_stream(stream.handle, stream.id, stream.context);
    Ok(stream.handle)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<Handle>, flags: u32) -> Status {
    call!(cuStreamCreate, |machine| stream.set(create(machine, flags)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(
    stream: Out<Handle>,
    flags: u32,
    _priority: i32,
) -> Status {
    call!(cuStreamCreateWithPriority, |machine| stream.set(create(machine, flags)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    call!(cuStreamDestroy, |machine| machine
        .destroy_stream(stream)
        .map(|()| published::remove_stream(stream)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetId(stream: Handle, id: Out<u64>) -> Status {
    call!(cuStreamGetId, quick: || id.set(published::plain_stream(stream)?.0).ok(), |machine| {
        let stream = machine.stream(stream)?;
        machine.forbid_on_captured(stream)?;
        id.set(stream.id)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCtx(stream: Handle, context: Out<Handle>) -> Status {
    call!(cuStreamGetCtx, quick: || context.set(published::plain_stream(stream)?.1.handle()).ok(), |machine| {
        let stream = machine.stream(stream)?;
        // No card was asked, so it is taken to be as strict as `cuStreamGetId`.
        machine.forbid_on_captured(stream)?;
        context.set(stream.context.handle())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: Handle) -> Status {
    call!(cuStreamQuery, |machine| machine
        .end_of_stream(stream)
        .and_then(|ends| machine.query(&ends)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    call!(cuStreamSynchronize, |machine| machine
        .end_of_stream(stream)
        .and_then(|ends| machine.wait(&ends)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> Status {
    call!(cuStreamWaitEvent, |machine| machine
        .stream(stream)
        .and_then(|it| machine.wait_for_event(it, event, flags)))
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchHostFunc(
    stream: Handle,
    function: Option<unsafe extern "C" fn(*mut c_void)>,
    argument: usize,
) -> Status {
    call!(cuLaunchHostFunc, |machine| {
        let stream = machine.stream(stream)?;
        machine.enqueue(stream, Work::call(HostFunction { function: given(function)?, argument }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<Handle>, flags: u32) -> Status {
    call!(cuEventCreate, |machine| event.set(machine.create_event(flags)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    call!(cuEventDestroy, |machine| machine.destroy_event(event))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    call!(cuEventRecord, |machine| machine.record_event(event, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Status {
    call!(cuEventQuery, |machine| machine.end_of_event(event).and_then(|end| machine.query(&[end])))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    call!(cuEventSynchronize, |machine| machine
        .end_of_event(event)
        .and_then(|end| machine.wait(&[end])))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) -> Status {
    call!(cuEventElapsedTime, |machine| milliseconds.set(machine.elapsed_milliseconds(start, end)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) -> Status {
    cuEventElapsedTime(milliseconds, start, end)
}
