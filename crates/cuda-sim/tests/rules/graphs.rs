//! Captures and graphs.

use crate::*;

#[test]
fn captured_work_runs_at_each_launch_and_not_before() {
    let (sim, a, b) = machine(Config::default());
    let (from, to) = (block(64), block(64));
    let copy = captured(a, || ok!(cuMemcpyDtoDAsync_v2(to, from, 64, a)));
    write(from, 1, b);
    assert!(holds(to, 0xcd, a));
    for byte in 2..5 {
        write(from, byte, b);
        ok!(cuGraphLaunch(copy, b));
        assert!(holds(to, byte, b));
    }
    ok!(cuGraphExecDestroy(copy));
    assert_eq!(sim.stats().graphs, 0);
}

#[test]
fn the_branches_of_a_graph_can_race() {
    caught(Kind::Race, |Run { a, b, careful, .. }| {
        let block = block(64);
        let graph = captured(a, || {
            let early = mark(a);
            write(block, 1, a);
            ok!(cuStreamWaitEvent(b, if careful { mark(a) } else { early }, 0));
            write(block, 2, b);
            order(b, a);
        });
        ok!(cuGraphLaunch(graph, a));
        ok!(cuGraphLaunch(graph, b));
    });
}

#[test]
fn captured_addresses_stay_valid() {
    caught(Kind::GraphMemory, |run @ Run { a, careful, .. }| {
        let memory = handle(1);
        let at = view(memory);
        let graph = captured(a, || write(at, 1, a));
        unmap(at, 1);
        map(at, 1, if careful { memory } else { handle(1) });
        allow(at, 1);
        refused(run, cu!(cuGraphLaunch(graph, a)), CUDA_ERROR_ILLEGAL_ADDRESS);
    });
}

#[test]
fn captured_memory_stays_private() {
    caught(Kind::GraphMemory, |Run { sim, a, careful, .. }| {
        let memory = handle(1);
        let (at, alias) = (view(memory), view(memory));
        let graph = captured(a, || write(at, 1, a));
        sim.expect_private(at + 64, 64);
        sim.assert_clean();
        if careful {
            ok!(cuGraphExecDestroy(graph));
        }
        sim.expect_private(alias, 64);
    });
}

#[test]
fn a_captured_event_is_never_queried() {
    caught(Kind::Capture, |run @ Run { a, careful, .. }| {
        let outside = event();
        begin(a, CU_STREAM_CAPTURE_MODE_RELAXED);
        let result = cu!(cuEventQuery(if careful { outside } else { mark(a) }));
        refused(run, result, CUDA_ERROR_CAPTURED_EVENT);
        refused(run, end(a), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    });
}

#[test]
fn a_captured_stream_is_not_asked_for_its_context() {
    caught(Kind::Capture, |run @ Run { a, b, careful, .. }| {
        begin(a, CU_STREAM_CAPTURE_MODE_RELAXED);
        let result = cu!(cuStreamGetCtx(if careful { b } else { a }, &mut std::ptr::null_mut()));
        refused(run, result, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        refused(run, end(a), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    });
}

#[test]
fn only_an_external_wait_crosses_into_a_capture() {
    caught(Kind::Capture, |run @ Run { a, b, careful, .. }| {
        let outside = mark(b);
        begin(a, CU_STREAM_CAPTURE_MODE_GLOBAL);
        let result = cu!(cuStreamWaitEvent(a, outside, careful.into()));
        refused(run, result, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
        refused(run, end(a), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    });
}

#[test]
fn an_external_wait_follows_the_latest_record() {
    caught(Kind::Race, |Run { a, b, careful, .. }| {
        let (block, outside) = (block(64), mark(b));
        let graph = captured(a, || {
            ok!(cuStreamWaitEvent(a, outside, 1));
            write(block, 1, a);
        });
        write(block, 2, b);
        if careful {
            ok!(cuEventRecord(outside, b));
        }
        ok!(cuGraphLaunch(graph, a));
    });
}

#[test]
fn a_capture_grows_in_relaxed_mode() {
    caught(Kind::Capture, |run @ Run { a, b, careful, .. }| {
        let pool = pool(0);
        let grow = || cu!(cuMemAllocFromPoolAsync(_, 64, pool, b));
        begin(a, CU_STREAM_CAPTURE_MODE_GLOBAL);
        let result = if careful { relaxed(grow) } else { grow() };
        refused(run, result, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        refused(run, end(a), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    });
}

#[test]
fn a_user_object_of_no_graph_goes_with_its_last_reference() {
    let (sim, ..) = machine(manual());
    let (sender, released) = std::sync::mpsc::channel();
    let (destructor, argument) = callback(move || sender.send(()).unwrap());
    let object = get!(cuUserObjectCreate(_, argument, destructor, 2, 1));
    for last in [false, true] {
        ok!(cuUserObjectRelease(object, 1));
        sim.complete();
        assert_eq!(released.try_recv().is_ok(), last);
    }
}
