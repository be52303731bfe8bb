//! A slot passes between streams only in order. The mock panics at a race.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tensalloc::plan::{Arena, Buffer, Problem, Run};
use tensalloc::storage::{Error, Stream};

use crate::support::{GPU, KIB, Mock, counts, host_arena, peek, planned};

/// One slot that goes from stream to stream, and is read on another meanwhile.
fn relay(gpu: &Mock) -> impl Fn(&Run) -> Result<(), Error> + Copy {
    move |_| {
        let mut reader = gpu.on(3).zeroed(KIB)?;
        for stream in [1, 2, 1, 0] {
            let mut storage = gpu.on(stream).zeroed(KIB)?;
            storage.fill(stream as u8)?;
            reader.copy_from(&storage)?;
            assert_eq!(peek(&reader), [stream as u8; KIB]);
        }
        Ok(())
    }
}

#[test]
fn one_stream_costs_no_call_but_its_own_work() {
    let gpu = Mock::new(GPU, 4 * KIB);
    let mut arena = Arena::on_stream(gpu.clone(), gpu.streams[1].clone());
    let step = |_: &Run| gpu.on(2).copy_of(&gpu.on(2).zeroed(KIB).unwrap()).unwrap();
    let replay = planned(&arena, step);
    arena.replay(&replay, step).unwrap();
    gpu.calls();
    arena.replay(&replay, step).unwrap();
    assert_eq!(gpu.calls(), "fill copy");
}

#[test]
fn a_slot_changes_streams_without_the_host_waiting() {
    let gpu = Mock::new(GPU, 4 * KIB);
    let mut arena = Arena::new(gpu.clone());
    let replay = planned(&arena, relay(&gpu));
    (0..3).for_each(|_| arena.replay(&replay, relay(&gpu)).unwrap().unwrap());
    drop(arena);
    assert_eq!((replay.size(), counts(&replay), gpu.live()), (2 * KIB, [15, 0, 0], 0));
    assert!(!gpu.calls().contains("wait"));
}

#[test]
fn a_call_that_fails_at_any_point_loses_no_slot_and_no_order() {
    for calls in 0.. {
        let gpu = Mock::new(GPU, 4 * KIB);
        let mut arena = Arena::new(gpu.clone());
        let replay = planned(&arena, relay(&gpu));
        gpu.fail_after(calls);
        let failed = arena.replay(&replay, relay(&gpu)).and_then(|result| result).is_err();
        if failed {
            arena.replay(&replay, relay(&gpu)).unwrap().unwrap();
        }
        drop(arena);
        assert_eq!((replay.stats().blocked, gpu.live()), (0, 0));
        let state = gpu.state();
        if state.fails_at >= Some(state.calls.len()) {
            return assert!(calls > 30);
        }
    }
}

#[test]
fn a_leased_buffer_follows_the_last_on_its_bytes() {
    let gpu = Mock::new(GPU, 4 * KIB);
    let problem =
        Problem::new((0..4).map(|at| Buffer::new(at..at + 1, 100 + at)).collect()).unwrap();
    let (plan, mut arena) = (problem.greedy().unwrap(), Arena::new(gpu.clone()));
    let lease = arena.lease(&problem, &plan).unwrap();
    for (index, stream) in gpu.streams.iter().rev().enumerate() {
        let storage = lease.on_stream(stream.clone()).zeroed(index).unwrap();
        assert_eq!((storage.stream(), peek(&storage)), (stream, vec![0; 100 + index]));
    }
}

#[test]
fn the_host_waits_for_a_stream_that_used_its_slot() {
    let (pinned, mut arena) = host_arena(4 * KIB);
    let step = |_: &Run| {
        pinned.on(0).zeroed(KIB).unwrap().record_use(&pinned.streams[1]).unwrap();
        (0..2).for_each(|_| drop(pinned.on(0).zeroed(KIB).unwrap()));
    };
    let replay = planned(&arena, step);
    pinned.calls();
    arena.replay(&replay, step).unwrap();
    assert_eq!(pinned.calls(), "allocate fill use use wait fill fill");
}

#[test]
fn a_stream_is_let_go_when_its_last_slot_has_passed_on() {
    let gpu = Mock::new(GPU, 4 * KIB);
    let mut arena = Arena::new(gpu.clone());
    let on = |stream: Stream| |_: &Run| drop(gpu.on(0).stream(stream).zeroed(KIB).unwrap());
    let (replay, queue) = (planned(&arena, on(Stream::DEFAULT)), Arc::new(1_usize));
    arena.replay(&replay, on(Stream::new(queue.clone()))).unwrap();
    assert_eq!(Arc::strong_count(&queue), 2);
    arena.replay(&replay, on(Stream::DEFAULT)).unwrap();
    assert_eq!(Arc::strong_count(&queue), 1);
}

#[test]
fn an_allocator_that_panics_at_any_call_loses_no_slot() {
    for calls in 0.. {
        let gpu = Mock::new(GPU, 8 * KIB);
        let mut arena = Arena::new(gpu.clone());
        let step = |run: &Run| {
            relay(&gpu)(run).unwrap();
            gpu.on(1).zeroed(KIB).unwrap().resize(2 * KIB).unwrap();
        };
        let replay = planned(&arena, step);
        gpu.state().panics = true;
        gpu.fail_after(calls);
        let panicked = catch_unwind(AssertUnwindSafe(|| arena.replay(&replay, step))).is_err();
        gpu.state().fails_at = None;

        arena.replay(&replay, step).unwrap();
        drop(arena);
        assert_eq!((replay.stats().blocked, gpu.live()), (0, 0), "call {calls}");
        if !panicked {
            return assert!(calls > 30);
        }
    }
}
