//! Where no driver call is allowed: in host callbacks, in a forked child, and at exit.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use cuda_sim::{Kind, Sim};
use cudarc::driver::{CudaContext, sys};
use tensalloc::Storage;
use tensalloc::cuda::{DriverError, DriverErrorKind, Pool};
use tensalloc::internal::cuda::Context;
use tensalloc::storage::{Error, Stream};

use crate::support::*;

const LEN: usize = 8 * MIB;

/// Queues a host callback that drops `value`.
fn drop_in_callback<T: Send>(stream: *mut c_void, value: T) -> Outcome {
    unsafe extern "C" fn call<T>(value: *mut c_void) {
        // SAFETY: the box below, which the driver hands back once.
        drop(unsafe { Box::from_raw(value.cast::<T>()) });
    }
    let (_entered, value) = (Context::open(0)?.enter()?, Box::into_raw(Box::new(value)));
    // SAFETY: the simulator checks the handle.
    Ok(unsafe { sys::cuLaunchHostFunc(stream.cast(), Some(call::<T>), value.cast()) }.result()?)
}

fn kind<T>(result: Result<T, Error>) -> Option<DriverErrorKind> {
    DriverError::of(&result.err()?).map(DriverError::kind)
}

#[test]
fn a_callback_drops_blocks_and_own_streams_with_no_driver_call() -> Outcome {
    on_each(|sim, pool| {
        let (home, second) = (pool.stream()?, pool.stream()?);
        let blocks = [home.builder().zeroed(LEN)?, home.builder().zeroed(LEN)?];
        blocks[1].record_use(&second)?;
        let on_default = builder(pool, Stream::DEFAULT).zeroed(LEN)?;
        drop_in_callback(home.handle(), (blocks, on_default, second, home.clone()))?;
        drop(home);
        sim.complete();
        assert_eq!(trimmed(pool), 0);
        Ok(())
    })
}

#[test]
fn a_trim_that_waits_for_a_callback_does_not_keep_it_from_the_lock() -> Outcome {
    on_each(|_, pool| {
        let (home, second) = (pool.stream()?, pool.stream()?);
        let block = home.builder().zeroed(LEN)?;
        block.record_use(&second)?;
        drop_in_callback(home.handle(), block)?;
        scratch(&home.builder(), LEN)?;
        pool.trim();
        assert_eq!(pool.stats().live, 0);
        Ok(())
    })
}

/// Only the driver can say that a thread is in a callback, and it does so by refusing a call.
#[test]
fn a_callback_that_drops_a_foreign_streams_block_is_refused_one_call_and_loses_nothing() -> Outcome
{
    on_each(|sim, pool| {
        let foreign = Foreign::new()?;
        // SAFETY: the stream outlives the storage.
        let block = builder(pool, unsafe { Stream::from_raw(foreign.handle()) }).zeroed(LEN)?;
        drop_in_callback(foreign.handle(), block)?;
        sim.complete();
        let [refused] = &sim.take_violations()[..] else { panic!("not one call") };
        assert!(refused.kind == Kind::Callback && refused.message.contains("cuCtxGetCurrent"));
        drop(foreign);
        assert_eq!(pool.trim(), LEN);
        Ok(())
    })
}

#[test]
fn a_forked_child_gets_errors_and_makes_no_driver_call() -> Outcome {
    alone(|| {
        let _sim = Sim::new(stalled());
        let (pool, foreign) = (Pool::new(0)?, Foreign::new()?);
        let stream = pool.stream()?;
        // SAFETY: nothing captures.
        drop(unsafe { pool.adopt_stream(CudaContext::new(0)?.new_stream()?) }?);
        let (raw, block) = (allocate(&pool, foreign.handle(), 1)?, stream.builder().filled(2, 6)?);
        let (graph, ()) = stream.capture(|| Ok(()))?;
        // SAFETY: nothing captures.
        let adopted = unsafe { pool.adopt_stream(CudaContext::new(0)?.new_stream()?) }?;
        scratch(&stream.builder(), 512)?;

        // SAFETY: the child leaves by `_exit`, and the harness's other thread is only waiting.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let outcome = catch_unwind(AssertUnwindSafe(move || {
                let forked = Some(DriverErrorKind::Forked);
                // SAFETY: nothing reads the block.
                assert_eq!(kind(unsafe { stream.builder().uninit(512) }), forked);
                assert_eq!([kind(free(&pool, raw)), kind(pool.stream())], [forked; 2]);
                assert_eq!([kind(Pool::new(0)), kind(stream.capture(|| Ok(())))], [forked; 2]);
                assert_eq!((pool.trim(), Storage::zeroed(8).unwrap().len()), (0, 8));
                drop((block, graph, adopted, stream, pool));
            }));
            // SAFETY: it takes no pointer.
            unsafe { libc::_exit(outcome.is_err().into()) };
        }
        let mut status = -1;
        // SAFETY: `status` is writable.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!((status, download(&block)?), (0, vec![6; 2]));
        Ok(free(&pool, raw)?)
    })
}

#[test]
fn after_the_driver_has_shut_down_blocks_and_pools_leak_quietly() -> Outcome {
    static LEFT: Mutex<Option<(Pool, [Storage; 2])>> = Mutex::new(None);
    extern "C" fn at_exit() {
        let (pool, blocks) = LEFT.lock().unwrap().take().unwrap();
        drop(blocks);
        let refused = builder(&pool, Stream::DEFAULT).zeroed(100 * MIB);
        assert_eq!((kind(refused), pool.trim()), (Some(DriverErrorKind::Exiting), 0));
    }
    alone(|| {
        let sim = Sim::new(stalled());
        // SAFETY: it takes a function that lives for ever. This is before the driver's own, so it
        // runs after.
        unsafe { libc::atexit(at_exit) };
        let (pool, other) = (Pool::new(0)?, Pool::new(0)?.stream()?);
        let on_other = builder(&pool, Stream::clone(&other)).zeroed(LEN)?;
        *LEFT.lock().unwrap() =
            Some((pool.clone(), [pool.stream()?.builder().zeroed(LEN)?, on_other]));
        sim.complete();
        Ok(())
    })
}
