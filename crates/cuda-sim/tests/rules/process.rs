//! Contexts, host functions and forks. The facts cover exit.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;

use crate::*;

#[test]
fn a_call_needs_a_current_context() {
    caught(Kind::Context, |run| {
        let result = elsewhere(|| {
            run.careful.then(|| enter(0));
            cu!(cuStreamCreate(_, 0))
        });
        refused(run, result, CUDA_ERROR_INVALID_CONTEXT);
    });
}

#[test]
fn a_primary_context_is_retained() {
    // No other test uses this device, whose count would outlive the reset.
    let sim = Sim::new(Config { devices: 16, ..manual() });
    enter(15);
    block(MIB);
    ok!(cuDevicePrimaryCtxRelease_v2(15));
    assert_eq!(sim.physical_bytes(15), 0);
    assert_eq!(cu!(cuMemAlloc_v2(_, 1)), CUDA_ERROR_CONTEXT_IS_DESTROYED);
    assert_eq!(kinds(&sim), [Kind::Context]);
}

#[test]
fn the_callers_context_is_restored() {
    for careful in [true, false] {
        let (sim, ..) = machine(manual());
        ok!(cuCtxPushCurrent_v2(get!(cuDevicePrimaryCtxRetain(_, 1))));
        assert_eq!(get!(cuCtxGetDevice(_)), 1);
        if careful {
            ok!(cuCtxPopCurrent_v2(_));
            assert_eq!(get!(cuCtxGetDevice(_)), 0);
        }
        assert_eq!(catch_unwind(AssertUnwindSafe(|| drop(sim))).is_ok(), careful);
    }
}

#[test]
fn a_violation_that_nobody_took_fails_the_test() {
    let (sim, ..) = machine(manual());
    cu!(cuMemAlloc_v2(_, 0));
    let panic = catch_unwind(AssertUnwindSafe(|| drop(sim))).unwrap_err();
    assert!(panic.downcast::<String>().unwrap().contains("Invalid: cuMemAlloc: the size is 0"));
}

#[test]
fn a_host_function_makes_no_call() {
    // A card lets the second through.
    let calls: [fn(CUevent) -> CUresult; 2] =
        [|event| cu!(cuEventDestroy_v2(event)), |event| cu!(cuEventQuery(event))];
    for call in calls {
        caught(Kind::Callback, |Run { a, careful, .. }| {
            let event = event();
            call_back(a, move || _ = (!careful).then(|| call(event)));
        });
    }
}

#[test]
fn a_host_function_runs_while_the_host_makes_no_call_and_stops_its_stream() {
    let (_sim, a, _) = machine(Config::default());
    let ((started, has_started), (go_on, gate)) = (mpsc::channel(), mpsc::channel::<()>());
    call_back(a, move || {
        started.send(()).unwrap();
        gate.recv().unwrap_err();
    });
    has_started.recv().unwrap();
    assert_eq!(cu!(cuStreamQuery(a)), CUDA_ERROR_NOT_READY);
    drop(go_on);
    ok!(cuStreamSynchronize(a));
}

#[test]
fn a_forked_child_makes_no_call() {
    caught(Kind::Fork, |Run { a, careful, .. }| {
        let synchronize = || cu!(cuStreamSynchronize(a));
        assert_eq!(synchronize(), CUDA_SUCCESS);
        forked(|| assert!(careful || synchronize() == CUDA_ERROR_NOT_INITIALIZED));
    });
}

#[test]
fn threads_share_the_machine() {
    let (sim, ..) = machine(Config::default());
    let pool = pool(0).addr();
    std::thread::scope(|scope| {
        for byte in 0..4 {
            scope.spawn(move || {
                enter(0);
                let stream = stream();
                for _ in 0..200 {
                    let block = get!(cuMemAllocFromPoolAsync(_, MIB, pool as _, stream));
                    write(block, byte, stream);
                    assert!(holds(block, byte, stream));
                    ok!(cuMemFreeAsync(block, stream));
                }
            });
        }
    });
    assert_eq!([sim.calls("cuMemFreeAsync"), sim.stats().allocations], [800, 0]);
}
