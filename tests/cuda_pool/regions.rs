//! Pausing a region's memory, and resuming it at the same addresses.

use std::ptr;

use cuda_sim::{Config, Failure, Schedule};
use tensalloc::cuda::{Contents, Pool};
use tensalloc::internal::cuda::{Address, Context, StreamRef};
use tensalloc::storage::Error;

use crate::support::*;

const LEN: usize = 8 * MIB;

fn pause(region: &Pool, contents: Contents) -> Result<(), Error> {
    // SAFETY: the simulator checks later accesses.
    unsafe { region.pause(contents) }
}

#[test]
fn a_pause_waits_for_pending_work_and_a_graph_runs_after_the_resume() -> Outcome {
    on(stalled(), |sim, pool| {
        let (weights, cache, stream) =
            (pool.region("weights")?, pool.region("cache")?, pool.stream()?);
        let kept = builder(weights, (*stream).clone()).filled(LEN, 7)?;
        let mut dropped = builder(cache, (*stream).clone()).filled(LEN, 1)?;
        let (graph, ()) = stream.capture(|| dropped.copy_from(&kept))?;
        let _plain = stream.builder().filled(100, 2)?;
        assert_eq!(pool.stats().live, 2 * LEN + 512);

        pause(weights, Contents::Keep)?;
        pause(cache, Contents::Drop)?;
        // A second pause has nothing to drop.
        pause(weights, Contents::Drop)?;
        let stats = pool.stats();
        assert_eq!(
            (stats.live, stats.resident, sim.physical_bytes(0)),
            (512, 2 * MIB, 2 * MIB as u64)
        );
        assert_eq!(stats.peak, 2 * LEN + 2 * MIB);

        [weights, cache, cache].into_iter().try_for_each(Pool::resume)?;
        // SAFETY: all work on these blocks is on this stream.
        unsafe { graph.launch(&stream) }?;
        assert_eq!(download(&dropped.view(LEN - 2..)?)?, [7; 2]);
        Ok(())
    })
}

#[test]
fn a_paused_region_frees_blocks_and_gives_none_out() -> Outcome {
    on(stalled(), |_, pool| {
        let region = pool.region("cache")?;
        let (stream, raw) = (region.stream()?, allocate(region, ptr::null_mut(), LEN)?);
        let (kept, freed) = (stream.builder().filled(LEN, 3)?, stream.builder().zeroed(LEN)?);
        pause(region, Contents::Keep)?;
        drop(freed);
        free(pool, raw)?;
        assert!(matches!(stream.builder().zeroed(LEN), Err(Error::Unsupported(_))));
        assert!(allocate(region, ptr::null_mut(), LEN).is_err());
        assert_eq!(pool.trim(), 0);
        region.resume()?;
        assert_eq!((pool.stats().resident, download(&kept.view(..2)?)?), (LEN, vec![3; 2]));
        region.check();
        Ok(pause(region, Contents::Keep)?)
    })
}

#[test]
fn a_resume_that_does_not_fit_loses_nothing_and_one_that_does_takes_idle_memory() -> Outcome {
    on(Config { capacity: 3 * LEN as u64, ..stalled() }, |sim, pool| {
        let region = pool.region("weights")?;
        let kept = region.stream()?.builder().filled(2 * LEN, 9)?;
        pause(region, Contents::Keep)?;
        let other = Pool::new(0)?.stream()?.builder().zeroed(2 * LEN)?;
        assert_eq!(shortage(region.resume()).requested, 2 * LEN);
        assert_eq!(sim.physical_bytes(0), 2 * LEN as u64);
        drop(other);
        scratch(&pool.stream()?.builder(), 2 * LEN)?;
        region.resume()?;
        assert_eq!(download(&kept)?, vec![9; 2 * LEN]);
        Ok(())
    })
}

#[test]
fn a_pool_and_its_regions_share_a_limit_and_give_way_to_each_other() -> Outcome {
    on(stalled(), |_, pool| {
        pool.set_limit(Some(3 * LEN));
        let builders =
            [pool, pool.region("a")?, pool.region("b")?].map(|it| it.stream().unwrap().builder());
        for (index, builder) in builders.iter().enumerate() {
            let _held = builder.zeroed(2 * LEN)?;
            shortage(builders[(index + 1) % 3].zeroed(2 * LEN));
        }
        assert!(pool.stats().peak <= 3 * LEN);
        assert_eq!(trimmed(pool), 0);
        Ok(())
    })
}

#[test]
fn a_peer_has_access_after_a_resume() -> Outcome {
    for is_granted_first in [true, false] {
        on(stalled(), |_, pool| {
            if is_granted_first {
                pool.grant_access(1)?;
            }
            let (region, peer) = (pool.region("weights")?, StreamRef::legacy(Context::open(1)?));
            let block = region.stream()?.builder().zeroed(LEN)?;
            pause(region, Contents::Drop)?;
            if !is_granted_first {
                pool.grant_access(1)?;
            }
            region.resume()?;
            // SAFETY: no other work is pending, and the pause waits for this.
            unsafe { peer.fill(Address(block.as_ptr().addr() as u64), LEN, 1) }?;
            Ok(pause(region, Contents::Drop)?)
        })?;
    }
    Ok(())
}

#[test]
fn any_one_call_of_a_pause_or_a_resume_may_fail_and_nothing_is_lost() -> Outcome {
    for nth in 1.. {
        let mut struck = false;
        on(stalled(), |sim, pool| {
            let region = pool.region("weights")?;
            let kept = region.stream()?.builder().filled(4 * MIB, 9)?;
            sim.fail(Failure::any().except("cuCtx*,cuThreadExchange*,cuMemFree").nth(nth));
            let outcome = pause(region, Contents::Keep).and_then(|()| region.resume());
            sim.stop_failing();
            struck = sim.stats().injected > 0;
            assert!(struck || outcome.is_ok() && nth > 20);
            region.resume()?;
            assert_eq!(download(&kept)?, vec![9; 4 * MIB], "call {nth}");
            Ok(())
        })?;
        if !struck {
            break;
        }
    }
    Ok(())
}

#[test]
fn regions_are_refused_past_their_limits() -> Outcome {
    on(stalled(), |_, pool| {
        (0..16).try_for_each(|tag| pool.region(&tag.to_string()).map(drop))?;
        assert!(pool.region("another").unwrap_err().to_string().contains("17th"));
        assert!(matches!(pool.region("0")?.region("inner"), Err(Error::Unsupported(_))));
        Ok(())
    })?;
    on(Config { vmm: false, ..stalled() }, |_, pool| {
        assert!(matches!(pool.region("weights"), Err(Error::Unsupported(_))));
        assert!(matches!(pause(pool, Contents::Keep), Err(Error::Unsupported(_))));
        Ok(())
    })
}

/// Such a wait would hold the device's lock, which a host callback may need to free a block.
#[test]
fn a_failed_wait_for_a_copy_does_not_become_a_wait_for_the_device() -> Outcome {
    on(Config { schedule: Schedule::Eager, ..stalled() }, |sim, pool| {
        let region = pool.region("weights")?;
        let kept = region.stream()?.builder().filled(LEN, 9)?;
        sim.fail(Failure::of("cuStreamSynchronize").onwards());
        assert!(pause(region, Contents::Keep).is_err());
        sim.stop_failing();
        pause(region, Contents::Keep)?;
        sim.fail(Failure::of("cuStreamSynchronize").onwards());
        assert!(region.resume().is_err());
        sim.stop_failing();
        assert_eq!(sim.calls("cuCtxSynchronize"), 0);
        region.resume()?;
        assert_eq!(download(&kept)?, vec![9; LEN]);
        Ok(())
    })
}
