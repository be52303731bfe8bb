//! What safe code can try through cudarc's safe calls.

use std::ptr::NonNull;
use std::sync::Arc;
use std::{mem, thread};

use cuda_sim::Failure;
use cudarc::driver::sys::{
    CUgraphInstantiate_flags as Flags, CUstreamCaptureMode as Mode, CUstreamCaptureStatus as Status,
};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream, DevicePtr, DeviceSlice};
use tensalloc::cuda::{Buffer, PinnedBuffer, PinnedPool, Pool};
use tensalloc::storage::{Access, Error, Stream};
use tensalloc::{Device, Storage};

use crate::support::{Kernels, Outcome, allocator, cudarc_stream, download, lent, stalled};

const MODE: Mode = Mode::CU_STREAM_CAPTURE_MODE_RELAXED;
const FLAGS: Flags = Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;

fn capture(stream: &Arc<CudaStream>, record: impl FnOnce() -> Outcome) -> Outcome<CudaGraph> {
    stream.begin_capture(MODE)?;
    record()?;
    Ok(stream.end_capture(FLAGS)?.ok_or("no graph")?)
}

#[test]
fn a_buffer_does_not_give_away_a_pools_stream() -> Outcome {
    let sim = stalled();
    let own = Pool::new(0)?.stream()?;
    let buffer = Buffer::from_slice(&own, &[1u8; 8])?;
    assert_ne!(buffer.stream().cu_stream().cast(), own.handle());
    assert_eq!(buffer.stream().clone_dtoh(&buffer)?, [1; 8]);
    assert!(buffer.stream().begin_capture(MODE).is_err());
    sim.take_violations();
    Ok(())
}

#[test]
fn a_use_that_ends_inside_a_capture_does_not_draw_the_pools_stream_in() -> Outcome {
    let sim = stalled();
    let (own, visitor) = (Pool::new(0)?.stream()?, cudarc_stream(0)?);
    let buffer = Buffer::<u8>::zeroed(&own, 8)?;
    let arg = buffer.arg(&visitor)?;
    visitor.begin_capture(MODE)?;
    drop(arg);
    drop(buffer);
    assert_eq!(lent(&own)?.capture_status()?, Status::CU_STREAM_CAPTURE_STATUS_NONE);
    assert!(visitor.end_capture(FLAGS).is_err());
    sim.take_violations();
    assert_eq!(download(&own.builder().filled(8, 2)?)?, [2; 8]);
    Ok(())
}

#[test]
fn a_copy_into_another_context_of_the_device_is_refused() -> Outcome {
    let sim = stalled();
    let own = Pool::new(0)?.stream()?;
    let source = Buffer::from_slice(&own, &[1u8; 64])?;
    let theirs = CudaContext::new_non_primary(0, 0)?.new_stream()?;
    let mut copy = theirs.alloc_zeros::<u8>(64)?;
    assert!(theirs.memcpy_dtod(&source, &mut copy).is_err());
    drop(source);
    let _successor = Buffer::<u8>::zeroed(&own, 64)?;
    sim.assert_clean();
    Ok(())
}

#[test]
fn each_use_of_shared_bytes_follows_their_owners_work() -> Outcome {
    let _sim = stalled();
    let (theirs, ours, kernels) = (cudarc_stream(0)?, cudarc_stream(0)?, Kernels::load()?);
    let mut owner = theirs.clone_htod(&[6u32; 8])?;
    let start = NonNull::new(owner.device_ptr(&theirs).0 as *mut u8).ok_or("null")?;
    let builder = Storage::builder().device(Device::Cuda(0)).stream(Stream::new(theirs.clone()));
    // SAFETY: `owner` holds these bytes, and outlives the buffer.
    let mut shared = Buffer::new(unsafe { builder.foreign(start, 32, Access::Shared, ()) }?)?;
    assert_eq!(ours.clone_dtoh(&shared)?, [6; 8]);
    theirs.memset_zeros(&mut owner)?;
    assert_eq!(ours.clone_dtoh(&shared)?, [0; 8]);
    for value in [1, 2] {
        theirs.memset_zeros(&mut owner)?;
        kernels.fill(&ours, &mut shared, value)?;
        assert_eq!(ours.clone_dtoh(&shared)?, [value; 8]);
    }
    Ok(())
}

#[test]
fn a_pinned_block_refuses_the_stream_that_differs_on_each_thread() -> Outcome {
    let _sim = stalled();
    let builder = Storage::builder().allocator(allocator(&PinnedPool::new(0)?));
    let per_thread = Stream::new(CudaContext::new(0)?.per_thread_stream());
    assert!(matches!(builder.zeroed(64)?.record_use(&per_thread), Err(Error::Unsupported(_))));
    assert!(matches!(builder.stream(per_thread).zeroed(64), Err(Error::Unsupported(_))));
    Ok(())
}

#[test]
fn a_buffer_of_the_per_thread_stream_is_not_freed_early_on_another_thread() -> Outcome {
    let _sim = stalled();
    let (own, kernels) = (Pool::new(0)?.stream()?, Kernels::load()?);
    let per_thread = CudaContext::new(0)?.per_thread_stream();
    let builder = own.builder().stream(Stream::new(per_thread.clone()));
    let mut buffer = Buffer::new(builder.zeroed(64)?)?;
    kernels.fill(&per_thread, &mut buffer, 3)?;
    let elsewhere = || {
        drop(buffer);
        download(&builder.zeroed(64).unwrap()).unwrap()
    };
    assert_eq!(thread::scope(|scope| scope.spawn(elsewhere).join().unwrap()), [0; 64]);
    Ok(())
}

#[test]
fn the_host_gets_no_access_that_a_graph_could_race_with() -> Outcome {
    let sim = stalled();
    let (pool, stream) = (PinnedPool::new(0)?, cudarc_stream(0)?);
    // SAFETY: there is one stream, and the events would break the capture.
    unsafe { stream.context().disable_event_tracking() };
    let mut on_device = stream.alloc_zeros::<u8>(4)?;
    let (mut input, mut output) =
        (PinnedBuffer::from_slice(&pool, &[1u8; 4])?, PinnedBuffer::<u8>::zeroed(&pool, 4)?);
    let graph = capture(&stream, || {
        stream.memcpy_htod(&input, &mut on_device)?;
        Ok(stream.memcpy_dtoh(&on_device, &mut output)?)
    })?;
    assert_eq!(input.to_vec()?, [1; 4]);
    assert!(matches!(input.as_cells(), Err(Error::Unsupported(_))));
    assert!(matches!(output.to_vec(), Err(Error::Unsupported(_))));
    assert!(matches!(output.as_cells(), Err(Error::Unsupported(_))));
    // SAFETY: the graph has not been launched.
    unsafe { input.as_mut_slice_unchecked() }?.fill(2);
    graph.launch()?;
    stream.synchronize()?;
    // SAFETY: its launch is complete.
    assert_eq!(unsafe { output.as_slice_unchecked() }?, [2; 4]);
    drop(graph);
    sim.complete();
    assert_eq!(output.as_cells()?[3].get(), 2);
    Ok(())
}

#[test]
fn a_download_that_was_refused_is_not_read_as_if_it_had_run() -> Outcome {
    let sim = stalled();
    let (pool, stream) = (PinnedPool::new(0)?, cudarc_stream(0)?);
    let (source, mut back) = (stream.clone_htod(&[7u8; 4])?, PinnedBuffer::zeroed(&pool, 4)?);
    sim.fail(Failure::of("cuStreamGetId"));
    stream.memcpy_dtoh(&source, &mut back)?;
    sim.stop_failing();
    assert!(back.to_vec().is_err());
    assert!(stream.synchronize().is_err());
    stream.memcpy_dtoh(&source, &mut back)?;
    assert_eq!(back.to_vec()?, [7; 4]);
    Ok(())
}

#[test]
fn a_forgotten_buffer_keeps_its_memory() -> Outcome {
    let sim = stalled();
    let (own, pinned, stream) = (Pool::new(0)?.stream()?, PinnedPool::new(0)?, cudarc_stream(0)?);
    let (mut to, from) = (Buffer::zeroed(&own, 4)?, PinnedBuffer::from_slice(&pinned, &[5u8; 4])?);
    stream.memcpy_htod(&from, &mut to)?;
    mem::forget((to, from));
    assert_eq!((pinned.trim(), pinned.usage().live), (0, 4));
    let mut next = PinnedBuffer::<u8>::zeroed(&pinned, 4)?;
    sim.host_access(next.as_cells()?.as_ptr(), 4, true);
    Buffer::<u8>::zeroed(&own, 4)?;
    Ok(())
}

#[test]
fn a_copy_with_the_host_is_not_captured_and_left_unwritten() -> Outcome {
    let _sim = stalled();
    let own = Pool::new(0)?.stream()?;
    let source = own.builder().filled(8, 3)?;
    let attempts = || [Storage::builder().copy_of(&source), own.builder().copy_of_slice(&[1u8])];
    // The capture could end before another thread's wait, which would then succeed.
    let (_graph, results) =
        own.capture(|| Ok(thread::scope(|scope| scope.spawn(attempts).join().unwrap())))?;
    assert!(results.iter().all(|result| matches!(result, Err(Error::Unsupported(_)))));
    assert_eq!(download(&source)?, [3; 8]);
    Ok(())
}

#[test]
fn no_graph_holds_a_use_that_was_refused() -> Outcome {
    let sim = stalled();
    let (own, visitor) = (Pool::new(0)?.stream()?, cudarc_stream(0)?);
    let buffer = Buffer::<f32>::zeroed(&own, 4)?;
    visitor.begin_capture(MODE)?;
    // As cudarc's cuBLAS calls do, which go on with whatever they get.
    assert_eq!(buffer.device_ptr(&visitor).0, 0);
    assert!(visitor.context().check_err().is_err());
    assert!(visitor.end_capture(FLAGS).is_err());
    sim.take_violations();
    Ok(())
}

#[test]
fn a_part_to_write_reports_a_full_pool_before_any_library_is_called() -> Outcome {
    let _sim = stalled();
    let pool = Pool::new(0)?;
    let own = pool.stream()?;
    let shared = own.builder().filled(2 << 20, 1)?;
    let mut buffer = Buffer::<u8>::new(shared.clone())?;
    pool.set_limit(Some(2 << 20));
    assert!(matches!(buffer.part_mut(..), Err(Error::OutOfMemory(_))));
    pool.set_limit(None);
    let mut whole = buffer.part_mut(..)?;
    pool.set_limit(Some(0));
    lent(&own)?.memset_zeros(&mut whole)?;
    assert_eq!((download(&shared)?[0], download(buffer.storage()?)?[0]), (1, 0));
    Ok(())
}
