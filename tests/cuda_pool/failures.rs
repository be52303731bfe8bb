//! Each driver call fails in turn.

use std::sync::Arc;

use cuda_sim::{Config, Failure, Sim};
use tensalloc::cuda::{DriverError, Pool};
use tensalloc::storage::Stream;

use crate::support::*;

/// Nothing can make up for a context or a mode that is not restored, or for memory that the driver
/// will not take back.
fn any_call() -> Failure {
    Failure::any().except("cuCtxPopCurrent,cuThreadExchange*,cuMemFree")
}

fn one_stream(pool: &Pool, _: &Foreign) -> Outcome {
    let builder = pool.stream()?.builder();
    let (first, _second) = (builder.zeroed(4 * MIB)?, builder.zeroed(2 * MIB)?);
    drop(first);
    let mut moved = builder.zeroed(6 * MIB)?;
    moved.resize(100)?;
    pool.trim();
    Ok(())
}

fn several_streams(pool: &Pool, foreign: &Foreign) -> Outcome {
    let (a, b) = (pool.stream()?, pool.stream()?);
    // SAFETY: the stream outlives the storages.
    let raw = builder(pool, unsafe { Stream::from_raw(foreign.handle()) });
    let copy = b.builder().copy_of(&a.builder().zeroed(2 * MIB)?)?;
    drop(raw.copy_of(&copy)?);
    drop(copy);
    scratch(&a.builder(), 4 * MIB).map(drop)
}

fn a_graph(pool: &Pool, _: &Foreign) -> Outcome {
    let stream = pool.stream()?;
    let input = stream.builder().zeroed(100)?;
    let (graph, _output) = stream.capture(|| {
        let between = stream.builder().copy_of(&input)?;
        stream.builder().copy_of(&between)
    })?;
    // SAFETY: all work is on this stream.
    Ok(unsafe { graph.launch(&stream) }?)
}

fn a_peer(pool: &Pool, _: &Foreign) -> Outcome {
    let block = pool.stream()?.builder().zeroed(100)?;
    let stream = Arc::new(cudarc::driver::CudaContext::new(1)?).default_stream();
    Ok(builder(pool, Stream::new(stream)).copy_of(&block).map(drop)?)
}

/// Runs `program` with its first call failing, then its second, until one run has no failure.
fn fail_in_turn(program: fn(&Pool, &Foreign) -> Outcome, onwards: bool) -> Outcome {
    for vmm in [true, false] {
        for nth in 1.. {
            let mut struck = false;
            on(Config { vmm, ..stalled() }, |sim, pool| {
                let foreign = Foreign::new()?;
                // A destructor has nobody to tell, and leaks.
                let failure = match onwards {
                    true => any_call().except("cuCtx*,cuMemRelease,cuStreamEndCapture"),
                    false => any_call().except("cuCtx*"),
                };
                let failure = failure.except("cuGraphDestroy,cuGraphExecDestroy").nth(nth);
                sim.fail(if onwards { failure.onwards() } else { failure });
                let result = program(pool, &foreign);
                sim.stop_failing();
                struck = sim.stats().injected > 0;
                assert!(struck || (result.is_ok() && nth > 10), "call {nth}: {result:?}");
                pool.check();
                assert_eq!(pool.stats().live, 0, "call {nth}");
                program(pool, &foreign)
            })?;
            if !struck {
                break;
            }
        }
    }
    Ok(())
}

const PROGRAMS: [fn(&Pool, &Foreign) -> Outcome; 4] =
    [one_stream, several_streams, a_graph, a_peer];

#[test]
fn any_one_call_may_fail() -> Outcome {
    PROGRAMS.into_iter().try_for_each(|program| fail_in_turn(program, false))
}

#[test]
fn every_call_from_any_one_on_may_fail() -> Outcome {
    PROGRAMS.into_iter().try_for_each(|program| fail_in_turn(program, true))
}

#[test]
fn a_pool_that_fails_to_start_holds_nothing() -> Outcome {
    for vmm in [true, false] {
        for nth in 1.. {
            let sim = Sim::new(Config { vmm, ..stalled() });
            sim.fail(any_call().nth(nth));
            let made = Pool::new(0);
            sim.stop_failing();
            assert!(made.as_ref().err().is_none_or(|error| DriverError::of(error).is_some()));
            drop(made);
            assert_no_memory_is_held(&sim);
            assert_eq!(sim.stats().streams, 0);
            if sim.stats().injected == 0 {
                break;
            }
        }
    }
    Ok(())
}

#[test]
fn a_failed_query_is_not_completion() -> Outcome {
    on_each(|sim, pool| {
        pool.set_stream_waits(false);
        let first = scratch(&pool.stream()?.builder(), 4 * MIB)?;
        sim.fail(Failure::of("cuEventQuery,cuEventSynchronize"));
        assert_ne!(scratch(&pool.stream()?.builder(), 4 * MIB)?, first);
        assert_eq!(pool.trim(), 0);
        sim.stop_failing();
        assert_eq!(trimmed(pool), 0);
        Ok(())
    })
}

#[test]
fn a_free_whose_event_fails_is_held_until_the_device_has_been_waited_for() -> Outcome {
    on_each(|sim, pool| {
        let foreign = Foreign::new()?;
        let block = allocate(pool, foreign.handle(), 4 * MIB)?;
        sim.fail(Failure::of("cuEventRecord").nth(1));
        free(pool, block)?;
        drop(foreign);
        assert_ne!(scratch(&pool.stream()?.builder(), 4 * MIB)?, block.addr());
        assert_eq!(trimmed(pool), 0);
        Ok(())
    })
}

#[test]
fn a_peer_or_a_finished_capture_does_not_stop_that_wait() -> Outcome {
    on_each(|sim, pool| {
        let (foreign, stream) = (Foreign::new()?, pool.stream()?);
        let _graph = stream.capture(|| stream.builder().zeroed(1))?;
        let on_peer = builder(pool, Stream::clone(&*Pool::new(1)?.stream()?)).zeroed(4 * MIB)?;
        let block = allocate(pool, foreign.handle(), 4 * MIB)?;
        let _keeps_the_peers_pool = on_peer.stream().clone();
        sim.fail(Failure::of("cuEventRecord"));
        free(pool, block)?;
        drop(on_peer);
        sim.stop_failing();
        assert_eq!(trimmed(pool), 2 * MIB);
        Ok(())
    })
}

#[test]
fn a_stream_captures_again_after_the_driver_would_not_say_that_a_capture_ended() -> Outcome {
    on(stalled(), |sim, pool| {
        let stream = pool.stream()?;
        sim.fail(Failure::of("cuStreamIsCapturing"));
        drop(stream.capture(|| Ok(()))?);
        // Ending a broken capture gives an error too.
        let broken = stream.capture(|| Ok(stream.synchronize().is_err()));
        assert!(broken.is_err());
        assert!(sim.take_violations().iter().all(|it| it.kind == cuda_sim::Kind::Capture));
        sim.stop_failing();
        stream.capture(|| stream.builder().zeroed(1))?;
        Ok(())
    })
}
