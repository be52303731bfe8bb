//! Streams that the pool does not own, and blocks that are known by pointer.

use std::collections::HashSet;
use std::ffi::c_void;
use std::{ptr, thread};

use cudarc::driver::CudaContext;
use tensalloc::cuda::Pool;
use tensalloc::internal::cuda::Context;
use tensalloc::storage::{Builder, Error, Stream};

use crate::support::*;

const LEN: usize = 8 * MIB;

fn on_handle(pool: &Pool, handle: *mut c_void) -> Builder {
    // SAFETY: the simulator checks the handle.
    builder(pool, unsafe { Stream::from_raw(handle) })
}

#[test]
fn a_foreign_stream_costs_a_capture_query_for_each_call_and_an_event_for_each_free() -> Outcome {
    on_each(|sim, pool| {
        let stream = Foreign::new()?;
        let first = scratch_raw(pool, stream.handle(), LEN)?;
        let counts = || {
            ["cuStreamIsCapturing", "cuEventRecord", "cuStreamWaitEvent"].map(|it| sim.calls(it))
        };
        let [queries, records, _] = counts();
        for _ in 0..100 {
            assert_eq!(scratch_raw(pool, stream.handle(), LEN)?, first);
        }
        assert_eq!(counts(), [queries + 300, records + 100, 0]);
        assert_eq!(sim.stats().events, 1);
        Ok(())
    })
}

#[test]
fn record_stream_covers_the_work_queued_until_the_free() -> Outcome {
    on_each(|sim, pool| {
        let (home, second) = (Foreign::new()?, Foreign::new()?);
        let block = allocate(pool, home.handle(), LEN)?;
        record(pool, block, second.handle())?;
        second.driver().wait_for(home.driver())?;
        write(second.handle(), block, LEN)?;
        free(pool, block)?;
        let other = allocate(pool, home.handle(), LEN)?;
        assert_ne!(other, block);
        sim.complete_stream(second.handle());
        assert_eq!(scratch_raw(pool, home.handle(), LEN)?, block);
        assert_eq!(sim.calls("cuStreamWaitEvent"), 1);
        Ok(free(pool, other)?)
    })
}

#[test]
fn a_pointer_that_is_not_a_live_block_is_refused() -> Outcome {
    on_each(|_, pool| {
        let (live, freed) =
            (allocate(pool, ptr::null_mut(), LEN)?, scratch_raw(pool, ptr::null_mut(), 1)?);
        let storage = pool.stream()?.builder().zeroed(LEN)?;
        for bad in [freed, live.wrapping_add(512), storage.as_ptr(), &mut 0] {
            assert!(matches!(free(pool, bad), Err(Error::UnknownPointer(_))));
            assert!(matches!(record(pool, bad, ptr::null_mut()), Err(Error::UnknownPointer(_))));
        }
        // SAFETY: null is the default stream.
        let empty = unsafe { pool.allocate_raw(0, ptr::null_mut()) }?;
        assert!(empty.is_null());
        record(pool, empty, ptr::null_mut())?;
        free(pool, empty)?;
        assert_eq!(pool.stats().live, 2 * LEN);
        Ok(free(pool, live)?)
    })
}

#[test]
fn a_new_stream_with_a_dead_ones_handle_waits_for_its_work() -> Outcome {
    on_each(|sim, pool| {
        let dead = Foreign::new()?;
        let (handle, block) = (dead.handle(), scratch_raw(pool, dead.handle(), LEN)?);
        drop(dead);
        let heir = Foreign::new()?;
        assert_eq!((heir.handle(), scratch_raw(pool, handle, LEN)?), (handle, block));
        assert_eq!(sim.calls("cuStreamWaitEvent"), 1);
        drop(heir);
        assert_eq!(pool.trim(), LEN);
        Ok(())
    })
}

#[test]
fn dead_streams_are_forgotten() -> Outcome {
    on(stalled(), |sim, pool| {
        for made in 0..600 {
            assert!(made > 20 || pool.records() >= made, "the records are not counted");
            let stream = Foreign::new()?;
            scratch(&on_handle(pool, stream.handle()), 100)?;
            scratch_raw(pool, stream.handle(), 100)?;
            sim.complete();
        }
        assert!(pool.records() < 300, "{}", pool.records());
        Ok(())
    })
}

#[test]
fn a_live_stream_that_was_forgotten_is_not_taken_for_another() -> Outcome {
    on(stalled(), |sim, pool| {
        pool.set_stream_waits(false);
        // More than the pool remembers while they are idle.
        let streams = (0..150).map(|_| Foreign::new()).collect::<Outcome<Vec<_>>>()?;
        let use_once = |stream: &Foreign| scratch(&on_handle(pool, stream.handle()), 2 * MIB);
        for stream in &streams {
            use_once(stream)?;
            sim.complete();
        }
        let pending = streams.iter().map(use_once).collect::<Outcome<HashSet<_>>>()?;
        assert_eq!(pending.len(), streams.len());
        Ok(())
    })
}

#[test]
fn the_per_thread_handle_is_another_stream_on_each_thread() -> Outcome {
    let handle = || ptr::without_provenance_mut(2);
    let elsewhere = |call: &(dyn Fn() -> Outcome<*mut u8> + Sync)| {
        let address = thread::scope(|scope| scope.spawn(|| call().unwrap().addr()).join().unwrap());
        ptr::without_provenance_mut(address)
    };
    on_each(|_, pool| {
        let block = elsewhere(&|| scratch_raw(pool, handle(), LEN));
        assert_ne!(scratch_raw(pool, handle(), LEN)?, block);

        let block = elsewhere(&|| allocate(pool, handle(), LEN));
        free(pool, block)?;
        assert_ne!(scratch_raw(pool, handle(), LEN)?, block);
        assert_eq!(trimmed(pool), 0);
        Ok(())
    })
}

#[test]
fn the_per_thread_stream_is_never_adopted_or_followed_from_another_thread() -> Outcome {
    on(stalled(), |_, pool| {
        let stream = CudaContext::new(0)?.per_thread_stream();
        // SAFETY: nothing captures.
        assert!(matches!(unsafe { pool.adopt_stream(stream.clone()) }, Err(Error::Unsupported(_))));
        let builder = builder(pool, Stream::new(stream));
        let block = thread::scope(|scope| scope.spawn(|| builder.zeroed(LEN)).join().unwrap())?;
        let error = block.record_use(&*pool.stream()?).unwrap_err();
        assert!(error.to_string().contains("another thread"), "{error}");
        Ok(())
    })
}

#[test]
fn the_legacy_stream_is_one_stream_by_both_names_and_not_ordered_with_own_ones() -> Outcome {
    on_each(|_, pool| {
        let block = scratch_raw(pool, ptr::null_mut(), LEN)?;
        assert_eq!(scratch_raw(pool, ptr::without_provenance_mut(1), LEN)?, block);
        let block = scratch(&on_handle(pool, ptr::null_mut()), LEN)?;
        assert_eq!(scratch(&on_handle(pool, ptr::without_provenance_mut(1)), LEN)?, block);
        assert_eq!(pool.stats().stream_waits, 0);
        assert_eq!(scratch(&pool.stream()?.builder(), LEN)?, block);
        assert_eq!(pool.stats().stream_waits, 1);
        Ok(())
    })
}

#[test]
fn an_own_stream_is_the_same_by_its_handle() -> Outcome {
    on_each(|sim, pool| {
        let stream = pool.stream()?;
        let block = scratch(&stream.builder(), LEN)?;
        assert_eq!(scratch(&on_handle(pool, stream.handle()), LEN)?, block);
        assert_eq!(sim.calls("cuEvent*"), 0);
        Ok(())
    })
}

#[test]
fn another_pools_stream_is_a_foreign_one() -> Outcome {
    on_each(|_, pool| {
        let other = Pool::new(0)?;
        let stream = other.stream()?;
        let ours = scratch(&builder(pool, Stream::clone(&stream)), 100)?;
        assert_ne!(scratch(&stream.builder(), 100)?, ours);
        assert_eq!((pool.trim(), other.trim()), (2 * MIB, 2 * MIB));
        Ok(())
    })
}

#[test]
fn a_stream_may_be_adopted_while_it_has_blocks() -> Outcome {
    on_each(|sim, pool| {
        let stream = CudaContext::new(0)?.new_stream()?;
        let block = builder(pool, Stream::new(stream.clone())).filled(LEN, 5)?;
        // SAFETY: nothing captures.
        let adopted = unsafe { pool.adopt_stream(stream) }?;
        let copy = pool.stream()?.builder().copy_of(&block)?;
        assert_eq!(download(&copy.view(..2)?)?, [5; 2]);
        let (address, waits) = (block.as_ptr().addr(), sim.calls("cuCtxSynchronize"));
        drop(block);
        assert_eq!(scratch(&adopted.builder(), LEN)?, address);
        assert_eq!((trimmed(pool), sim.calls("cuCtxSynchronize")), (LEN, waits));
        Ok(())
    })
}

#[test]
fn the_callers_context_stays_current() -> Outcome {
    on_each(|_, pool| {
        // SAFETY: nothing captures.
        let adopted = unsafe { pool.adopt_stream(CudaContext::new(0)?.new_stream()?) }?;
        let _callers = CudaContext::new(1)?;
        scratch(&adopted.builder(), LEN)?;
        drop(adopted);
        pool.trim();
        assert_eq!(Context::open(0)?.other_current()?, Some(Context::open(1)?));
        Ok(())
    })
}
