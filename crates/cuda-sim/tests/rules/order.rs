//! Happens-before: streams, events and the host's knowledge.

use crate::*;

#[test]
fn another_stream_waits_before_it_uses_a_block() {
    caught(Kind::Race, |Run { a, b, careful, .. }| {
        let block = get!(cuMemAllocAsync(_, 64, a));
        if careful {
            order(a, b);
        }
        write(block, 1, b);
    });
}

#[test]
fn a_free_waits_for_another_streams_use() {
    caught(Kind::Race, |Run { a, b, careful, .. }| {
        let block = get!(cuMemAllocAsync(_, 64, a));
        order(a, b);
        write(block, 1, b);
        if careful {
            order(b, a);
        }
        ok!(cuMemFreeAsync(block, a));
    });
}

#[test]
fn nothing_uses_a_freed_block() {
    caught(Kind::BadAccess, |run @ Run { a, careful, .. }| {
        let block = get!(cuMemAllocAsync(_, 64, a));
        if !careful {
            ok!(cuMemFreeAsync(block, a));
        }
        refused(run, cu!(cuMemsetD8Async(block, 1, 64, a)), CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
fn one_shared_byte_is_a_race() {
    caught(Kind::Race, |Run { a, b, careful, .. }| {
        let block = block(128);
        write(block, 1, a);
        write(block + if careful { 64 } else { 63 }, 2, b);
    });
}

#[test]
fn reads_share_and_a_write_waits_for_each() {
    caught(Kind::Race, |Run { a, b, careful, .. }| {
        let (source, writer) = (block(64), stream());
        ok!(cuMemcpyDtoDAsync_v2(block(64), source, 64, a));
        ok!(cuMemcpyDtoDAsync_v2(block(64), source, 64, b));
        order(b, writer);
        if careful {
            order(a, writer);
        }
        write(source, 1, writer);
    });
}

#[test]
fn an_event_covers_only_the_work_before_its_record() {
    caught(Kind::Race, |Run { a, b, careful, .. }| {
        let (block, early) = (block(64), mark(a));
        write(block, 1, a);
        ok!(cuStreamWaitEvent(b, if careful { mark(a) } else { early }, 0));
        write(block, 2, b);
    });
}

#[test]
fn an_event_that_was_never_recorded_proves_nothing() {
    caught(Kind::Race, |Run { a, b, careful, .. }| {
        let block = block(64);
        write(block, 1, a);
        ok!(cuEventSynchronize(if careful { mark(a) } else { event() }));
        write(block, 2, b);
    });
}

#[test]
fn a_failed_query_is_not_completion() {
    caught(Kind::Race, |run @ Run { sim, a, b, careful }| {
        let block = block(64);
        write(block, 1, a);
        let done = mark(a);
        sim.complete();
        if !careful {
            sim.fail(Failure::of("cuEventQuery"));
        }
        refused(run, cu!(cuEventQuery(done)), CUDA_ERROR_UNKNOWN);
        write(block, 2, b);
    });
}

#[test]
fn not_ready_is_neither_a_fault_nor_completion() {
    let (sim, a, b) = machine(manual());
    let block = block(64);
    write(block, 1, a);
    assert_eq!(cu!(cuEventQuery(mark(a))), CUDA_ERROR_NOT_READY);
    sim.assert_clean();
    write(block, 2, b);
    assert_eq!(kinds(&sim), [Kind::Race]);
}

#[test]
fn an_event_is_recorded_in_its_own_context() {
    caught(Kind::Context, |run @ Run { a, careful, .. }| {
        enter(if careful { 0 } else { 1 });
        refused(run, cu!(cuEventRecord(event(), a)), CUDA_ERROR_INVALID_HANDLE);
    });
}

#[test]
fn a_destroyed_stream_is_not_used() {
    caught(Kind::DeadHandle, |run @ Run { a, b, careful, .. }| {
        ok!(cuStreamDestroy_v2(if careful { b } else { a }));
        refused(run, cu!(cuEventRecord(event(), a)), CUDA_ERROR_INVALID_HANDLE);
    });
}

#[test]
fn a_reused_handle_is_another_stream() {
    caught(Kind::Race, |Run { a, careful, .. }| {
        let block = block(64);
        write(block, 1, a);
        let done = mark(a);
        ok!(cuStreamDestroy_v2(a));
        assert_eq!(stream(), a);
        if careful {
            ok!(cuStreamWaitEvent(a, done, 0));
        }
        write(block, 2, a);
    });
}

#[test]
fn the_per_thread_handle_is_a_stream_for_each_thread() {
    caught(Kind::Race, |Run { careful, .. }| {
        let (block, stream) = (block(64), if careful { LEGACY } else { PER_THREAD });
        write(block, 1, stream);
        elsewhere(|| {
            enter(0);
            write(block, 2, stream);
        });
    });
}

#[test]
fn only_blocking_streams_follow_the_legacy_stream() {
    caught(Kind::Race, |Run { a, careful, .. }| {
        let (block, stream) = (block(64), if careful { blocking_stream() } else { a });
        write(block, 1, LEGACY);
        write(block, 2, stream);
    });
}

#[test]
fn a_host_function_proves_the_work_before_it() {
    caught(Kind::Race, |Run { sim, a, b, careful }| {
        let (block, (sender, called)) = (block(64), std::sync::mpsc::channel());
        write(block, 1, a);
        call_back(if careful { a } else { b }, move || sender.send(()).unwrap());
        sim.complete();
        called.try_recv().unwrap();
        write(block, 2, b);
    });
}

/// Random programs, against the transitive closure of their edges.
#[test]
fn races_are_exactly_the_unordered_conflicts() {
    let mut verdicts = [0; 2];
    for seed in 0..300 {
        let (sim, a, b) = machine(Config { seed, ..Config::default() });
        let (streams, shared) = ([a, b, stream()], block(256));
        let mut random = fastrand::Rng::with_seed(seed);
        // A bit for each access that precedes the end of each stream, and the host.
        let (mut before, mut host) = ([0u128; 3], 0);
        let mut accesses: Vec<(u64, bool)> = Vec::new();
        for _ in 0..100 {
            let [one, other] = [random.usize(..3), random.usize(..3)];
            match random.u8(..10) {
                0 => {
                    ok!(cuStreamSynchronize(streams[one]));
                    host |= before[one];
                }
                1..7 => {
                    order(streams[one], streams[other]);
                    before[other] |= before[one];
                }
                _ => {
                    let (at, writes) = (shared + random.u64(..=192), random.bool());
                    if writes {
                        write(at, 0, streams[one]);
                    } else {
                        ok!(cuMemcpyDtoDAsync_v2(block(64), at, 64, streams[one]));
                    }
                    let races = accesses.iter().enumerate().any(|(index, &(theirs, wrote))| {
                        let ordered = (before[one] | host) >> index & 1 == 1;
                        at.abs_diff(theirs) < 64 && (writes || wrote) && !ordered
                    });
                    assert_eq!(kinds(&sim), &[Kind::Race][..races.into()], "seed {seed}");
                    verdicts[usize::from(races)] += 1;
                    if races {
                        break;
                    }
                    before[one] |= 1 << accesses.len();
                    accesses.push((at, writes));
                }
            }
        }
    }
    assert!(verdicts.iter().all(|&count| count > 200), "{verdicts:?}");
}
