//! tensalloc's driver layer, unchanged, on the simulator.

use std::ptr::NonNull;
use std::thread;

use cuda_sim::{Config, Failure, Kind, Sim, Stats};
use tensalloc::Device;
use tensalloc::internal::cuda::*;

const GRANULE: usize = 2 << 20;

#[test]
fn every_call_passes_and_nothing_is_left() -> Result<()> {
    let sim = Sim::new(Config { first_handle: 40, ..Config::default() });
    let (context, peer) = (Context::open(0)?, Context::open(1)?);
    assert_eq!((Context::describe(0)?.0.as_str(), version()?), ("Simulated GPU", 13_000));
    assert!(context.has_virtual_memory()? && context.has_pools()? && context.can_access(peer)?);
    {
        let _entered = peer.enter()?;
        assert_eq!((context.other_current()?, peer.other_current()?), (Some(peer), None));
    }
    {
        let (first, second) = (OwnedStream::new(context)?, OwnedStream::new(context)?);
        let (a, b, event) = (first.as_ref(), second.as_ref(), Event::new(context)?);
        assert!(a.belongs()? && a.id()? != b.id()? && !a.is_capturing()?);
        let range = context.reserve(GRANULE, context.granularity()?)?;
        let (handle, pool) = (context.create(GRANULE)?, DriverPool::new(context)?);
        assert_eq!(context.memory()?.free, (80 << 30) - GRANULE);
        pool.share_with(1)?;
        let mut bytes = [1u8; 8];
        let host = (Device::Host, NonNull::from(&mut bytes).cast());
        let on_device = |at: Address| (context.device(), at.as_ptr().unwrap());
        // SAFETY: all the memory is this test's, and each stream is drained before it goes.
        unsafe {
            context.map(range, &handle)?;
            context.set_access(range, GRANULE, &[0, 1])?;
            context.register(host.1, 8)?;
            let pooled = pool.allocate(8, a)?;
            a.copy(host, on_device(pooled), 8)?;
            a.copy(on_device(pooled), on_device(range), 8)?;
            event.record(a)?;
            pool.free(pooled, a)?;

            b.wait(&event)?;
            b.begin_capture(CaptureMode::Global)?;
            b.fill(range, 4, 2)?;
            let life = b.graph_life()?;
            assert!(!life.is_over());
            b.end_capture()?.instantiate()?.launch(b)?;
            event.record(b)?;
            a.wait(&event)?;
            a.copy(on_device(range), host, 8)?;
            a.synchronize()?;
            event.synchronize()?;
            assert!(event.is_complete()? && b.is_idle()?);
            assert_eq!(bytes, [2, 2, 2, 2, 1, 1, 1, 1]);
            while !life.is_over() {
                thread::yield_now();
            }

            context.synchronize()?;
            context.unregister(host.1)?;
            context.unmap(range, GRANULE)?;
            context.unreserve(range, GRANULE)?;
        }
        assert_eq!(pool.reserved()?, 32 << 20);
        pool.trim(0)?;
        assert_eq!(pool.reserved()?, 0);
    }
    let Stats { streams, events, graphs, handles, mappings, reservations, allocations, .. } =
        sim.stats();
    assert_eq!([streams, events, graphs, handles, mappings, reservations, allocations], [0; 7]);
    assert_eq!(sim.physical_bytes(0), 0);
    Ok(())
}

#[test]
fn a_removed_wait_is_a_race() -> Result<()> {
    let sim = Sim::new(Config::default());
    let context = Context::open(0)?;
    let (a, b) = (OwnedStream::new(context)?, OwnedStream::new(context)?);
    let (a, b, event) = (a.as_ref(), b.as_ref(), Event::new(context)?);
    let pool = DriverPool::new(context)?;
    let hand_over = || {
        let block = pool.allocate(8, a)?;
        event.record(a)?;
        b.wait(&event)?;
        // SAFETY: the memory is simulated.
        unsafe { b.fill(block, 8, 0) }
    };
    hand_over()?;
    sim.assert_clean();
    sim.fail(Failure::of("cuStreamWaitEvent").silently());
    hand_over()?;
    assert_eq!(sim.take_violations()[0].kind, Kind::Race);
    Ok(())
}

#[test]
fn a_capture_that_ends_with_no_graph_is_an_error() -> Result<()> {
    let sim = Sim::new(Config::default());
    let stream = OwnedStream::new(Context::open(0)?)?;
    stream.as_ref().begin_capture(CaptureMode::Global)?;
    sim.fail(Failure::of("cuStreamEndCapture").nth(1).silently());
    assert_eq!(stream.as_ref().end_capture().unwrap_err().code(), Some(901));
    stream.as_ref().end_capture().map(drop)
}

#[test]
fn a_memory_call_that_is_not_permitted_is_not_taken_for_a_callback() -> Result<()> {
    let sim = Sim::new(Config::default());
    let context = Context::open(0)?;
    for (call, kind) in
        [("cuMemCreate", DriverErrorKind::Other), ("cuCtxGetCurrent", DriverErrorKind::InCallback)]
    {
        sim.fail(Failure::of(call).nth(1).error(800));
        assert_eq!(context.create(GRANULE).unwrap_err().kind(), kind);
    }
    Ok(())
}
