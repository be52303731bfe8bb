//! Stream capture, graphs and user objects.

use std::cell::Cell;
use std::ffi::c_void;

use super::{Out, given};
use crate::model::{CaptureMode, Handle, HostFunction};
use crate::process::{call, published, thread};
use crate::status::{Result, Status, require};

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&Cell<u32>>) -> Status {
    let exchange = || -> Result {
        let mode = given(mode)?;
        mode.set(thread::exchange_mode(CaptureMode::of(mode.get())?) as u32);
        Ok(())
    };
    call!(cuThreadExchangeStreamCaptureMode, quick: || exchange().ok(), |_| exchange())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    call!(cuStreamBeginCapture, |machine| {
        let stream = machine.stream(stream)?;
        machine.begin_capture(stream, CaptureMode::of(mode)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) -> Status {
    call!(cuStreamEndCapture, |machine| {
        graph.set(Handle::NULL)?;
        let stream = machine.stream(stream)?;
        graph.set(machine.end_capture(stream)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) -> Status {
    call!(cuStreamIsCapturing, quick: || published::plain_stream(stream).and_then(|_| status.set(0).ok()), |machine| {
        let stream = machine.stream(stream)?;
        // `cuda.h` leaves the status unspecified after a failure, so it is a wrong one.
        status.set(machine.capture_status(stream).inspect_err(|_| status.offer(2))?.0)
    })
}

/// Nodes have no handles here, so the list of dependencies is always empty.
#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCaptureInfo_v2(
    stream: Handle,
    status: Out<u32>,
    id: Out<u64>,
    graph: Out<Handle>,
    dependencies: Out<usize>,
    count: Out<usize>,
) -> Status {
    call!(cuStreamGetCaptureInfo, quick: || published::plain_stream(stream).and_then(|_| status.set(0).ok()), |machine| {
        let stream = machine.stream(stream)?;
        let (state, capture) = machine.capture_status(stream)?;
        // `cuda.h` promises the other results only for an active capture.
        if state == 1 {
            id.offer(machine.epoch << 32 | capture.index());
            graph.offer(capture);
            dependencies.offer(0);
            count.offer(0);
        }
        status.set(state)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCaptureInfo_v3(
    stream: Handle,
    status: Out<u32>,
    id: Out<u64>,
    graph: Out<Handle>,
    dependencies: Out<usize>,
    edges: Out<usize>,
    count: Out<usize>,
) -> Status {
    edges.offer(0);
    cuStreamGetCaptureInfo_v2(stream, status, id, graph, dependencies, count)
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    call!(cuGraphDestroy, |machine| machine.destroy_graph(graph))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(
    executable: Out<Handle>,
    graph: Handle,
    _flags: u64,
) -> Status {
    call!(cuGraphInstantiateWithFlags, |machine| executable.set(machine.instantiate(graph)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> Status {
    call!(cuGraphExecDestroy, |machine| machine.destroy_executable(executable))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphUpload(executable: Handle, stream: Handle) -> Status {
    call!(cuGraphUpload, |machine| machine
        .stream(stream)
        .and_then(|_| machine.check_executable(executable)))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Status {
    call!(cuGraphLaunch, |machine| machine
        .stream(stream)
        .and_then(|stream| machine.launch_graph(executable, stream)))
}

#[unsafe(no_mangle)]
extern "C" fn cuUserObjectCreate(
    object: Out<Handle>,
    argument: usize,
    destructor: Option<unsafe extern "C" fn(*mut c_void)>,
    references: u32,
    flags: u32,
) -> Status {
    call!(cuUserObjectCreate, |machine| {
        object.set(machine.create_object(
            HostFunction { function: given(destructor)?, argument },
            references,
            flags,
        )?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuUserObjectRetain(object: Handle, count: u32) -> Status {
    call!(cuUserObjectRetain, |machine| machine.count_object(object, count.into()))
}

#[unsafe(no_mangle)]
extern "C" fn cuUserObjectRelease(object: Handle, count: u32) -> Status {
    call!(cuUserObjectRelease, |machine| machine.count_object(object, -i64::from(count)))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphRetainUserObject(
    graph: Handle,
    object: Handle,
    count: u32,
    flags: u32,
) -> Status {
    call!(cuGraphRetainUserObject, |machine| {
        require!(flags <= 1, "unknown flags {flags:#x}");
        machine.give_object(graph, object, count, flags == 1)
    })
}
