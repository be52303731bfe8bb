//! Memory that passes from one stream to another, and blocks that several use.

use std::sync::Arc;

use cuda_sim::{Failure, Kind, Sim};
use cudarc::driver::CudaContext;
use tensalloc::cuda::{Pool, PoolStream};
use tensalloc::storage::{Error, Stream};

use crate::support::*;

const LEN: usize = 8 * MIB;

#[test]
fn a_stream_waits_on_the_device_for_anothers_block_to_avoid_growing() -> Outcome {
    on(stalled(), |sim, pool| {
        let (a, b) = (pool.stream()?, pool.stream()?);
        assert_eq!(scratch(&a.builder(), LEN)?, scratch(&b.builder(), LEN)?);
        assert_eq!((pool.stats().stream_waits, sim.calls("cuStreamWaitEvent")), (1, 1));
        assert_eq!((pool.stats().resident, sim.stats().host_waits), (LEN, 0));
        Ok(())
    })
}

#[test]
fn a_block_whose_work_is_complete_is_preferred_to_a_better_fit() -> Outcome {
    on(stalled(), |sim, pool| {
        let [busy, idle, user] = [pool.stream()?, pool.stream()?, pool.stream()?];
        let pending = busy.builder().zeroed(LEN)?;
        let _between = busy.builder().zeroed(LEN)?;
        let complete = scratch(&idle.builder(), 2 * LEN)?;
        drop(pending);
        sim.complete_stream(idle.handle());
        assert!((complete..complete + 2 * LEN).contains(&scratch(&user.builder(), LEN)?));
        assert_eq!((pool.stats().stream_waits, sim.calls("cuStreamWaitEvent")), (0, 0));
        Ok(())
    })
}

#[test]
fn with_waits_forbidden_the_pool_grows_until_the_work_is_complete() -> Outcome {
    on_each(|sim, pool| {
        pool.set_stream_waits(false);
        let [a, b, c] = [pool.stream()?, pool.stream()?, pool.stream()?];
        assert_ne!(scratch(&a.builder(), LEN)?, scratch(&b.builder(), LEN)?);
        sim.complete();
        let grown = pool.stats().resident;
        scratch(&c.builder(), LEN)?;
        assert_eq!((pool.stats().peak, pool.stats().stream_waits), (grown, 0));
        assert_eq!(sim.calls("cuStreamWaitEvent"), 0);
        Ok(())
    })
}

#[test]
fn one_wait_serves_all_that_a_stream_freed_before_it() -> Outcome {
    on(stalled(), |_, pool| {
        let (a, b) = (pool.stream()?.builder(), pool.stream()?.builder());
        drop([a.zeroed(LEN)?, a.zeroed(LEN)?, a.zeroed(LEN)?]);
        let _blocks = [b.zeroed(LEN)?, b.zeroed(LEN)?, b.zeroed(LEN)?];
        assert_eq!((pool.stats().resident, pool.stats().stream_waits), (3 * LEN, 1));
        Ok(())
    })
}

#[test]
fn a_block_that_a_second_stream_used_is_not_reused_before_that_work() -> Outcome {
    on_each(|sim, pool| {
        pool.set_stream_waits(false);
        let (home, second) = (pool.stream()?, pool.stream()?);
        let block = home.builder().filled(LEN, 3)?;
        let (address, copy) = (block.as_ptr().addr(), second.builder().copy_of(&block)?);
        drop(block);
        sim.complete_stream(home.handle());
        assert_ne!(scratch(&home.builder(), LEN)?, address);
        assert_eq!(download(&copy.view(..4)?)?, [3; 4]);
        assert_eq!(trimmed(pool), LEN);
        Ok(())
    })
}

/// Each way in which the pool makes one stream wait for another.
const HANDOVERS: [fn(&Pool) -> Outcome; 4] = [
    |pool| (0..2).try_for_each(|_| scratch(&pool.stream()?.builder(), LEN).map(drop)),
    |pool| {
        let block = pool.stream()?.builder().zeroed(LEN)?;
        Ok(pool.stream()?.builder().copy_of(&block).map(drop)?)
    },
    |pool| (0..2).try_for_each(|_| scratch_raw(pool, Foreign::new()?.handle(), LEN).map(drop)),
    // The memory is stitched, so the two writes are at different addresses.
    |pool| {
        let builder = pool.stream()?.builder();
        let (first, _second) = (builder.zeroed(LEN)?, builder.zeroed(LEN)?);
        drop(first);
        scratch(&pool.stream()?.builder(), 2 * LEN)?;
        assert!(pool.stats().moves > 0);
        Ok(())
    },
];

#[test]
fn the_simulator_catches_a_pool_with_an_event_wait_removed() -> Outcome {
    for handover in HANDOVERS {
        on(stalled(), |_, pool| handover(pool))?;
        let sim = Sim::new(stalled());
        sim.fail(Failure::of("cuStreamWaitEvent").nth(1).silently());
        handover(&Pool::new(0)?)?;
        assert_eq!(sim.take_violations()[0].kind, Kind::Race);
    }
    Ok(())
}

#[test]
fn a_dropped_streams_memory_serves_others_and_the_stream_is_destroyed() -> Outcome {
    on(stalled(), |sim, pool| {
        for _ in 0..300 {
            scratch(&pool.stream()?.builder(), LEN)?;
            sim.complete();
        }
        assert_eq!(pool.stats().peak, LEN);
        assert!(sim.stats().streams < 4 && sim.stats().events < 4, "{:?}", sim.stats());
        Ok(())
    })
}

#[test]
fn a_long_lived_block_does_not_keep_every_stream_that_has_used_it() -> Outcome {
    let kinds: [fn(&Pool) -> Outcome<Stream>; 3] = [
        |pool| Ok(Stream::clone(&*pool.stream()?)),
        |_| Ok(Stream::new(CudaContext::new(0)?.new_stream()?)),
        |pool| {
            // SAFETY: nothing captures.
            let adopted = unsafe { pool.adopt_stream(CudaContext::new(0)?.new_stream()?) }?;
            Ok(Stream::clone(&adopted))
        },
    ];
    kinds.into_iter().try_for_each(|new_stream| {
        on(stalled(), |sim, pool| {
            let home = pool.stream()?.builder();
            let weights = [home.zeroed(LEN)?, home.zeroed(LEN)?];
            for _ in 0..50 {
                let request = builder(pool, new_stream(pool)?);
                weights.iter().try_for_each(|block| request.copy_of(block).map(drop))?;
            }
            assert!(sim.calls("cuStreamWaitEvent") < 50 * 10, "{:?}", sim.call_counts());
            // Their reuse still follows every request.
            drop(weights);
            scratch(&home, 3 * LEN)?;
            pool.trim();
            assert_eq!(sim.stats().streams, 1);
            Ok(())
        })
    })
}

/// Has `middle` write a block after a later stream has used it, and then reuses the block. The caller keeps
/// the driver's stream alive.
fn write_late_and_reuse(pool: &Pool, middle: PoolStream) -> Outcome {
    let (home, last, handle) = (pool.stream()?.builder(), pool.stream()?, middle.handle());
    let block = home.zeroed(LEN)?;
    block.record_use(&middle)?;
    drop(middle);
    block.record_use(&last)?;
    write(handle, block.as_ptr(), LEN)?;
    let address = block.as_ptr().addr();
    drop(block);
    assert_eq!(scratch(&home, LEN)?, address);
    Ok(())
}

#[test]
fn a_block_keeps_an_earlier_stream_that_is_still_held() -> Outcome {
    on(stalled(), |_, pool| {
        let held = pool.stream()?;
        write_late_and_reuse(pool, held.clone())
    })
}

#[test]
fn a_block_keeps_an_earlier_stream_that_is_lent_to_cudarc() -> Outcome {
    on(stalled(), |_, pool| {
        let middle = pool.stream()?;
        // SAFETY: nothing captures.
        let _lent = unsafe { middle.cudarc() }?.clone();
        write_late_and_reuse(pool, middle)
    })
}

#[test]
fn a_block_keeps_an_earlier_adopted_stream_that_its_maker_holds() -> Outcome {
    on(stalled(), |_, pool| {
        let theirs = CudaContext::new(0)?.new_stream()?;
        // SAFETY: nothing captures.
        write_late_and_reuse(pool, unsafe { pool.adopt_stream(theirs.clone()) }?)
    })
}

#[test]
fn neighbours_that_were_freed_behind_different_streams_are_reused_after_both() -> Outcome {
    on(stalled(), |_, pool| {
        let home = pool.stream()?.builder();
        let blocks = [home.zeroed(LEN)?, home.zeroed(LEN)?];
        let address = blocks[0].as_ptr().addr();
        for block in blocks {
            let user = pool.stream()?;
            block.record_use(&user)?;
            write(user.handle(), block.as_ptr(), LEN)?;
        }
        assert_eq!(scratch(&home, 2 * LEN)?, address);
        Ok(())
    })
}

#[test]
fn frees_behind_two_streams_leave_no_record_once_the_memory_is_reused() -> Outcome {
    on(stalled(), |_, pool| {
        let (home, second) = (pool.stream()?, pool.stream()?);
        for _ in 0..100 {
            home.builder().zeroed(LEN)?.record_use(&second)?;
        }
        assert!(pool.records() < 30, "{}", pool.records());
        Ok(())
    })
}

#[test]
fn a_stream_that_is_not_cudas_is_refused() -> Outcome {
    on_each(|_, pool| {
        let other = Stream::new(Arc::new(7));
        assert!(matches!(builder(pool, other.clone()).zeroed(1), Err(Error::Unsupported(_))));
        let block = pool.stream()?.builder().zeroed(1)?;
        assert!(matches!(block.record_use(&other), Err(Error::Unsupported(_))));
        assert_eq!(pool.stats().live, 512);
        Ok(())
    })
}
