//! Large blocks that are made of scattered idle memory.

use cuda_sim::{Config, Failure, Sim};
use tensalloc::Storage;
use tensalloc::cuda::{Contents, Pool};
use tensalloc::internal::cuda::{Address, Context, OwnedStream};
use tensalloc::storage::Builder;

use crate::support::*;

/// It fits the four gaps together, and ends inside a handle.
const LARGE: usize = 31 * MIB;

/// Four blocks of 8 MiB that hold 1, 3, 5 and 7, each after a gap of that size.
fn with_gaps(builder: &Builder) -> Outcome<Vec<Storage>> {
    let blocks = (0..8).map(|byte| builder.filled(8 * MIB, byte)).collect::<Result<Vec<_>, _>>();
    Ok(blocks?.into_iter().skip(1).step_by(2).collect())
}

#[track_caller]
fn assert_holds(sim: &Sim, block: &Storage, byte: u8) {
    sim.complete();
    for offset in (0..block.len()).step_by(MIB).chain([block.len() - 1]) {
        assert_eq!(sim.peek((block.as_ptr().addr() + offset) as u64, 1), [byte]);
    }
}

#[test]
fn idle_memory_is_stitched_before_the_pool_grows() -> Outcome {
    on(stalled(), |sim, pool| {
        let builder = pool.stream()?.builder();
        let kept = with_gaps(&builder)?;
        let large = builder.filled(LARGE, 9)?;
        assert_eq!((pool.stats().peak, pool.stats().moves), (64 * MIB, 16));
        assert_eq!((sim.calls("cuMemUnmap"), sim.stats().host_waits), (0, 0));
        assert_eq!(pool.segments().iter().map(|it| it.size).sum::<usize>(), 64 * MIB);
        pool.check();

        assert_eq!(pool.trim(), 0);
        for (block, byte) in kept.iter().chain([&large]).zip([1, 3, 5, 7, 9]) {
            assert_holds(sim, block, byte);
        }
        drop(large);
        assert_eq!((pool.trim(), sim.physical_bytes(0)), (32 * MIB, 32 << 20));
        assert_eq!(sim.stats().mappings, sim.stats().handles);
        Ok(())
    })
}

#[test]
fn a_loop_that_needs_a_stitch_neither_grows_nor_maps_again() -> Outcome {
    on(stalled(), |sim, pool| {
        let builder = pool.stream()?.builder();
        let _kept = with_gaps(&builder)?;
        let step = || -> Outcome {
            scratch(&builder, LARGE)?;
            Ok((0..4).map(|_| builder.zeroed(8 * MIB)).collect::<Result<Vec<_>, _>>().map(drop)?)
        };
        step()?;
        let calls = sim.stats().memory_calls;
        (0..200).try_for_each(|_| step())?;
        assert_eq!((sim.stats().memory_calls, pool.stats().peak), (calls, 64 * MIB));
        Ok(())
    })
}

#[test]
fn a_stitch_is_not_used_while_part_of_its_memory_is() -> Outcome {
    on(stalled(), |sim, pool| {
        let builder = pool.stream()?.builder();
        let _kept = with_gaps(&builder)?;
        let first = scratch(&builder, LARGE)?;
        let tenant = builder.filled(3 * MIB, 2)?;
        let second = builder.filled(LARGE, 9)?;
        assert_ne!(second.as_ptr().addr(), first);
        assert_holds(sim, &tenant, 2);
        assert_holds(sim, &second, 9);
        Ok(())
    })
}

#[test]
fn a_pool_whose_pending_stitches_take_all_their_addresses_grows() -> Outcome {
    on(Config { capacity: 1 << 30, ..stalled() }, |_, pool| {
        let builder = pool.stream()?.builder();
        let blocks = (0..200).map(|_| builder.zeroed(2 * MIB)).collect::<Result<Vec<_>, _>>()?;
        let _kept = Vec::from_iter(blocks.into_iter().step_by(2));
        // Stitches of all these sizes would take twice the 5 GiB of addresses that there are.
        for handles in 10..=100 {
            scratch(&builder, handles * 2 * MIB)?;
        }
        assert!((401 * MIB..700 * MIB).contains(&pool.stats().peak), "{:?}", pool.stats());
        Ok(())
    })
}

#[test]
fn in_a_shortage_small_blocks_take_what_large_ones_have_left() -> Outcome {
    on(stalled(), |sim, pool| {
        pool.set_limit(Some(64 * MIB));
        let builder = pool.stream()?.builder();
        scratch(&builder, 64 * MIB)?;
        let _small = (0..64).map(|_| builder.zeroed(MIB)).collect::<Result<Vec<_>, _>>()?;
        assert_eq!((sim.calls("cuMemRelease"), sim.stats().host_waits), (0, 0));
        Ok(())
    })
}

#[test]
fn a_later_grant_covers_a_stitch() -> Outcome {
    on(stalled(), |sim, pool| {
        let (stream, peer) = (pool.stream()?, OwnedStream::new(Context::open(1)?)?);
        let _kept = with_gaps(&stream.builder())?;
        let large = stream.builder().zeroed(LARGE)?;
        pool.grant_access(1)?;
        stream.synchronize()?;
        // SAFETY: the block's stream is idle, and the write is waited for.
        unsafe { peer.as_ref().fill(Address(large.as_ptr().addr() as u64), LARGE, 2) }?;
        peer.as_ref().synchronize()?;
        assert_holds(sim, &large, 2);
        Ok(())
    })
}

#[test]
fn a_graph_keeps_the_stitch_of_a_block_that_it_has_freed() -> Outcome {
    on(stalled(), |sim, pool| {
        let stream = pool.stream()?;
        let (mut result, _kept) =
            (stream.builder().zeroed(2 * MIB)?, with_gaps(&stream.builder())?);
        let large = stream.builder().filled(LARGE, 9)?;
        let (graph, ()) = stream.capture(|| result.copy_from(&large.view(LARGE - 2 * MIB..)?))?;
        drop(large);
        assert_eq!(pool.trim(), 0);
        scratch(&stream.builder(), LARGE)?;
        // SAFETY: all work on these blocks is on this stream.
        unsafe { graph.launch(&stream) }?;
        assert_holds(sim, &result, 9);
        Ok(())
    })
}

/// Runs `test` with the `nth` call that may fail failing, for each `nth` that it reaches.
fn failing_in_turn(test: impl Fn(&Sim, &Pool, Failure) -> Outcome) -> Outcome {
    for (nth, onwards) in (1..).flat_map(|nth| [(nth, true), (nth, false)]) {
        let failure =
            Failure::any().except("cuCtx*,cuThreadExchange*,cuMemFree,cuMemRelease").nth(nth);
        let mut struck = false;
        on(stalled(), |sim, pool| {
            test(sim, pool, if onwards { failure.onwards() } else { failure })?;
            struck = sim.stats().injected > 0;
            Ok(())
        })?;
        if !struck {
            assert!(nth > 32);
            break;
        }
    }
    Ok(())
}

#[test]
fn any_call_that_makes_or_trims_a_stitch_may_fail() -> Outcome {
    failing_in_turn(|sim, pool, failure| {
        let builder = pool.stream()?.builder();
        let kept = with_gaps(&builder)?;
        sim.fail(failure);
        drop(builder.zeroed(LARGE + 4 * MIB));
        pool.trim();
        sim.stop_failing();
        pool.check();
        assert_holds(sim, &builder.filled(LARGE, 9)?, 9);
        assert_holds(sim, &kept[3], 7);
        assert_eq!(trimmed(pool), 32 * MIB);
        Ok(())
    })
}

#[test]
fn a_stitched_block_survives_a_pause_whichever_call_fails() -> Outcome {
    failing_in_turn(|sim, pool, failure| {
        let region = pool.region("weights")?;
        let builder = region.stream()?.builder();
        let (first, _kept) = (builder.zeroed(4 * MIB)?, builder.zeroed(2 * MIB)?);
        drop(first);
        let stitched = builder.filled(6 * MIB, 9)?;
        assert_eq!(region.stats().moves, 3);
        sim.fail(failure);
        // SAFETY: the simulator checks later accesses.
        if unsafe { region.pause(Contents::Keep) }.is_ok() {
            assert_eq!(sim.physical_bytes(0), 0);
            drop(region.resume());
        }
        sim.stop_failing();
        region.resume()?;
        assert_holds(sim, &stitched, 9);
        Ok(())
    })
}
