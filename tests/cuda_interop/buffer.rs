//! The typed buffer in cudarc's copies and launches.

use std::ptr::NonNull;
use std::sync::Arc;
use std::thread;

use cuda_sim::{Config, Failure, Kind, Sim};
use cudarc::driver::sys::{CUgraphInstantiate_flags as Flags, CUstreamCaptureMode as Mode};
use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DeviceSlice};
use tensalloc::cuda::{Buffer, PinnedBuffer, PinnedPool, Pool, PoolStream};
use tensalloc::storage::{Access, Error, Stream};
use tensalloc::{Device, Storage};

use crate::support::{Kernels, MIB, Outcome, cudarc_stream, download, lent, stalled};

/// One stream of each sort that a buffer can meet. The first two are the pool's.
fn every_sort(pool: &Pool) -> Outcome<([PoolStream; 2], Vec<Arc<CudaStream>>)> {
    let (own, plain) = ([pool.stream()?, pool.stream()?], CudaContext::new(0)?);
    let streams = vec![
        lent(&own[0])?.clone(),
        lent(&own[1])?.clone(),
        // Its `PoolStream` is gone at once.
        lent(&pool.stream()?)?.clone(),
        cudarc_stream(0)?,
        plain.default_stream(),
        plain.per_thread_stream(),
    ];
    Ok((own, streams))
}

#[test]
fn it_goes_through_every_copy_whole_and_in_parts() -> Outcome {
    let _sim = Sim::new(Config::default());
    let own = Pool::new(0)?.stream()?;
    let stream = lent(&own)?;
    let mut buffer = Buffer::from_slice(&own, &[1.0f32, 2.0, 3.0, 4.0])?;
    assert_eq!((buffer.len(), buffer.num_bytes()), (4, 16));

    stream.memset_zeros(&mut buffer.part_mut(..1)?)?;
    stream.memcpy_htod(&[7.0], &mut buffer.part_mut(3..)?)?;
    let theirs = stream.clone_dtod(&buffer.part(2..=3)?)?;
    let mut other = Buffer::<f32>::zeroed(&own, 3)?;
    stream.memcpy_dtod(&theirs, &mut other)?;
    assert_eq!(stream.clone_dtoh(&buffer)?, [0.0, 2.0, 3.0, 7.0]);
    assert_eq!(stream.clone_dtoh(&other)?, [3.0, 7.0, 0.0]);

    assert!(matches!(buffer.part(2..5), Err(Error::OutOfBounds { start: 8, end: 20, len: 16 })));
    assert!(stream.clone_dtoh(&Buffer::<f32>::zeroed(&own, 0)?)?.is_empty());
    assert!(matches!(Buffer::<f32>::zeroed(&own, usize::MAX), Err(Error::InvalidLayout { .. })));
    let bytes = buffer.into_storage()?;
    for odd in [bytes.view(1..5)?, bytes.view(..6)?] {
        assert!(matches!(Buffer::<f32>::new(odd), Err(Error::ElementMismatch { .. })));
    }
    assert!(matches!(Buffer::<u8>::new(Storage::zeroed(1)?), Err(Error::Unsupported(_))));
    Ok(())
}

#[test]
fn a_kernel_writes_only_its_part() -> Outcome {
    let _sim = Sim::new(Config::default());
    let (own, kernels) = (Pool::new(0)?.stream()?, Kernels::load()?);
    let (stream, mut buffer) = (lent(&own)?, Buffer::<u32>::zeroed(&own, 4)?);
    kernels.fill_at(stream, buffer.part_mut(1..3)?.arg_mut(stream)?, 2, 9)?;
    assert_eq!(stream.clone_dtoh(&buffer)?, [0, 9, 9, 0]);
    Ok(())
}

/// Writes on one stream, reads on another, drops the buffer, and overwrites its successor.
fn hand_over(own: &PoolStream, writer: &CudaStream, reader: &CudaStream) -> Outcome<Buffer<u32>> {
    let kernels = Kernels::load()?;
    let (mut source, mut copy) = (Buffer::zeroed(own, 256)?, Buffer::zeroed(own, 256)?);
    kernels.fill(writer, &mut source, 1)?;
    kernels.copy(reader, &mut copy, &source)?;
    drop(source);
    kernels.fill(lent(own)?, &mut Buffer::zeroed(own, 256)?, 2)?;
    Ok(copy)
}

#[test]
fn it_may_be_dropped_while_any_two_streams_use_it_and_the_host_never_waits() -> Outcome {
    let sim = stalled();
    let (own, streams) = every_sort(&Pool::new(0)?)?;
    for (writer, reader) in streams.iter().flat_map(|a| streams.iter().map(move |b| (a, b))) {
        let waits = sim.stats().host_waits;
        let copy = hand_over(&own[0], writer, reader)?;
        assert_eq!(sim.stats().host_waits, waits);
        assert_eq!(lent(&own[0])?.clone_dtoh(&copy)?, [1; 256]);
    }
    Ok(())
}

#[test]
fn a_lent_stream_can_still_capture_it_after_another_is_lent() -> Outcome {
    let _sim = stalled();
    let (pool, kernels) = (Pool::new(0)?, Kernels::load()?);
    let (first, second) = (pool.stream()?, pool.stream()?);
    let (earlier, later) = (lent(&first)?, lent(&second)?);
    let mut buffer = Buffer::<u32>::zeroed(&second, 4)?;
    let (graph, filled) = first.capture(|| Ok(kernels.fill(earlier, &mut buffer, 7)))?;
    filled?;
    // SAFETY: all other work on the buffer is on this stream.
    unsafe { graph.launch(&second) }?;
    assert_eq!(later.clone_dtoh(&buffer)?, [7; 4]);
    Ok(())
}

#[test]
fn without_the_waits_the_simulator_sees_the_race() -> Outcome {
    let sim = stalled();
    let (own, visitor) = (Pool::new(0)?.stream()?, cudarc_stream(0)?);
    sim.fail(Failure::of("cuStreamWaitEvent").silently());
    hand_over(&own, lent(&own)?, &visitor)?;
    CudaContext::new(0)?.synchronize()?;
    assert!(sim.take_violations().iter().any(|violation| violation.kind == Kind::Race));
    Ok(())
}

#[test]
fn random_work_on_every_sort_of_stream_matches_a_model() -> Outcome {
    for seed in 0..20 {
        let _sim = Sim::new(Config { seed, ..Config::default() });
        let (pool, pinned, kernels) = (Pool::new(0)?, PinnedPool::new(0)?, Kernels::load()?);
        let (own, mut streams) = every_sort(&pool)?;
        let mut random = fastrand::Rng::with_seed(seed);
        let fresh = |home: Stream| -> Outcome<(Buffer<u32>, u32)> {
            Ok((Buffer::new(own[0].builder().stream(home).zeroed(64)?)?, 0))
        };
        let homes = [(*own[0]).clone(), Stream::DEFAULT, Stream::new(cudarc_stream(0)?)];
        let mut all = homes.iter().cloned().map(fresh).collect::<Outcome<Vec<_>>>()?;
        for value in 1..200 {
            random.shuffle(&mut all);
            let stream = streams[random.usize(..streams.len())].clone();
            let [(first, holds), (second, other), _] = &mut all[..] else { unreachable!() };
            match random.u8(..9) {
                0 => kernels.fill(&stream, first, value).map(|()| *holds = value)?,
                1 | 2 => kernels.copy(&stream, first, second).map(|()| *holds = *other)?,
                3 => assert_eq!(stream.clone_dtoh(first)?, [*holds; 16]),
                4 => assert_eq!(download(first.storage()?)?, holds.to_ne_bytes().repeat(16)),
                5 => (*first, *holds) = (Buffer::new(second.storage()?.clone())?, *other),
                6 => all[0] = fresh(homes[random.usize(..3)].clone())?,
                7 => {
                    stream.memcpy_htod(&PinnedBuffer::from_slice(&pinned, &[value; 16])?, first)?;
                    *holds = value;
                }
                _ => {
                    // The new stream gets the old one's handle.
                    drop((stream, streams.remove(3)));
                    streams.insert(3, streams[3].fork()?);
                }
            }
        }
    }
    Ok(())
}

#[test]
fn threads_read_one_buffer_on_streams_of_their_own() -> Outcome {
    let _sim = stalled();
    let (own, kernels) = (Pool::new(0)?.stream()?, Kernels::load()?);
    let weights = Buffer::from_slice(&own, &[3u32; 8])?;
    let context = CudaContext::new(0)?;
    let streams = [context.per_thread_stream(), context.per_thread_stream(), cudarc_stream(0)?];
    let read = |stream| {
        let mut copy = Buffer::zeroed(&own, 8).unwrap();
        (0..20).for_each(|_| kernels.copy(stream, &mut copy, &weights).unwrap());
        copy
    };
    let copies = thread::scope(|scope| {
        streams.each_ref().map(|it| scope.spawn(move || read(it))).map(|it| it.join().unwrap())
    });
    drop(weights);
    kernels.fill(lent(&own)?, &mut Buffer::zeroed(&own, 8)?, 4)?;
    for copy in copies {
        assert_eq!(lent(&own)?.clone_dtoh(&copy)?, [3; 8]);
    }
    Ok(())
}

#[test]
fn a_read_is_not_forgotten_when_its_handle_comes_to_name_another_stream() -> Outcome {
    let _sim = stalled();
    let (own, kernels) = (Pool::new(0)?.stream()?, Kernels::load()?);
    let (per_thread, parent) = (CudaContext::new(0)?.per_thread_stream(), cudarc_stream(0)?);
    for destroyed in [false, true] {
        let weights = Buffer::from_slice(&own, &[3u32; 8])?;
        let theirs = if destroyed { parent.fork()? } else { per_thread.clone() };
        // Into cudarc's own memory, which orders nothing with the pool's stream.
        let copy = if destroyed {
            let (handle, mut copy) = (theirs.cu_stream(), parent.alloc_zeros::<u32>(8)?);
            theirs.memcpy_dtod(&weights, &mut copy)?;
            drop(theirs);
            let next = parent.fork()?;
            assert_eq!(next.cu_stream(), handle);
            drop(weights.arg(&next)?);
            copy
        } else {
            let mut copy = parent.alloc_zeros::<u32>(8)?;
            parent.synchronize()?;
            let _ours = weights.arg(&per_thread)?;
            thread::scope(|scope| scope.spawn(|| theirs.memcpy_dtod(&weights, &mut copy)).join())
                .expect("the thread should not panic")?;
            copy
        };
        drop(weights);
        kernels.fill(lent(&own)?, &mut Buffer::zeroed(&own, 8)?, 4)?;
        parent.context().synchronize()?;
        assert_eq!(parent.clone_dtoh(&copy)?, [3; 8]);
    }
    Ok(())
}

#[test]
fn uses_on_its_own_stream_cost_no_event() -> Outcome {
    let sim = stalled();
    let (own, kernels) = (Pool::new(0)?.stream()?, Kernels::load()?);
    let (mut to, from) = (Buffer::zeroed(&own, 8)?, Buffer::zeroed(&own, 8)?);
    let before = sim.calls("cuEvent*,cuStreamWaitEvent");
    kernels.copy(lent(&own)?, &mut to, &from)?;
    assert_eq!(sim.calls("cuEvent*,cuStreamWaitEvent"), before);
    Ok(())
}

#[test]
fn the_source_of_a_copy_between_devices_is_not_freed_early() -> Outcome {
    let _sim = stalled();
    let (near, far) = (Pool::new(0)?.stream()?, Pool::new(1)?.stream()?);
    let (source, mut copy) = (Buffer::from_slice(&near, &[1u8; 64])?, Buffer::zeroed(&far, 64)?);
    lent(&far)?.memcpy_dtod(&source, &mut copy)?;
    drop(source);
    let _successor = Buffer::<u8>::zeroed(&near, 64)?;
    assert_eq!(lent(&far)?.clone_dtoh(&copy)?, [1; 64]);
    Ok(())
}

#[test]
fn a_write_copies_shared_bytes_and_says_so_if_it_cannot() -> Outcome {
    let _sim = Sim::new(Config::default());
    let pool = Pool::new(0)?;
    let (own, len) = (pool.stream()?, 64 * MIB);
    let (stream, shared) = (lent(&own)?, own.builder().filled(len, 1)?);
    let mut buffer = Buffer::<u8>::new(shared.clone())?;

    pool.set_limit(Some(len + len / 2));
    assert!(matches!(buffer.arg_mut(stream), Err(Error::OutOfMemory(_))));
    assert_eq!(cudarc::driver::DevicePtrMut::device_ptr_mut(&mut buffer, stream).0, 0);
    assert_eq!(stream.synchronize().unwrap_err().0 as u32, 2);

    pool.set_limit(None);
    stream.memset_zeros(&mut buffer.part_mut(..2)?)?;
    assert_eq!(stream.clone_dtoh(&buffer.part(..3)?)?, [0, 0, 1]);
    assert_eq!(download(&shared.view(..3)?)?, [1; 3]);
    Ok(())
}

#[test]
fn a_foreign_owner_outlives_the_work() -> Outcome {
    let _sim = stalled();
    let (theirs, own, kernels) = (cudarc_stream(0)?, Pool::new(0)?.stream()?, Kernels::load()?);
    let owner = theirs.clone_htod(&[6u32; 8])?;
    let start = NonNull::new(owner.device_ptr(&theirs).0 as *mut u8).ok_or("null")?;
    let builder = Storage::builder().device(Device::Cuda(0)).stream(Stream::new(theirs));
    // SAFETY: `owner` holds these bytes.
    let mut foreign = Buffer::new(unsafe { builder.foreign(start, 32, Access::Shared, owner) }?)?;
    let (stream, mut copy) = (lent(&own)?, Buffer::zeroed(&own, 8)?);
    kernels.fill_at(stream, foreign.arg_mut(stream)?, 1, 5)?;
    assert_eq!(foreign.storage()?.as_ptr(), start.as_ptr());
    kernels.copy(stream, &mut copy, &foreign)?;
    drop(foreign);
    assert_eq!(stream.clone_dtoh(&copy)?, [5, 6, 6, 6, 6, 6, 6, 6]);
    Ok(())
}

#[test]
fn a_graph_keeps_the_buffers_that_it_captured() -> Outcome {
    let sim = stalled();
    let (own, visitor, kernels) = (Pool::new(0)?.stream()?, cudarc_stream(0)?, Kernels::load()?);
    let (mut source, mut copy) = (Buffer::zeroed(&own, 8)?, Buffer::zeroed(&own, 8)?);
    kernels.fill(&visitor, &mut source, 8)?;
    let (graph, captured) = own.capture(|| Ok(kernels.copy(lent(&own)?, &mut copy, &source)))?;
    captured?;
    drop(source);
    let successor = Buffer::<u32>::zeroed(&own, 8)?;
    sim.expect_private(successor.storage()?.as_ptr() as u64, 32);
    // SAFETY: the graph uses only the pool's memory.
    unsafe { graph.launch(&own) }?;
    assert_eq!(lent(&own)?.clone_dtoh(&copy)?, [8; 8]);

    visitor.begin_capture(Mode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    assert!(matches!(copy.arg(&visitor), Err(Error::Unsupported(_))));
    visitor.end_capture(Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
    Ok(())
}

#[test]
fn whichever_call_fails_no_buffer_is_freed_early() -> Outcome {
    for nth in 1.. {
        let sim = stalled();
        let (own, writer, reader) = (Pool::new(0)?.stream()?, cudarc_stream(0)?, cudarc_stream(0)?);
        hand_over(&own, &writer, &reader)?;
        let spared = "cuCtxPopCurrent,cuThreadExchange*,cuModule*,cuDevicePrimaryCtxRelease";
        sim.fail(Failure::any().except(spared).nth(nth));
        let copy = hand_over(&own, &writer, &reader);
        sim.stop_failing();
        let _ = lent(&own)?.context().check_err();
        if let Ok(copy) = copy {
            assert_eq!(lent(&own)?.clone_dtoh(&copy)?, [1; 256], "call {nth}");
        }
        let _successors = [Buffer::<u32>::zeroed(&own, 256)?, Buffer::zeroed(&own, 256)?];
        assert_eq!(sim.take_violations(), [], "call {nth}");
        if sim.stats().injected == 0 {
            assert!(nth > 40);
            break;
        }
    }
    Ok(())
}

#[test]
fn streams_that_only_read_do_not_wait_for_each_other() -> Outcome {
    let _sim = cuda_sim::Sim::new(Default::default());
    let pool = tensalloc::cuda::Pool::new(0)?;
    let streams = [pool.stream()?, pool.stream()?];
    let mut weights = Buffer::<u8>::zeroed(&streams[0], 100)?;
    let mut copies = [Buffer::<u8>::zeroed(&streams[0], 100)?, Buffer::zeroed(&streams[1], 100)?];
    for write in 1..=3 {
        // SAFETY: nothing captures the streams.
        let [first, second] = unsafe { [streams[0].cudarc()?, streams[1].cudarc()?] };
        first.memcpy_htod(&[write; 100], &mut weights)?;
        let before = pool.stats().use_waits;
        for _ in 0..50 {
            first.memcpy_dtod(&weights, &mut copies[0])?;
            second.memcpy_dtod(&weights, &mut copies[1])?;
        }
        assert_eq!(pool.stats().use_waits, before + 1);
        assert_eq!(second.clone_dtoh(&copies[1])?, [write; 100]);
    }
    Ok(())
}
