//! The pinned pool, and its buffer.

use std::ffi::c_void;
use std::sync::Arc;

use cuda_sim::{Config, Failure, Sim};
use cudarc::driver::sys::{self, CUgraphInstantiate_flags as Flags, CUstreamCaptureMode as Mode};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use tensalloc::Storage;
use tensalloc::cuda::{DriverError, DriverErrorKind, PinnedBuffer, PinnedPool};
use tensalloc::host::Cache;
use tensalloc::storage::{Builder, Error, Stream};

use crate::support::{MIB, Outcome, allocator, alone, cudarc_stream, stalled};

fn builder(pool: &PinnedPool) -> Builder {
    Storage::builder().allocator(allocator(pool))
}

/// Queues a copy of `from`, which nothing tracks but the test.
fn upload(stream: &Arc<CudaStream>, from: &Storage) -> Outcome<CudaSlice<u8>> {
    Ok(stream.clone_htod(from.as_slice::<u8>()?)?)
}

/// A new block, which the simulator is told that the host writes.
fn written(sim: &Sim, builder: &Builder, len: usize) -> Result<Storage, Error> {
    let storage = builder.filled(len, 0xEE)?;
    sim.host_access(storage.as_ptr(), len, true);
    Ok(storage)
}

#[test]
fn a_block_is_reused_only_after_its_copy_however_the_stream_is_named() -> Outcome {
    for (raw, recorded) in [(false, false), (false, true), (true, false), (true, true)] {
        let sim = stalled();
        let (pool, cudarc) = (PinnedPool::new(0)?, cudarc_stream(0)?);
        let stream = match raw {
            // SAFETY: `cudarc` outlives it.
            true => unsafe { Stream::from_raw(cudarc.cu_stream().cast()) },
            false => Stream::new(cudarc.clone()),
        };
        let made_on = if recorded { Stream::DEFAULT } else { stream.clone() };
        let first = builder(&pool).stream(made_on).filled(4096, 1)?;
        if recorded {
            first.record_use(&stream)?;
        }
        let (address, copy) = (first.as_ptr(), upload(&cudarc, &first)?);
        let waits = sim.stats().host_waits;
        drop(first);

        let second = written(&sim, &builder(&pool), 4096)?;
        assert_ne!(second.as_ptr(), address);
        assert_eq!(sim.stats().host_waits, waits);
        assert_eq!(cudarc.clone_dtoh(&copy)?, [1; 4096]);
        drop(second);
        assert_eq!(written(&sim, &builder(&pool), 2 * MIB)?.as_ptr(), address);
        assert_eq!(sim.calls("cuMemHostRegister"), 1);
    }
    Ok(())
}

#[test]
fn a_cache_reuses_no_block_before_the_copy_on_its_own_stream() -> Outcome {
    for on_default in [false, true] {
        let sim = stalled();
        let (cache, other) = (Cache::new(allocator(&PinnedPool::new(0)?), MIB), cudarc_stream(0)?);
        let (cudarc, stream) = match on_default {
            true => (other.context().default_stream(), Stream::DEFAULT),
            false => (other.clone(), Stream::new(other)),
        };
        let builder = Storage::builder().allocator(cache.clone()).stream(stream);
        let first = builder.filled(4096, 1)?;
        let copy = upload(&cudarc, &first)?;
        drop(first);
        let held = cache.cached();

        let _second = written(&sim, &builder, 4096)?;
        assert_eq!(cudarc.clone_dtoh(&copy)?, [1; 4096]);
        assert_eq!((held, cache.cached()), (if on_default { 4096 } else { 0 }, 0));
    }
    Ok(())
}

#[test]
fn a_raw_stream_may_be_destroyed_once_its_block_is_freed() -> Outcome {
    let sim = stalled();
    let (pool, cudarc) = (PinnedPool::new(0)?, cudarc_stream(0)?);
    // SAFETY: the storage goes before the stream.
    let stream = unsafe { Stream::from_raw(cudarc.cu_stream().cast()) };
    let block = builder(&pool).stream(stream).zeroed(2 * MIB)?;
    let (address, copy) = (block.as_ptr(), upload(&cudarc, &block)?);
    drop((block, copy, cudarc));
    assert_ne!(written(&sim, &builder(&pool), 2 * MIB)?.as_ptr(), address);
    assert_eq!(pool.trim(), 4 * MIB);
    Ok(())
}

#[test]
fn a_trim_leaves_intact_the_capture_that_a_block_was_freed_in() -> Outcome {
    let _sim = stalled();
    let (pool, cudarc) = (PinnedPool::new(0)?, cudarc_stream(0)?);
    // SAFETY: the storage goes before the stream.
    let stream = unsafe { Stream::from_raw(cudarc.cu_stream().cast()) };
    let block = builder(&pool).stream(stream).zeroed(2 * MIB)?;
    let _copy = upload(&cudarc, &block)?;
    cudarc.begin_capture(Mode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    drop(block);
    assert_eq!(pool.trim(), 2 * MIB);
    let flags = Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    assert!(cudarc.end_capture(flags)?.is_some());
    Ok(())
}

#[test]
fn a_trim_waits_for_the_copy_of_a_block_that_has_just_been_freed() -> Outcome {
    let _sim = stalled();
    let (pool, stream) = (PinnedPool::new(0)?, cudarc_stream(0)?);
    let block = builder(&pool).stream(Stream::new(stream.clone())).zeroed(2 * MIB)?;
    let _copy = upload(&stream, &block)?;
    drop(block);
    assert_eq!(pool.trim(), 2 * MIB);
    Ok(())
}

#[test]
fn the_host_waits_as_a_block_enters_a_capture_and_no_stream_outside_may_follow() -> Outcome {
    let sim = stalled();
    let (pool, outside, capturing) = (PinnedPool::new(0)?, cudarc_stream(0)?, cudarc_stream(0)?);
    let block = builder(&pool).stream(Stream::new(outside.clone())).zeroed(64)?;
    let _copy = upload(&outside, &block)?;
    capturing.begin_capture(Mode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    block.record_use(&Stream::new(capturing.clone()))?;
    // This races unless the copy is known to be complete.
    sim.host_access(block.as_ptr(), 64, true);
    assert!(matches!(block.record_use(block.stream()), Err(Error::Unsupported(_))));
    let flags = Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    assert!(capturing.end_capture(flags)?.is_some());
    Ok(())
}

#[test]
fn a_second_stream_follows_the_first_even_on_another_device() -> Outcome {
    let _sim = stalled();
    let (pool, near, far) = (PinnedPool::new(0)?, cudarc_stream(0)?, cudarc_stream(1)?);
    let mut block = builder(&pool).zeroed(16)?;
    let source = near.clone_htod(&[7u8; 16])?;
    block.record_use(&Stream::new(near.clone()))?;
    near.memcpy_dtoh(&source, block.as_mut_slice::<u8>()?)?;
    block.record_use(&Stream::new(far.clone()))?;
    assert_eq!(far.clone_dtoh(&upload(&far, &block)?)?, [7; 16]);

    // SAFETY: `far` outlives it.
    let misplaced = unsafe { Stream::from_raw(far.cu_stream().cast()) };
    assert!(matches!(block.record_use(&misplaced), Err(Error::Unsupported(_))));
    Ok(())
}

#[test]
fn blocks_are_aligned_disjoint_and_each_within_one_registration() -> Outcome {
    let sim = Sim::new(Config::default());
    let (pool, stream) = (PinnedPool::new(0)?, cudarc_stream(0)?);
    let (mut random, mut live) = (fastrand::Rng::with_seed(1), Vec::new());
    for byte in 0..150 {
        let (most, align) = (2 << random.u32(..21), 1 << random.u32(..23));
        let builder = builder(&pool).align(align).stream(Stream::new(stream.clone()));
        let block = builder.filled(random.usize(1..most), byte)?;
        sim.host_access(block.as_ptr(), block.len(), true);
        assert_eq!(block.as_ptr().addr() % align, 0);
        upload(&stream, &block)?;
        live.push((block, byte));
        if live.len() > 8 {
            let (block, byte) = live.swap_remove(random.usize(..8));
            assert!(block.as_slice::<u8>()? == vec![byte; block.len()]);
        }
    }
    assert_eq!(pool.usage().live, live.iter().map(|(block, _)| block.len()).sum());
    assert_eq!((pool.usage().live + pool.usage().cached) as u64, sim.stats().pinned_bytes);
    assert!(sim.calls("cuMemHostRegister") < 15 && sim.calls("cuMemHostUnregister") == 0);
    drop((live, pool));
    assert_eq!(sim.stats().pinned_bytes, 0);
    Ok(())
}

#[test]
fn at_the_limit_a_request_waits_then_repins_then_fails() -> Outcome {
    let sim = stalled();
    let (pool, stream) = (PinnedPool::new(0)?, cudarc_stream(0)?);
    pool.set_limit(Some(4 * MIB));
    let builder = builder(&pool).stream(Stream::new(stream.clone()));
    let (first, second) = (builder.zeroed(2 * MIB)?, builder.zeroed(2 * MIB)?);
    let Err(Error::OutOfMemory(full)) = builder.zeroed(1) else { panic!("past the limit") };
    assert_eq!((full.requested, full.usage.live, full.usage.cached), (1, 4 * MIB, 0));
    assert!(full.to_string().starts_with("out of memory on cpu (pinned): asked for 1 B"), "{full}");
    assert_eq!(full.limit(), Some(4 * MIB));

    upload(&stream, &first)?;
    drop(first);
    drop((written(&sim, &builder, 2 * MIB)?, second));
    assert_eq!(sim.calls("cuMemHostUnregister"), 0);
    written(&sim, &builder, 4 * MIB)?;
    assert_eq!((sim.calls("cuMemHostUnregister"), sim.stats().pinned_bytes), (2, 4 << 20));

    pool.set_limit(None);
    let absurd = [builder.zeroed(isize::MAX as usize - 63), builder.align(1 << 62).zeroed(1)];
    assert!(absurd.iter().all(|result| matches!(result, Err(Error::OutOfMemory(_)))));
    Ok(())
}

#[test]
fn a_captured_block_is_kept_for_the_graph_and_the_capture_survives() -> Outcome {
    let sim = stalled();
    let (pool, stream) = (PinnedPool::new(0)?, cudarc_stream(0)?);
    // SAFETY: there is one stream, and the events would break the capture.
    unsafe { stream.context().disable_event_tracking() };
    let mut target = stream.alloc_zeros::<u8>(2 * MIB)?;
    let earlier = builder(&pool).stream(Stream::new(stream.clone())).zeroed(2 * MIB)?;
    upload(&stream, &earlier)?;

    stream.begin_capture(Mode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    drop(earlier);
    let mut captured = PinnedBuffer::from_slice(&pool, &vec![5u8; 2 * MIB])?;
    let address = captured.as_cells()?[0].as_ptr();
    stream.memcpy_htod(&captured, &mut target)?;
    drop(captured);
    let flags = Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.ok_or("no graph")?;

    pool.trim();
    assert_ne!(written(&sim, &builder(&pool), 2 * MIB)?.as_ptr(), address);
    graph.launch()?;
    assert!(stream.clone_dtoh(&target)? == vec![5; 2 * MIB]);
    drop(graph);
    sim.complete();
    pool.trim();
    assert_eq!(sim.stats().pinned_bytes, 0);
    Ok(())
}

#[test]
fn a_host_callback_may_free_a_block() -> Outcome {
    unsafe extern "C" fn free(storage: *mut c_void) {
        // SAFETY: the box below.
        drop(unsafe { Box::from_raw(storage.cast::<Storage>()) });
    }

    let sim = stalled();
    let (pool, stream) = (PinnedPool::new(0)?, cudarc_stream(0)?);
    let block = builder(&pool).stream(Stream::new(stream.clone())).zeroed(64)?;
    let address = block.as_ptr();
    upload(&stream, &block)?;
    let block = Box::into_raw(Box::new(block)).cast();
    // SAFETY: the function takes the box, once.
    unsafe { sys::cuLaunchHostFunc(stream.cu_stream(), Some(free), block) }.result()?;
    stream.synchronize()?;
    assert_eq!(written(&sim, &builder(&pool), 64)?.as_ptr(), address);
    Ok(())
}

#[test]
fn a_forked_child_keeps_its_bytes_and_makes_no_driver_call() -> Outcome {
    alone(
        |_| (),
        || {
            let _sim = stalled();
            let (pool, stream) = (PinnedPool::new(0)?, cudarc_stream(0)?);
            let block = builder(&pool).filled(64, 3)?;
            let buffer = PinnedBuffer::<u8>::zeroed(&pool, 64)?;
            let _copy = stream.clone_htod(&buffer)?;
            // SAFETY: the child leaves by `_exit`.
            unsafe {
                let (child, mut status) = (libc::fork(), -1);
                if child == 0 {
                    let refusal = builder(&pool).zeroed(1).err();
                    let kind = refusal.as_ref().and_then(DriverError::of).map(DriverError::kind);
                    let intact = block.as_slice::<u8>().is_ok_and(|bytes| bytes == [3; 64]);
                    drop((block, buffer, pool));
                    libc::_exit((!intact || kind != Some(DriverErrorKind::Forked)).into());
                }
                assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
            }
            Ok(())
        },
    )
}

#[test]
fn a_buffer_waits_for_its_copies_only_when_the_host_looks() -> Outcome {
    let sim = stalled();
    let pool = PinnedPool::new(0)?;
    // On the first and the last, cudarc records no events of its own accord.
    let plain = CudaContext::new(0)?;
    for stream in [plain.default_stream(), cudarc_stream(0)?, plain.per_thread_stream()] {
        let other = cudarc_stream(0)?;
        let mut buffer = PinnedBuffer::from_slice(&pool, &[1u32, 2, 3])?;
        let (nines, waits) = (other.clone_htod(&[9u32; 3])?, sim.stats().host_waits);
        let before = stream.clone_htod(&buffer)?;
        other.memcpy_dtoh(&nines, &mut buffer)?;
        let after = stream.clone_htod(&buffer)?;
        assert_eq!(sim.stats().host_waits, waits);

        assert_eq!(buffer.to_vec()?, [9; 3]);
        let elements = buffer.as_cells()?;
        sim.host_access(elements.as_ptr(), 12, true);
        elements.iter().for_each(|element| element.set(4));
        let last = stream.clone_htod(&buffer)?;
        drop(buffer);
        written(&sim, &builder(&pool), 12)?;
        for (copy, expected) in [(before, [1, 2, 3]), (after, [9; 3]), (last, [4; 3])] {
            assert_eq!(stream.clone_dtoh(&copy)?, expected);
        }
    }
    assert!(PinnedBuffer::<u32>::zeroed(&pool, 0)?.to_vec()?.is_empty());
    Ok(())
}

#[test]
fn whichever_call_fails_no_block_is_reused_early_or_lost() -> Outcome {
    for nth in 1.. {
        let sim = stalled();
        let (pool, stream) = (PinnedPool::new(0)?, cudarc_stream(0)?);
        let mut target = stream.alloc_zeros::<u8>(64)?;
        // SAFETY: `stream` outlives it.
        let raw = unsafe { Stream::from_raw(stream.cu_stream().cast()) };
        // The first use of a buffer makes calls that no later one does.
        stream.memcpy_htod(&PinnedBuffer::<u8>::zeroed(&pool, 64)?, &mut target)?;
        pool.trim();
        sim.fail(Failure::any().except("cuCtxPopCurrent,cuThreadExchange*").nth(nth));
        for named in [Stream::new(stream.clone()), raw] {
            if let Ok(block) = written(&sim, &builder(&pool).stream(named), 64) {
                let _ = stream.memcpy_htod(block.as_slice::<u8>()?, &mut target);
            }
        }
        if let Ok(buffer) = PinnedBuffer::<u8>::zeroed(&pool, 64) {
            let _ = stream.memcpy_htod(&buffer, &mut target);
        }
        let _ = written(&sim, &builder(&pool), 2 * MIB);
        pool.trim();
        sim.stop_failing();
        pool.trim();
        assert_eq!((pool.usage().live, sim.stats().pinned_bytes), (0, 0), "call {nth}");
        if sim.stats().injected == 0 {
            assert!(nth > 40);
            break;
        }
    }
    Ok(())
}

#[test]
fn a_lower_limit_unpins_idle_memory() -> Outcome {
    let sim = stalled();
    let pool = PinnedPool::new(0)?;
    drop(PinnedBuffer::<u8>::zeroed(&pool, 4 * MIB)?);
    pool.set_limit(Some(4 * MIB));
    assert_eq!(sim.stats().pinned_bytes, 4 << 20);
    pool.set_limit(Some(2 * MIB));
    assert_eq!(sim.stats().pinned_bytes, 0);
    Ok(())
}

#[test]
fn no_copy_runs_after_a_wait_that_failed() -> Outcome {
    let sim = stalled();
    let (pool, stream) = (PinnedPool::new(0)?, cudarc_stream(0)?);
    let block = builder(&pool).stream(Stream::new(stream.clone())).zeroed(64)?;
    let _copy = upload(&stream, &block)?;
    sim.fail(Failure::of("cuStreamSynchronize").nth(1));
    assert!(allocator(&pool).synchronize(block.stream()).is_err());
    sim.host_access(block.as_ptr(), 64, true);
    sim.assert_clean();
    Ok(())
}

#[test]
fn a_small_block_leaves_a_large_idle_mapping_alone_until_memory_is_short() -> Outcome {
    let _sim = Sim::new(Config::default());
    let pool = PinnedPool::new(0)?;
    drop(builder(&pool).zeroed(128 * MIB)?);
    let small = builder(&pool).zeroed(64)?;
    assert_eq!(pool.trim(), 128 * MIB);
    drop(small);
    pool.trim();

    pool.set_limit(Some(128 * MIB));
    let _held = builder(&pool).zeroed(127 * MIB)?;
    builder(&pool).zeroed(64)?;
    Ok(())
}
