//! Events and streams.

use super::bench::{Answer, Bench};
use crate::support::*;

pub fn events(sim: &Sim) {
    let bench @ Bench { a, b, .. } = Bench::new(sim);
    let event = event();
    let query = || cu!(cuEventQuery(event));
    let record_behind_work = || {
        bench.drain();
        bench.hold(a);
        ok!(cuEventRecord(event, a));
    };
    fact!("event.never_recorded"; "query" => query(), "synchronize" => cu!(cuEventSynchronize(event)));

    ok!(cuStreamWaitEvent(b, event, 0));
    record_behind_work();
    fact!("event.wait_before_record"; "waiter_stuck" => bench.is_stuck(b));
    fact!("event.pending"; "cuEventQuery" => query(), "cuStreamQuery" => cu!(cuStreamQuery(a)));
    bench.drain();
    fact!("event.complete"; query());

    record_behind_work();
    ok!(cuEventRecord(event, b));
    ok!(cuStreamSynchronize(b));
    fact!("event.rerecorded_on_idle_stream"; query(), "waited" => bench.waited());

    record_behind_work();
    ok!(cuStreamWaitEvent(b, event, 0));
    ok!(cuEventRecord(event, LEGACY));
    fact!("event.rerecorded_after_wait"; "waiter_stuck" => bench.is_stuck(b));

    record_behind_work();
    ok!(cuStreamWaitEvent(b, event, 0));
    fact!("event.destroyed_while_pending";
        cu!(cuEventDestroy_v2(event)), "waited" => bench.waited(), "waiter_stuck" => bench.is_stuck(b));
}

pub fn streams(sim: &Sim) {
    let bench @ Bench { context, a, b, .. } = Bench::new(sim);
    let blocking = blocking_stream();
    for (name, later, earlier) in [
        ("non_blocking_after_legacy", a, LEGACY),
        ("legacy_after_non_blocking", LEGACY, a),
        ("blocking_after_legacy", blocking, LEGACY),
        ("legacy_after_blocking", LEGACY, blocking),
        ("per_thread_after_legacy", PER_THREAD, LEGACY),
    ] {
        bench.hold(earlier);
        fact!(format!("order.{name}"); "ordered" => bench.is_stuck(later));
        bench.drain();
    }

    let ids = || [LEGACY, PER_THREAD].map(stream_id);
    let [legacy, mine] = ids();
    fact!("stream.id";
        "null_is_0x1" => stream_id(std::ptr::null_mut()) == legacy, "0x2_is_0x1" => mine == legacy);
    let theirs = elsewhere(|| {
        ok!(cuCtxSetCurrent(context));
        ids()
    });
    fact!("stream.id_on_other_thread"; "same_0x1" => theirs[0] == legacy, "same_0x2" => theirs[1] == mine);

    let id = stream_id(b);
    ok!(cuStreamDestroy_v2(b));
    let next = stream();
    fact!("stream.create_after_destroy"; "same_handle" => next == b, "same_id" => stream_id(next) == id);

    // Destruction ends a hold, so this stream waits for one that is held.
    bench.hold(a);
    order(a, next);
    let event = mark(next);
    fact!("stream.destroyed_while_pending";
        cu!(cuStreamDestroy_v2(next)),
        "waited" => bench.waited(),
        "its_event" => cu!(cuEventQuery(event)),
        "later" => { bench.drain(); cu!(cuEventQuery(event)) });
}
