//! PyTorch's rule: a block that is known by pointer may be in use on streams that the pool never sees.

use std::ffi::c_void;
use std::os::fd::AsFd;
use std::{ptr, thread};

use cuda_sim::{Config, Failure, Kind, Schedule};
use tensalloc::cuda::Pool;
use tensalloc::internal::cuda::{
    Address, CaptureMode, Captures, Context, Event, Imported, StreamRef,
};

use crate::support::*;

const LEN: usize = 8 * MIB;
const BOTH: [Captures; 2] = [Captures::Unannounced, Captures::Announced];

/// Makes a block as a framework does, and writes it.
fn take(pool: &Pool, stream: *mut c_void, len: usize, captures: Captures) -> Outcome<*mut u8> {
    // SAFETY: the simulator checks the handle.
    let block = unsafe { pool.allocate_pointer(len, stream, captures) }?;
    write(stream, block, len)?;
    Ok(block)
}

fn give(pool: &Pool, block: *mut u8) -> Outcome<*mut u8> {
    // SAFETY: the simulator checks later accesses.
    unsafe { pool.free_pointer(block) }?;
    Ok(block)
}

/// Frees a block of `home` while `user` has work on it, of which the pool is told nothing.
fn free_under(pool: &Pool, home: &Foreign, user: &Foreign, captures: Captures) -> Outcome<*mut u8> {
    let block = take(pool, home.handle(), LEN, captures)?;
    home.driver().synchronize()?;
    write(user.handle(), block, LEN)?;
    give(pool, block)
}

#[test]
fn memory_that_an_unseen_stream_uses_goes_to_no_other_stream_and_is_not_unmapped() -> Outcome {
    for captures in BOTH {
        on_each(|sim, pool| {
            let (home, unseen, third) = (Foreign::new()?, Foreign::new()?, Foreign::new()?);
            let block = free_under(pool, &home, &unseen, captures)?;
            assert_ne!(give(pool, take(pool, third.handle(), LEN, captures)?)?, block);
            assert_ne!(scratch(&pool.stream()?.builder(), LEN)?, block.addr());
            assert_eq!((sim.calls("cuStreamWaitEvent"), trimmed(pool)), (0, 0));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn stitched_memory_keeps_its_own_addresses_for_an_unseen_stream() -> Outcome {
    on(stalled(), |_, pool| {
        let (home, unseen, captures) = (Foreign::new()?, Foreign::new()?, Captures::Announced);
        let mut kept = Vec::new();
        for _ in 0..4 {
            let block = take(pool, home.handle(), LEN, captures)?;
            kept.push(take(pool, home.handle(), LEN, captures)?);
            unseen.driver().wait_for(home.driver())?;
            write(unseen.handle(), block, LEN)?;
            give(pool, block)?;
            // SAFETY: the simulator checks the handle.
            kept.push(unsafe { pool.allocate_pointer(3 * LEN, home.handle(), captures) }?);
            home.driver().wait_for(unseen.driver())?;
        }
        assert!(pool.stats().moves > 0);
        kept.into_iter().try_for_each(|block| give(pool, block).map(drop))
    })
}

#[test]
fn memory_changes_streams_once_the_device_has_caught_up() -> Outcome {
    on(Config { schedule: Schedule::Eager, ..stalled() }, |sim, pool| {
        let streams = [(); 8].map(|()| Foreign::new().unwrap());
        for stream in &streams {
            give(pool, take(pool, stream.handle(), LEN, Captures::Announced)?)?;
        }
        assert_eq!((pool.stats().peak, sim.stats().host_waits), (LEN, 0));
        Ok(())
    })
}

#[test]
fn a_stream_that_is_held_for_good_holds_up_nothing_else() -> Outcome {
    on(Config { schedule: Schedule::Eager, ..stalled() }, |sim, pool| {
        let (receive, streams) = (Foreign::new()?, [Foreign::new()?, Foreign::new()?]);
        sim.hold(receive.handle());
        let buffer = take(pool, receive.handle(), LEN, Captures::Announced)?;
        for round in 1..40 {
            let stream = &streams[round % 2];
            give(pool, take(pool, stream.handle(), round * MIB, Captures::Announced)?)?;
            assert!(stream.driver().is_idle()?);
        }
        assert!(sim.stats().host_waits == 0 && sim.stats().events < 20, "{:?}", sim.stats());
        give(pool, buffer).map(drop)
    })
}

#[test]
fn growth_a_shortage_and_a_trim_leave_another_threads_capture_intact() -> Outcome {
    for captures in BOTH {
        on(Config { capacity: 4 * LEN as u64, ..stalled() }, |_, pool| {
            let capturing = Foreign::new()?;
            let work = || -> Outcome {
                let (home, unseen, third) = (Foreign::new()?, Foreign::new()?, Foreign::new()?);
                free_under(pool, &home, &unseen, captures)?;
                give(pool, take(pool, third.handle(), LEN, captures)?)?;
                give(pool, take(pool, ptr::null_mut(), 3 * LEN, captures)?)?;
                assert_eq!(trimmed(pool), 0);
                Ok(())
            };
            if captures == Captures::Announced {
                pool.announce_capture();
            }
            capturing.driver().begin_capture(CaptureMode::Global)?;
            thread::scope(|scope| _ = scope.spawn(|| work().unwrap()));
            capturing.driver().end_capture()?;
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn the_device_is_not_asked_during_a_capture_that_was_seen_but_not_announced() -> Outcome {
    on_each(|sim, pool| {
        let (capturing, captures) = (Foreign::new()?, Captures::Announced);
        capturing.driver().begin_capture(CaptureMode::Global)?;
        for stream in [&capturing, &Foreign::new()?, &Foreign::new()?] {
            give(pool, take(pool, stream.handle(), LEN, captures)?)?;
        }
        assert_eq!(sim.calls("cuCtxRecordEvent"), 0);
        capturing.driver().end_capture()?;
        Ok(())
    })
}

#[test]
fn a_live_graph_does_not_keep_other_memory_from_a_trim() -> Outcome {
    on_each(|_, pool| {
        let (stream, unseen) = (Foreign::new()?, Foreign::new()?);
        stream.driver().begin_capture(CaptureMode::Global)?;
        give(pool, take(pool, stream.handle(), LEN, Captures::Unannounced)?)?;
        let _graph = stream.driver().end_capture()?;
        free_under(pool, &stream, &unseen, Captures::Unannounced)?;
        assert_eq!(trimmed(pool), LEN);
        Ok(())
    })
}

#[test]
fn a_graphs_block_that_an_unseen_stream_uses_outlasts_the_graph() -> Outcome {
    on_each(|sim, pool| {
        let (stream, unseen) = (Foreign::new()?, Foreign::new()?);
        stream.driver().begin_capture(CaptureMode::Global)?;
        let output = take(pool, stream.handle(), LEN, Captures::Unannounced)?;
        drop(stream.driver().end_capture()?);
        write(unseen.handle(), output, LEN)?;
        give(pool, output)?;
        sim.complete();
        assert_ne!(scratch(&pool.stream()?.builder(), LEN)?, output.addr());
        assert_eq!(trimmed(pool), 0);
        Ok(())
    })
}

#[test]
fn the_device_is_asked_no_more_once_that_has_failed() -> Outcome {
    on(Config { schedule: Schedule::Eager, ..stalled() }, |sim, pool| {
        sim.fail(Failure::of("cuCtxRecordEvent"));
        let streams = [(); 4].map(|()| Foreign::new().unwrap());
        for stream in &streams {
            give(pool, take(pool, stream.handle(), LEN, Captures::Announced)?)?;
        }
        assert!(pool.stats().peak >= 4 * LEN && sim.calls("cuCtxRecordEvent") == 1);
        Ok(())
    })
}

#[test]
fn a_free_calls_no_stream_and_a_reuse_only_asks_about_a_capture() -> Outcome {
    on_each(|sim, pool| {
        let side = Foreign::new()?;
        for (stream, queries) in [(ptr::null_mut(), 0), (side.handle(), 1)] {
            let first = give(pool, take(pool, stream, LEN, Captures::Announced)?)?;
            let calls = || sim.stats().calls - sim.calls("cuCtxGetCurrent,cuCtxPush*,cuCtxPop*");
            let before = calls();
            // SAFETY: the simulator checks the handle.
            let again = unsafe { pool.allocate_pointer(LEN, stream, Captures::Announced) }?;
            assert_eq!((give(pool, again)?, calls()), (first, before + queries));
        }
        let block = take(pool, side.handle(), LEN, Captures::Announced)?;
        drop(side);
        give(pool, block).map(drop)
    })
}

#[test]
fn more_blocks_than_the_directory_has_slots_are_all_found() -> Outcome {
    on(stalled(), |_, pool| {
        // SAFETY: null is the default stream.
        let make =
            |size| unsafe { pool.allocate_pointer(size, ptr::null_mut(), Captures::Unannounced) };
        let blocks = (0..70_000).map(|nth| make(1 + nth % 512)).collect::<Result<Vec<_>, _>>()?;
        for (nth, block) in blocks.into_iter().enumerate() {
            assert_eq!(pool.request_of(block).map(|it| it.size), Some(1 + nth % 512));
            give(pool, block)?;
            assert!(give(pool, block).is_err());
        }
        assert_eq!(trimmed(pool), 0);
        Ok(())
    })
}

#[test]
fn the_simulator_sees_the_unseen_stream() -> Outcome {
    on(stalled(), |sim, pool| {
        let (home, unseen) = (Foreign::new()?, Foreign::new()?);
        free_under(pool, &home, &unseen, Captures::Unannounced)?;
        // This breaks the rule: the block's own stream has not been made to wait.
        give(pool, take(pool, home.handle(), LEN, Captures::Unannounced)?)?;
        assert_eq!(sim.take_violations()[0].kind, Kind::Race);
        Ok(())
    })
}

#[test]
fn an_exported_block_is_the_same_memory_where_it_is_imported() -> Outcome {
    on(stalled(), |sim, pool| {
        let (context, stream, captures) =
            (Context::open(0)?, ptr::null_mut(), Captures::Unannounced);
        let before = take(pool, stream, 3 * MIB, captures)?;
        let block = take(pool, stream, LEN, captures)?;
        let (mut handles, mut lead, mut offset) = (Vec::new(), None, 0);
        while let Some((range, descriptor)) = pool.export(block, offset)? {
            handles.push(context.import(descriptor.as_fd(), (range.end - range.start) as usize)?);
            lead.get_or_insert_with(|| block.addr() - range.start as usize);
            offset = range.end as usize - block.addr();
        }
        assert_eq!((handles.len(), lead), (5, Some(MIB)));
        let imported = Imported::map(context, handles)?;
        // SAFETY: the write is on the block's own stream.
        unsafe { StreamRef::legacy(context).fill(imported.start().add(MIB), LEN, 9) }?;
        drop(imported);
        let byte = |offset: usize| sim.peek((block.addr() - 1 + offset) as u64, 1)[0];
        assert_eq!([byte(0), byte(1), byte(LEN)], [1, 9, 9]);
        assert!(pool.export(give(pool, block)?, 0).is_err());
        give(pool, before).map(drop)
    })
}

#[test]
fn memory_that_a_peer_may_be_using_stays_with_its_stream() -> Outcome {
    on(Config { schedule: Schedule::Eager, ..stalled() }, |_, pool| {
        let (home, other, peer) =
            (Foreign::new()?, Foreign::new()?, StreamRef::legacy(Context::open(1)?));
        pool.grant_access(1)?;
        let block = take(pool, home.handle(), LEN, Captures::Announced)?;
        peer.wait_for(home.driver())?;
        // SAFETY: the write follows the block's own stream.
        unsafe { peer.fill(Address(block.addr() as u64), LEN, 2) }?;
        give(pool, block)?;
        assert_ne!(give(pool, take(pool, other.handle(), LEN, Captures::Announced)?)?, block);
        Ok(peer.synchronize()?)
    })
}

#[test]
fn a_trim_waits_for_a_peer_that_may_be_using_the_memory() -> Outcome {
    on_each(|_, pool| {
        let (home, peer) = (Foreign::new()?, StreamRef::legacy(Context::open(1)?));
        pool.grant_access(1)?;
        let block = take(pool, home.handle(), LEN, Captures::Unannounced)?;
        peer.wait_for(home.driver())?;
        // SAFETY: the write follows the block's own stream.
        unsafe { peer.fill(Address(block.addr() as u64), LEN, 2) }?;
        give(pool, block)?;
        assert_eq!((trimmed(pool), peer.is_idle()?), (0, true));
        Ok(())
    })
}

#[test]
fn a_surplus_stitch_that_a_peer_may_be_using_stays_mapped() -> Outcome {
    on(Config { schedule: Schedule::Eager, capacity: 1 << 30, ..stalled() }, |sim, pool| {
        let peer = StreamRef::legacy(Context::open(1)?);
        pool.grant_access(1)?;
        // SAFETY: null is the default stream.
        let make =
            |len| unsafe { pool.allocate_pointer(len, ptr::null_mut(), Captures::Announced) };
        let blocks = (0..200).map(|_| make(2 * MIB)).collect::<Result<Vec<_>, _>>()?;
        blocks.iter().step_by(2).try_for_each(|&gap| give(pool, gap).map(drop))?;
        // Stitches of all these sizes take more than three quarters of the 5 GiB of addresses that there are.
        for len in (75..=100).map(|handles| handles * 2 * MIB) {
            let block = make(len)?;
            // SAFETY: all work is on the peer's stream.
            unsafe { peer.fill(Address(block.addr() as u64), len, 2) }?;
            give(pool, block)?;
        }
        assert_eq!(sim.calls("cuMemUnmap"), 0);
        blocks.iter().skip(1).step_by(2).try_for_each(|&kept| give(pool, kept).map(drop))
    })
}

/// Destroys `old` with its work pending, and returns a new stream that has its handle.
fn successor(old: Foreign) -> Outcome<Foreign> {
    let handle = old.handle();
    drop(old);
    let new = Foreign::new()?;
    assert_eq!(new.handle(), handle);
    Ok(new)
}

#[test]
fn a_stream_whose_first_block_was_captured_still_follows_its_handles_last_holder() -> Outcome {
    on_each(|_, pool| {
        let old = Foreign::new()?;
        let first = scratch_raw(pool, old.handle(), LEN)?;
        let new = successor(old)?;
        new.driver().begin_capture(CaptureMode::Global)?;
        let captured = allocate(pool, new.handle(), LEN)?;
        drop(new.driver().end_capture()?);
        free(pool, captured)?;
        assert_eq!(scratch_raw(pool, new.handle(), LEN)?, first);
        Ok(())
    })
}

#[test]
fn a_block_that_is_freed_in_a_capture_outlasts_its_streams_earlier_work() -> Outcome {
    on_each(|sim, pool| {
        let old = Foreign::new()?;
        let block = allocate(pool, old.handle(), LEN)?;
        old.driver().begin_capture(CaptureMode::Global)?;
        free(pool, block)?;
        drop(old.driver().end_capture()?);
        sim.complete();
        let new = successor(old)?;
        assert_ne!(scratch_raw(pool, new.handle(), LEN)?, block);
        assert_eq!(trimmed(pool), 0);
        Ok(())
    })
}

#[test]
fn a_regions_trim_on_a_full_device_leaves_an_announced_capture_intact() -> Outcome {
    on(Config { capacity: LEN as u64, ..stalled() }, |_, pool| {
        let capturing = Foreign::new()?;
        let before = pool.region("before")?;
        pool.announce_capture();
        for region in [before, pool.region("meanwhile")?] {
            give(pool, take(region, ptr::null_mut(), LEN, Captures::Announced)?)?;
            capturing.driver().begin_capture(CaptureMode::Global)?;
            assert_eq!(region.trim(), 0);
            capturing.driver().end_capture()?;
            pool.announce_capture_end();
            assert_eq!(region.trim(), LEN);
            pool.announce_capture();
        }
        Ok(())
    })
}

/// Every program here is correct on PyTorch's allocator, so the simulator must see no race.
#[test]
fn random_programs_that_keep_the_rule_never_race() -> Outcome {
    const CAPACITY: usize = 128 * MIB;
    for seed in 0..48 {
        let schedule = [Schedule::Random, Schedule::Lag(6), Schedule::Manual][seed as usize % 3];
        let config =
            Config { schedule, seed, capacity: CAPACITY as u64, vmm: seed % 8 != 7, ..stalled() };
        on(config, |sim, pool| {
            let streams = [(); 4].map(|()| Foreign::new().unwrap());
            let (captures, mut random) =
                (BOTH[usize::from(seed % 4 != 0)], fastrand::Rng::with_seed(seed));
            // The readers that each stream has yet to wait for. It does so only before its next write.
            let mut owed = [(); 4].map(|()| Vec::<Event>::new());
            let mut live = Vec::new();
            for _ in 0..400 {
                sim.tick();
                match random.u8(..32) {
                    0 => _ = pool.trim(),
                    1 => sim.complete(),
                    2..17 if live.len() < 10 => {
                        let (home, most) = (random.usize(..3), 1 << random.u8(18..25));
                        let len = random.usize(1..most);
                        owed[home]
                            .drain(..)
                            .try_for_each(|read| streams[home].driver().wait(&read))?;
                        live.push((take(pool, streams[home].handle(), len, captures)?, home, len));
                    }
                    _ if live.is_empty() => {}
                    _ => {
                        let (block, home, len) = live.swap_remove(random.usize(..live.len()));
                        let user = streams[random.usize(..4)].driver();
                        user.wait_for(streams[home].driver())?;
                        write(user.handle(), block, len)?;
                        if random.bool() {
                            // SAFETY: the stream outlives the block.
                            unsafe { pool.record_pointer(block, user.handle(), None) }?;
                        } else {
                            owed[home].push(Event::new(user.context())?);
                            owed[home].last().unwrap().record(user)?;
                        }
                        give(pool, block)?;
                    }
                }
                pool.check();
            }
            assert!(pool.stats().peak > 16 * MIB);
            live.into_iter().try_for_each(|(block, ..)| give(pool, block).map(drop))
        })?;
    }
    Ok(())
}

#[test]
fn a_stitched_block_is_exported_in_its_own_order() -> Outcome {
    on(stalled(), |sim, pool| {
        let (context, stream, captures) =
            (Context::open(0)?, ptr::null_mut(), Captures::Unannounced);
        let (gap, kept) = (take(pool, stream, LEN, captures)?, take(pool, stream, LEN, captures)?);
        give(pool, gap)?;
        let (block, mut handles) = (take(pool, stream, 2 * LEN, captures)?, Vec::new());
        while let Some((range, descriptor)) = pool.export(block, handles.len() * 2 * MIB)? {
            assert_eq!(range.start as usize, block.addr() + handles.len() * 2 * MIB);
            handles.push(context.import(descriptor.as_fd(), 2 * MIB)?);
        }
        let imported = Imported::map(context, handles)?;
        // SAFETY: the write is on the block's own stream.
        unsafe { StreamRef::legacy(context).fill(imported.start().add(LEN), LEN, 9) }?;
        drop(imported);
        let byte = |offset: usize| sim.peek((block.addr() + offset) as u64, 1)[0];
        assert_eq!(
            (pool.stats().moves, [byte(LEN - 1), byte(LEN), byte(2 * LEN - 1)]),
            (8, [1, 9, 9])
        );
        [block, kept].into_iter().try_for_each(|block| give(pool, block).map(drop))
    })
}
