//! Arenas and compaction over the device pool, on the simulator. It reports any two accesses that no
//! event orders, and panics when dropped if a report was not taken.

use std::ptr::NonNull;
use std::sync::Arc;

use cuda_sim::{Config, Failure, Kind, Schedule, Sim};
use tensalloc::Storage;
use tensalloc::cuda::{PinnedPool, Pool, PoolStream};
use tensalloc::plan::{Arena, Run, defragment};
use tensalloc::storage::{Allocator, Builder, Error, Stream};

use crate::support::{KIB, counts, planned};

const MIB: usize = KIB * KIB;

/// The fields are dropped in order, so the simulator goes last.
struct Gpu {
    streams: [PoolStream; 3],
    pool: Pool,
    sim: Sim,
}

impl Gpu {
    /// Work runs only when the host waits for it.
    fn new() -> Self {
        Self::with(Config { schedule: Schedule::Manual, ..Config::default() })
    }

    fn with(config: Config) -> Self {
        let (sim, pool) = (Sim::new(config), Pool::new(0).unwrap());
        Self { streams: [(); 3].map(|()| pool.stream().unwrap()), pool, sim }
    }

    fn allocator(&self) -> Arc<Pool> {
        Arc::new(self.pool.clone())
    }

    fn stream(&self, index: usize) -> Stream {
        (*self.streams[index]).clone()
    }

    fn arena(&self) -> Arena {
        Arena::on_stream(self.allocator(), self.stream(0))
    }

    /// Builds with the run's allocator.
    fn on(&self, stream: usize) -> Builder {
        Storage::builder().device(tensalloc::Device::Cuda(0)).stream(self.stream(stream))
    }

    /// One slot goes from stream to stream. Each fills it, and copies it to an output of its own.
    fn relay(&self, streams: &[usize]) -> Result<Vec<Storage>, Error> {
        let leg = |(byte, &stream)| self.on(stream).copy_of(&self.on(stream).filled(KIB, byte)?);
        (0..).zip(streams).map(leg).collect()
    }

    /// Storages of `len` bytes on these streams in turn, with a hole before each. Their fills are queued.
    fn checkerboard(&self, count: usize, len: usize, streams: &[usize]) -> Vec<Storage> {
        let on = |at: usize| self.streams[streams[at / 2 % streams.len()]].builder();
        let all: Vec<_> =
            (0..2 * count).map(|at| on(at).filled(len, at as u8 / 2).unwrap()).collect();
        all.into_iter().skip(1).step_by(2).collect()
    }

    /// Queues a copy between pinned and device memory, and does not wait for it.
    fn queue_copy(&self, from: &Storage, to: &mut Storage, stream: &Stream) {
        let end = |it: &Storage| (it.device(), NonNull::new(it.as_ptr()).unwrap());
        // SAFETY: each end was made on `stream`, or has had the use recorded.
        unsafe { self.pool.copy(end(from), end(to), to.len(), stream) }.unwrap();
        assert!(self.sim.stats().pending > 0);
    }

    fn races(&self) -> usize {
        self.sim.take_violations().iter().filter(|it| it.kind == Kind::Race).count()
    }
}

fn pinned() -> Arc<dyn Allocator> {
    // SAFETY: each copy's stream is recorded, and the host reads only after waiting for it.
    unsafe { PinnedPool::new(0).unwrap().allocator() }
}

fn read(storage: &Storage) -> Vec<u8> {
    Storage::builder().copy_of(storage).unwrap().as_slice().unwrap().to_vec()
}

/// The `n`th holds only `n`s.
fn assert_whole(storages: &[Storage]) {
    for (byte, storage) in (0..).zip(storages) {
        assert!(read(storage) == vec![byte; storage.len()], "storage {byte} changed");
    }
}

const RELAY: &[usize] = &[0, 1, 2, 1, 0, 2];

#[test]
fn a_replay_on_one_stream_calls_the_driver_only_for_its_work() {
    let gpu = Gpu::new();
    let (mut arena, step) = (gpu.arena(), |_: &Run| gpu.relay(&[1; 4]).unwrap());
    let replay = planned(&arena, step);
    arena.replay(&replay, step).unwrap();

    let bookkeeping = || {
        let stats = gpu.sim.stats();
        (stats.memory_calls, stats.host_waits, gpu.sim.calls("cuEvent*,cuStreamWaitEvent"))
    };
    let before = bookkeeping();
    let outputs = arena.replay(&replay, step).unwrap();
    assert_eq!((bookkeeping(), gpu.pool.stats().live), (before, replay.size()));
    assert_eq!(counts(&replay), [16, 0, 0]);
    assert_whole(&outputs);
}

#[test]
fn a_slot_passes_to_another_stream_behind_an_event() {
    let gpu = Gpu::new();
    let (mut arena, step) = (gpu.arena(), |_: &Run| gpu.relay(RELAY).unwrap());
    let replay = planned(&arena, step);
    assert_eq!(replay.size(), (1 + RELAY.len()) * KIB);
    for _ in 0..3 {
        let host_waits = gpu.sim.stats().host_waits;
        let outputs = arena.replay(&replay, step).unwrap();
        assert_eq!(gpu.sim.stats().host_waits, host_waits);
        assert_whole(&outputs);
    }
    assert_eq!(counts(&replay), [3 * 2 * RELAY.len() as u64, 0, 0]);
}

#[test]
fn without_its_waits_the_same_replay_races() {
    let gpu = Gpu::new();
    let (mut arena, step) = (gpu.arena(), |_: &Run| gpu.relay(RELAY).unwrap());
    let replay = planned(&arena, step);
    assert_whole(&arena.replay(&replay, step).unwrap());

    gpu.sim.fail(Failure::of("cuStreamWaitEvent").silently());
    arena.replay(&replay, step).unwrap();
    gpu.sim.stop_failing();
    gpu.streams.iter().for_each(|stream| stream.synchronize().unwrap());
    assert!(gpu.races() > 0);
}

#[test]
fn a_replay_that_fails_at_any_call_loses_no_slot_and_no_order() {
    for nth in 1.. {
        let gpu = Gpu::new();
        let (mut arena, step) = (gpu.arena(), |_: &Run| gpu.relay(RELAY));
        let replay = planned(&arena, step);
        gpu.sim.fail(a_call().nth(nth));
        let outputs = arena.replay(&replay, step).and_then(|outputs| outputs);
        gpu.sim.stop_failing();
        outputs.into_iter().for_each(|outputs| assert_whole(&outputs));

        assert_whole(&arena.replay(&replay, step).unwrap().unwrap());
        drop(arena);
        assert_eq!((replay.stats().blocked, gpu.pool.stats().live), (0, 0), "call {nth}");
        if gpu.sim.stats().injected == 0 {
            return assert!(nth > 20);
        }
    }
}

/// Any but those that restore the thread's state, for whose failure there is no remedy.
fn a_call() -> Failure {
    Failure::any().except("cuCtxPopCurrent,cuThreadExchange*")
}

#[test]
fn a_replay_can_be_captured() {
    let gpu = Gpu::new();
    let (mut arena, step) = (gpu.arena(), |_: &Run| gpu.relay(&[0; 3]));
    let replay = planned(&arena, step);
    arena.reserve(replay.size(), replay.align()).unwrap();
    let (graph, outputs) = gpu.streams[0].capture(|| arena.replay(&replay, step)?).unwrap();
    // SAFETY: the arena is the graph's alone, and outlives its work.
    unsafe { graph.launch(&gpu.streams[0]) }.unwrap();
    assert_whole(&outputs);
    assert_eq!(counts(&replay), [6, 0, 0]);
}

/// Queues a copy of each storage on the last stream, then compacts them under it.
fn compact_while_read(gpu: &Gpu, before: impl FnOnce()) -> [Vec<Storage>; 2] {
    let mut storages = gpu.checkerboard(8, KIB, &[0, 1]);
    let reader = gpu.streams[2].builder();
    let copies = storages.iter().map(|storage| reader.copy_of(storage).unwrap()).collect();
    before();
    let host_waits = gpu.sim.stats().host_waits;
    assert!(defragment(gpu.allocator(), &mut storages).unwrap().moves >= 8);
    assert_eq!(gpu.sim.stats().host_waits, host_waits);
    // These take the old blocks, if the pool thinks them free.
    gpu.checkerboard(16, KIB, &[0, 1]);
    [storages, copies]
}

#[test]
fn compaction_is_in_stream_order() {
    let gpu = Gpu::new();
    let [storages, copies] = compact_while_read(&gpu, || ());
    assert!(gpu.sim.stats().pending > 0);
    assert_whole(&storages);
    assert_whole(&copies);
}

#[test]
fn without_its_waits_the_same_compaction_races() {
    let gpu = Gpu::new();
    compact_while_read(&gpu, || gpu.sim.fail(Failure::of("cuStreamWaitEvent").silently()));
    gpu.sim.stop_failing();
    gpu.streams.iter().for_each(|stream| stream.synchronize().unwrap());
    assert!(gpu.races() > 0);
}

#[test]
fn compaction_lets_the_pool_give_memory_back() {
    let gpu = Gpu::new();
    let mut storages = gpu.checkerboard(64, MIB, &[0]);
    gpu.pool.trim();
    let scattered = gpu.sim.physical_bytes(0);
    defragment(gpu.allocator(), &mut storages).unwrap();
    gpu.pool.trim();
    let packed = gpu.sim.physical_bytes(0);
    assert!(scattered >= 128 * MIB as u64 && packed <= 96 * MIB as u64, "{scattered}, {packed}");
    assert_whole(&storages);
}

#[test]
fn compaction_that_fails_at_any_call_leaves_every_storage_whole() {
    let mut errors = 0;
    for nth in 1.. {
        let gpu = Gpu::new();
        let mut storages = gpu.checkerboard(6, KIB, &[0, 1]);
        let copy = gpu.streams[2].builder().copy_of(&storages[0]).unwrap();
        gpu.sim.fail(a_call().nth(nth));
        errors += usize::from(defragment(gpu.allocator(), &mut storages).is_err());
        gpu.sim.stop_failing();
        gpu.checkerboard(6, KIB, &[0, 1]);
        assert_whole(&storages);
        assert_whole(&[copy]);

        defragment(gpu.allocator(), &mut storages).unwrap();
        assert_whole(&storages);
        drop(storages);
        assert_eq!(gpu.pool.stats().live, 0, "call {nth}");
        if gpu.sim.stats().injected == 0 {
            return assert!(errors >= 6);
        }
    }
}

#[test]
fn a_graph_keeps_a_packed_storage_as_it_does_any_other() {
    let gpu = Gpu::new();
    let mut storages = gpu.checkerboard(2, KIB, &[0]);
    defragment(gpu.allocator(), &mut storages).unwrap();
    let (graph, ()) = gpu.streams[0].capture(|| storages[0].fill(9)).unwrap();
    drop(storages);
    // Of the pack's size, so that one would get its block.
    let later = [(); 4].map(|()| gpu.streams[0].builder().zeroed(2 * KIB).unwrap());
    later.iter().for_each(|it| gpu.sim.expect_private(it.as_ptr().addr() as u64, it.len()));
    drop(graph);
}

#[test]
fn nothing_aliases_races_or_leaks_in_random_runs() {
    let gpu = Gpu::with(Config { schedule: Schedule::Random, ..Config::default() });
    let streams = [Stream::DEFAULT, gpu.stream(0), gpu.stream(1)];
    crate::model::run(gpu.allocator(), &streams, &read, 5);
    assert_eq!(gpu.pool.stats().live, 0);
}

#[test]
fn a_pinned_slot_is_reused_only_after_the_work_of_its_stream() {
    let gpu = Gpu::new();
    for stream in [gpu.stream(0), Stream::DEFAULT] {
        let on_host = Storage::builder().stream(stream.clone());
        let upload = |byte| {
            let mut batch = on_host.clone().allocator(gpu.allocator()).zeroed(KIB).unwrap();
            gpu.queue_copy(&on_host.filled(KIB, byte).unwrap(), &mut batch, &stream);
            batch
        };
        let step = |_: &Run| [0, 1, 2].map(upload);
        let mut arena = Arena::new(pinned());
        let (recording, batches) = arena.record(step);
        assert_whole(&batches);
        let replay = recording.plan(Default::default()).unwrap();
        assert_whole(&arena.replay(&replay, step).unwrap());
        assert_eq!((replay.size(), counts(&replay)), (KIB, [3, 0, 0]));
    }
}

#[test]
fn pinned_memory_moves_only_after_the_work_that_writes_it() {
    let (gpu, pinned) = (Gpu::new(), pinned());
    let download = |byte: u8| {
        let (on_host, stream) = (gpu.on(0).allocator(pinned.clone()), &gpu.streams[byte as usize]);
        let mut result = on_host.filled(KIB, 9).unwrap();
        result.record_use(stream).unwrap();
        gpu.queue_copy(&stream.builder().filled(KIB, byte).unwrap(), &mut result, stream);
        result
    };
    let mut results = [0, 1, 2].map(download);
    assert!(defragment(pinned.clone(), &mut results).unwrap().moves >= 3);
    gpu.streams.iter().for_each(|stream| stream.synchronize().unwrap());
    assert_whole(&results);
}

#[test]
fn a_slot_that_changed_streams_in_a_capture_still_follows_the_real_work() {
    let gpu = Gpu::new();
    let (mut arena, on) = (gpu.arena(), |stream| gpu.relay(&[stream; 2]));
    let replay = planned(&arena, |_| on(1));
    arena.replay(&replay, |_| on(1)).unwrap().unwrap();
    gpu.streams[2].capture(|| arena.replay(&replay, |_| on(2))?).unwrap();
    assert_whole(&arena.replay(&replay, |_| on(2)).unwrap().unwrap());
    gpu.streams[1].synchronize().unwrap();
    assert_eq!(gpu.races(), 0);
}

#[test]
fn a_graph_keeps_the_block_of_an_arena_that_it_has_captured() {
    for made_in_the_capture in [true, false] {
        let (gpu, size) = (Gpu::new(), 4 * KIB);
        // SAFETY: nothing reads it.
        let (mut arena, step) = (gpu.arena(), |_: &Run| unsafe { gpu.on(0).uninit(size) });
        let replay = planned(&arena, step);
        let mut earlier = Some(arena.replay(&replay, step).unwrap().unwrap());
        earlier.take_if(|_| made_in_the_capture);
        let captured = || match &mut earlier {
            Some(storage) => storage.fill(1).map(|()| None),
            None => arena.replay(&replay, step)?.map(Some),
        };
        let (graph, output) = gpu.streams[0].capture(captured).unwrap();
        let address = earlier.or(output).unwrap().as_ptr();
        drop(arena);
        let later = [(); 4].map(|()| gpu.streams[0].builder().zeroed(size).unwrap());
        assert!(later.iter().all(|it| it.as_ptr() != address));
        drop(graph);
    }
}

#[test]
fn a_launch_leaves_the_storages_of_later_runs_alone() {
    let gpu = Gpu::new();
    let (mut arena, fill) = (gpu.arena(), |byte| gpu.on(0).filled(KIB, byte));
    let replay = planned(&arena, |_| fill(0).map(drop));
    arena.reserve(replay.size(), replay.align()).unwrap();
    let captured = || arena.replay(&replay, |_| fill(1).map(drop))?;
    let (graph, ()) = gpu.streams[0].capture(captured).unwrap();
    let later = arena.replay(&replay, |_| fill(2)).unwrap().unwrap();
    // SAFETY: all work is on this stream.
    unsafe { graph.launch(&gpu.streams[0]) }.unwrap();
    assert_eq!((read(&later), counts(&replay)), (vec![2; KIB], [2, 0, 0]));
}

#[test]
fn a_launch_leaves_the_later_storages_of_its_own_run_alone() {
    let gpu = Gpu::new();
    let (mut arena, fill) = (gpu.arena(), |byte| gpu.on(0).filled(KIB, byte));
    let replay = planned(&arena, |_| (0..3).try_for_each(|byte| fill(byte).map(drop)));
    let step = |_: &Run| {
        let captured = || fill(0).map(drop).and_then(|()| fill(1).map(drop));
        let (graph, ()) = gpu.streams[0].capture(captured).unwrap();
        let later = fill(2).unwrap();
        // SAFETY: all work is on this stream.
        unsafe { graph.launch(&gpu.streams[0]) }.unwrap();
        later
    };
    let later = arena.replay(&replay, step).unwrap();
    assert_eq!((read(&later), replay.stats().served, replay.stats().blocked), (vec![2; KIB], 2, 1));
}

#[test]
fn a_storage_whose_stream_is_capturing_does_not_move() {
    let gpu = Gpu::new();
    let mut storages = gpu.checkerboard(4, KIB, &[0, 1]);
    let (_, done) = gpu.streams[0].capture(|| defragment(gpu.allocator(), &mut storages)).unwrap();
    assert_whole(&storages);
    assert!(done.unmovable == 2 && done.moves >= 2);
}

#[test]
fn a_capture_on_cudarcs_stream_or_a_raw_one_is_seen_too() {
    use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};

    let gpu = Gpu::new();
    let theirs = cudarc::driver::CudaContext::new(0).unwrap().new_stream().unwrap();
    // SAFETY: `theirs` outlives the storages.
    let raw = unsafe { Stream::from_raw(theirs.cu_stream().cast()) };
    for stream in [Stream::new(theirs.clone()), raw] {
        let builder = gpu.streams[0].builder().stream(stream);
        let mut storages = [0, 1].map(|byte| builder.filled(KIB, byte).unwrap());
        theirs.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
        let done = defragment(gpu.allocator(), &mut storages).unwrap();
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        theirs.end_capture(flags).unwrap();
        assert_eq!(
            (done.unmovable, defragment(gpu.allocator(), &mut storages).unwrap().unmovable),
            (2, 0)
        );
        assert_whole(&storages);
    }
}

#[test]
fn a_run_covers_the_builders_and_buffers_of_the_pools_streams() {
    let gpu = Gpu::new();
    let (builder, named) = (gpu.streams[0].builder(), gpu.on(0).allocator(gpu.allocator()));
    let step = |_: &Run| {
        tensalloc::cuda::Buffer::<f32>::zeroed(&gpu.streams[1], KIB).unwrap();
        builder.zeroed(KIB).unwrap();
        builder.clone().allocator(gpu.allocator()).zeroed(KIB).unwrap();
        named.zeroed(KIB).unwrap();
    };
    let mut arena = gpu.arena();
    let replay = planned(&arena, step);
    arena.replay(&replay, step).unwrap();
    assert_eq!((replay.size(), counts(&replay)), (4 * KIB, [2, 0, 0]));
}
