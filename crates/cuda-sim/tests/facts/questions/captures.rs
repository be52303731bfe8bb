//! Stream capture, and the user objects of graphs.

use std::ptr::null_mut;
use std::sync::mpsc;
use std::thread;

use super::bench::{Answer, Bench};
use crate::support::*;

/// Which calls break a capture, in each mode and from which thread.
pub fn modes(sim: &Sim) {
    let bench @ Bench { a, b, .. } = Bench::new(sim);
    let complete = mark(b);
    bench.drain();
    // Each call gets its own arguments, made before the capture begins.
    let row = |name: &str, prepare: &dyn Fn() -> [u64; 2], call: &dyn Fn([u64; 2]) -> CUresult| {
        let cell = |mode, caller: fn(&dyn Fn() -> CUresult) -> CUresult| {
            let arguments = prepare();
            begin(a, mode);
            write(bench.scratch, 0, a);
            let result = caller(&|| {
                ok!(cuCtxSetCurrent(bench.context));
                call(arguments)
            });
            result.text() + if end(a) == CUDA_SUCCESS { "" } else { "+invalidated" }
        };
        let (global, local) = (CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
        fact!(format!("capture.{name}");
            "global" => cell(global, |call| call()),
            "thread_local" => cell(local, |call| call()),
            "relaxed" => cell(CU_STREAM_CAPTURE_MODE_RELAXED, |call| call()),
            "exchanged" => cell(global, |call| relaxed(call)),
            "other_thread_global" => cell(global, |call| elsewhere(call)),
            "other_thread_thread_local" => cell(local, |call| elsewhere(call)));
    };
    let (none, apart, mapped) = (&|| [0; 2], &|| [range(1), handle(1)], &|| [mappings(1, &[1]), 0]);
    row("cuMemAlloc", none, &|_| cu!(cuMemAlloc_v2(_, GRANULE)));
    row("cuMemFree", &|| [block(GRANULE), 0], &|[at, _]| cu!(cuMemFree_v2(at)));
    row("cuMemAddressReserve", none, &|_| cu!(cuMemAddressReserve(_, GRANULE, 0, 0, 0)));
    row("cuMemCreate", none, &|_| cu!(cuMemCreate(_, GRANULE, &on_device(), 0)));
    row("cuMemMap", apart, &|[at, handle]| map(at, 1, handle));
    row("cuMemSetAccess", mapped, &|[at, _]| allow(at, 1));
    row("cuMemUnmap", mapped, &|[at, _]| unmap(at, 1));
    row("cuMemRelease", apart, &|[_, handle]| cu!(cuMemRelease(handle)));
    row("cuMemHostAlloc", none, &|_| cu!(cuMemHostAlloc(_, 4096, 0)));
    row("cuEventQuery", none, &|_| cu!(cuEventQuery(complete)));
    row("cuStreamQuery.other_stream", none, &|_| cu!(cuStreamQuery(b)));
    row("cuStreamQuery.captured_stream", none, &|_| cu!(cuStreamQuery(a)));
    row("cuStreamGetId.captured_stream", none, &|_| cu!(cuStreamGetId(a, &mut 0)));
}

fn start(bench: &Bench, stream: CUstream) {
    begin(stream, CU_STREAM_CAPTURE_MODE_RELAXED);
    write(bench.scratch, 0, stream);
}

pub fn captures(sim: &Sim) {
    let bench @ Bench { a, b, .. } = Bench::new(sim);
    let during = |name: &str, stream, call: &dyn Fn() -> CUresult| {
        start(&bench, stream);
        fact!(format!("capture.{name}"); call(), "end" => end(stream));
    };
    during("query_captured_event", a, &|| cu!(cuEventQuery(mark(a))));
    start(&bench, a);
    let event = mark(a);
    assert_eq!(end(a), CUDA_SUCCESS);
    fact!("capture.captured_event_afterwards";
        "query" => cu!(cuEventQuery(event)),
        "wait" => cu!(cuStreamWaitEvent(b, event, 0)),
        "record" => cu!(cuEventRecord(event, b)),
        "query" => { bench.drain(); cu!(cuEventQuery(event)) });

    let wait = |flags| cu!(cuStreamWaitEvent(a, event, flags));
    during("wait_outside_event.complete", a, &|| wait(0));
    bench.hold(b);
    ok!(cuEventRecord(event, b));
    during("wait_outside_event.pending", a, &|| wait(0));
    bench.drain();
    during("wait_outside_event.external_flag", a, &|| wait(1));
    during("cuCtxSynchronize", a, &|| cu!(cuCtxSynchronize()));

    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    let blocking = blocking_stream();
    start(&bench, a);
    fact!("capture.is_legacy_capturing.beside_non_blocking";
        cu!(cuStreamIsCapturing(LEGACY, &mut status)), "status" => status as u32, "end" => end(a));
    during("is_legacy_capturing.beside_blocking", blocking, &|| {
        cu!(cuStreamIsCapturing(LEGACY, &mut { status }))
    });
    during("record_on_legacy.beside_blocking", blocking, &|| cu!(cuEventRecord(event, LEGACY)));

    user_objects(sim, &bench);

    start(&bench, a);
    fact!("capture.other_stream_waits";
        cu!(cuStreamWaitEvent(b, mark(a), 0)),
        "joins_capture" => { ok!(cuStreamIsCapturing(b, &mut status)); status as u32 != 0 },
        "end" => { write(bench.scratch, 0, b); end(a) });
    fact!("capture.begin_on_legacy"; cu!(cuStreamBeginCapture_v2(LEGACY, CU_STREAM_CAPTURE_MODE_RELAXED)));
}

fn user_objects(sim: &Sim, bench @ &Bench { a, .. }: &Bench) {
    let (sender, released) = mpsc::channel();
    let (destructor, argument) = callback(move || sender.send(thread::current().id()).unwrap());
    let (mut graph, mut status) =
        (null_mut(), CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
    start(bench, a);
    ok!(cuStreamGetCaptureInfo_v2(a, &mut status, null_mut(), &mut graph, null_mut(), null_mut()));
    let object = get!(cuUserObjectCreate(_, argument, destructor, 1, 1));
    fact!("user_object.retain_in_capture";
        cu!(cuGraphRetainUserObject(graph, object, 1, 1)), "end" => end(a));

    let executable = get!(cuGraphInstantiateWithFlags(_, graph, 0));
    ok!(cuGraphDestroy(graph));
    sim.complete();
    fact!("user_object.graph_destroyed_exec_alive"; "released" => released.try_recv().is_ok());
    bench.hold(a);
    ok!(cuGraphLaunch(executable, a));
    ok!(cuGraphExecDestroy(executable));
    fact!("user_object.exec_destroyed_launch_pending";
        "released" => released.try_recv().is_ok(), "waited" => bench.waited());
    sim.complete();
    let by = released.try_recv();
    fact!("user_object.launch_complete";
        "released" => by.is_ok(), "on_calling_thread" => by == Ok(thread::current().id()));
}
