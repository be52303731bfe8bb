//! Captures, through the pool's streams and behind its back.

use std::alloc::Layout;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::{ptr, thread};

use cuda_sim::{Config, Failure, Kind, Sim};
use cudarc::driver::CudaContext;
use tensalloc::Storage;
use tensalloc::cuda::{Graph, Pool, PoolStream};
use tensalloc::internal::cuda::{CaptureMode, GraphExec, StreamRef};
use tensalloc::storage::{Allocator, Error, Stream};

use crate::support::*;

const LEN: usize = 8 * MIB;

fn launch(graph: &Graph, stream: &PoolStream) -> Outcome {
    // SAFETY: the simulator checks the order.
    Ok(unsafe { graph.launch(stream) }?)
}

fn capture<T>(stream: &Foreign, record: impl FnOnce() -> Outcome<T>) -> Outcome<(GraphExec, T)> {
    stream.driver().begin_capture(CaptureMode::Global)?;
    let value = record()?;
    Ok((stream.driver().end_capture()?.instantiate()?, value))
}

/// A new block of each kind of stream is no live graph's.
fn assert_private(sim: &Sim, pool: &Pool, own: &PoolStream) -> Outcome {
    let foreign = Foreign::new()?;
    sim.expect_private(scratch(&own.builder(), LEN)? as u64, LEN);
    sim.expect_private(scratch_raw(pool, foreign.handle(), 2 * LEN)?.addr() as u64, 2 * LEN);
    Ok(())
}

#[test]
fn a_graph_keeps_its_memory_until_it_and_its_launches_are_gone() -> Outcome {
    on_each(|sim, pool| {
        let stream = pool.stream()?;
        let (builder, input) = (stream.builder(), stream.builder().filled(LEN, 7)?);
        let (graph, output) = stream.capture(|| builder.copy_of(&builder.copy_of(&input)?))?;
        drop(input);
        assert_private(sim, pool, &stream)?;
        pool.trim();
        assert_eq!(pool.stats().resident, 3 * LEN);
        launch(&graph, &stream)?;
        assert_eq!(download(&output.view(LEN - 2..)?)?, [7; 2]);

        launch(&graph, &stream)?;
        drop((graph, output));
        scratch(&pool.stream()?.builder(), LEN)?;
        assert_eq!(pool.stats().resident, 4 * LEN);
        sim.complete();
        assert_eq!(trimmed(pool), 0);
        Ok(())
    })
}

#[test]
fn a_capture_reuses_what_it_frees_and_idle_memory_but_nothing_pending() -> Outcome {
    on_each(|sim, pool| {
        let stream = pool.stream()?;
        let builder = stream.builder();
        let twice = || Ok([scratch(&builder, LEN).unwrap(), scratch(&builder, LEN).unwrap()]);
        let pending = scratch(&builder, LEN)?;
        let (_first, [one, two]) = stream.capture(twice)?;
        assert!(one == two && one != pending);
        sim.complete();
        assert_eq!(stream.capture(twice)?.1, [pending; 2]);
        Ok(())
    })
}

#[test]
fn a_cached_block_is_not_lent_to_a_capture_and_back() -> Outcome {
    on_each(|sim, pool| {
        let stream = pool.stream()?;
        scratch(&stream.builder(), 100)?;
        let (_graph, ()) = stream.capture(|| stream.builder().zeroed(100).map(drop))?;
        sim.expect_private(scratch(&stream.builder(), 100)? as u64, 100);
        Ok(())
    })
}

#[test]
fn a_foreign_capture_is_noticed() -> Outcome {
    on_each(|sim, pool| {
        let (stream, own) = (Foreign::new()?, pool.stream()?);
        let older = allocate(pool, stream.handle(), LEN)?;
        let (graph, output) = capture(&stream, || {
            write(stream.handle(), older, LEN)?;
            free(pool, older)?;
            scratch_raw(pool, stream.handle(), LEN)?;
            allocate(pool, stream.handle(), 2 * LEN)
        })?;
        free(pool, output)?;
        assert_private(sim, pool, &own)?;
        pool.trim();
        // SAFETY: the simulator checks the order.
        unsafe { graph.launch(stream.driver()) }?;
        drop(graph);
        sim.complete();
        pool.trim();
        assert_eq!(pool.stats().resident, 0);
        Ok(())
    })
}

#[test]
fn other_threads_allocate_trim_and_run_out_without_breaking_a_global_capture() -> Outcome {
    on_each(|_, pool| {
        let (stream, other) = (Foreign::new()?, pool.stream()?);
        let meanwhile = || {
            scratch(&other.builder(), LEN).unwrap();
            scratch(&builder(pool, Stream::DEFAULT), LEN).unwrap();
            shortage(other.builder().zeroed(1 << 40));
        };
        let record = || {
            scratch_raw(pool, stream.handle(), LEN)?;
            thread::scope(|scope| _ = scope.spawn(meanwhile));
            meanwhile();
            Ok(())
        };
        capture(&stream, record).map(drop)
    })
}

#[test]
fn two_streams_of_one_capture_are_joined_and_share_no_scratch() -> Outcome {
    on_each(|_, pool| {
        let (main, branch) = (Foreign::new()?, Foreign::new()?);
        // SAFETY: the streams outlive the storages.
        let [on_main, on_branch] =
            [&main, &branch].map(|it| builder(pool, unsafe { Stream::from_raw(it.handle()) }));
        let (graph, output) = capture(&main, || {
            branch.driver().wait_for(main.driver())?;
            assert_ne!(scratch(&on_main, LEN)?, scratch(&on_branch, LEN)?);
            Ok(on_main.copy_of(&on_branch.filled(100, 4)?)?)
        })?;
        // SAFETY: the simulator checks the order.
        unsafe { graph.launch(main.driver()) }?;
        assert_eq!(download(&output)?, [4; 100]);
        Ok(())
    })
}

#[test]
fn two_threads_default_streams_are_two_streams_in_one_capture() -> Outcome {
    on_each(|_, pool| {
        let (main, context) = (Foreign::new()?, CudaContext::new(0)?);
        let builder = builder(pool, Stream::new(context.per_thread_stream()));
        // SAFETY: the handle is always valid.
        let own =
            unsafe { StreamRef::new(main.driver().context(), ptr::without_provenance_mut(2)) };
        let branch = |work: &(dyn Fn() -> Option<Storage> + Sync)| {
            let joined = || {
                own.wait_for(main.driver()).unwrap();
                let block = work();
                main.driver().wait_for(own).unwrap();
                block
            };
            thread::scope(|scope| scope.spawn(joined).join().unwrap())
        };
        let record = || {
            let freed = OnceLock::new();
            let kept = branch(&|| {
                let kept = builder.zeroed(LEN).unwrap();
                freed.set(scratch(&builder, LEN).unwrap()).unwrap();
                Some(kept)
            });
            branch(&|| {
                assert_ne!(scratch(&builder, LEN).ok().as_ref(), freed.get());
                let followed = builder.copy_of(kept.as_ref().unwrap());
                assert!(matches!(followed, Err(Error::Unsupported(_))));
                None
            });
            Ok(kept)
        };
        capture(&main, record).map(drop)
    })
}

#[test]
fn work_between_two_captures_is_waited_for() -> Outcome {
    on_each(|sim, pool| {
        let (own, foreign) = (pool.stream()?, Foreign::new()?);
        let (first, block) = own.capture(|| Ok(allocate(pool, own.handle(), LEN).unwrap()))?;
        let (second, other) = capture(&foreign, || allocate(pool, foreign.handle(), LEN))?;
        write(own.handle(), block, LEN)?;
        write(foreign.handle(), other, LEN)?;
        drop((first, own.capture(|| free(pool, block))?));
        drop((second, capture(&foreign, || Ok(free(pool, other)?))?));
        // The graphs are gone, but nothing has told the host that the writes are done.
        sim.complete();
        let _blocks = [(); 2].map(|()| pool.stream().unwrap().builder().zeroed(LEN).unwrap());
        Ok(())
    })
}

#[test]
fn a_storage_is_not_reused_before_a_foreign_streams_work_between_two_captures() -> Outcome {
    on_each(|sim, pool| {
        let stream = Foreign::new()?;
        // SAFETY: the stream outlives the storage.
        let builder = builder(pool, unsafe { Stream::from_raw(stream.handle()) });
        let (_, block) = capture(&stream, || Ok(builder.zeroed(LEN)?))?;
        let address = block.as_ptr().addr();
        write(stream.handle(), block.as_ptr(), LEN)?;
        capture(&stream, || {
            drop(block);
            Ok(())
        })?;
        // The graphs are gone, but nothing has told the host that the write is done.
        sim.complete();
        assert_ne!(scratch(&pool.stream()?.builder(), LEN)?, address);
        Ok(())
    })
}

#[test]
fn a_block_keeps_a_dropped_stream_that_a_capture_does_not_wait_for() -> Outcome {
    on(stalled(), |sim, pool| {
        let [home, dropped, capturing] = [pool.stream()?, pool.stream()?, pool.stream()?];
        let block = home.builder().zeroed(LEN)?;
        let address = block.as_ptr().addr();
        block.record_use(&dropped)?;
        write(dropped.handle(), block.as_ptr(), LEN)?;
        drop(dropped);
        capturing.capture(|| block.record_use(&capturing))?;
        sim.complete();
        drop(block);
        assert_eq!(scratch(&home.builder(), LEN)?, address);
        Ok(())
    })
}

#[test]
fn a_block_keeps_a_live_stream_that_it_met_in_a_graph_that_is_gone() -> Outcome {
    on(stalled(), |sim, pool| {
        let [home, middle, last] = [pool.stream()?, pool.stream()?, pool.stream()?];
        let block = home.builder().zeroed(LEN)?;
        let address = block.as_ptr().addr();
        home.synchronize()?;
        drop(middle.capture(|| block.record_use(&middle))?);
        sim.complete();
        block.record_use(&last)?;
        write(middle.handle(), block.as_ptr(), LEN)?;
        drop(block);
        assert_eq!(scratch(&home.builder(), LEN)?, address);
        Ok(())
    })
}

#[test]
fn a_capture_ends_however_its_closure_does() -> Outcome {
    on_each(|sim, pool| {
        let stream = pool.stream()?;
        let nested = stream.capture(|| {
            let _block = stream.builder().zeroed(LEN)?;
            stream.capture(|| Ok(()))
        });
        assert!(matches!(nested, Err(Error::Unsupported(_))));
        let panics = || stream.capture::<()>(|| panic!("{:?}", stream.builder().zeroed(LEN)));
        assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());

        scratch(&stream.builder(), LEN)?;
        let calls = sim.calls("cuStreamGetCaptureInfo");
        scratch(&stream.builder(), LEN)?;
        assert_eq!(sim.calls("cuStreamGetCaptureInfo"), calls);
        Ok(())
    })
}

#[test]
fn a_broken_capture_strands_nothing_behind_another_graph() -> Outcome {
    on_each(|sim, pool| {
        let stream = pool.stream()?;
        let _kept = stream.capture(|| stream.builder().zeroed(1))?;
        // The host cannot wait for a stream that is capturing.
        let broken = stream.capture(|| {
            let _block = stream.builder().zeroed(LEN)?;
            assert!(stream.synchronize().is_err());
            stream.builder().zeroed(1)
        });
        assert!(matches!(broken, Err(Error::Unsupported(_))));
        assert!(sim.take_violations().iter().all(|it| it.kind == Kind::Capture));
        sim.complete();
        assert_eq!((pool.trim(), sim.calls("cuCtxSynchronize")), (LEN, 0));
        Ok(())
    })
}

#[test]
fn a_long_lived_block_does_not_keep_a_record_of_every_graph() -> Outcome {
    on(stalled(), |sim, pool| {
        let stream = pool.stream()?;
        let weights = stream.builder().zeroed(100)?;
        for _ in 0..50 {
            stream.capture(|| stream.builder().copy_of(&weights))?;
            sim.complete();
        }
        pool.trim();
        assert!(pool.records() < 20, "{}", pool.records());
        Ok(())
    })
}

#[test]
fn a_graph_outlives_its_pool_and_then_all_is_given_back() -> Outcome {
    for vmm in [true, false] {
        let sim = Sim::new(Config { vmm, ..stalled() });
        let (stream, foreign) = (Pool::new(0)?.stream()?, Foreign::new()?);
        let (graph, ()) = stream.capture(|| stream.builder().zeroed(LEN).map(drop))?;
        drop(stream);
        // SAFETY: the stream is alive, and nothing else uses the memory.
        unsafe { graph.launch(&Stream::from_raw(foreign.handle())) }?;
        drop(graph);
        assert_no_memory_is_held(&sim);
    }
    Ok(())
}

/// Drops `graph`, and keeps the driver from saying that it is gone. A real one says so a little later.
fn drop_unreported(sim: &Sim, graph: Graph) {
    sim.fail(Failure::of("cuGraphExecDestroy").silently());
    drop(graph);
}

#[test]
fn a_pool_that_goes_just_after_its_graph_gives_all_back() -> Outcome {
    on_each(|sim, pool| {
        let stream = pool.stream()?;
        let (graph, ()) = stream.capture(|| stream.builder().zeroed(LEN).map(drop))?;
        launch(&graph, &stream)?;
        drop_unreported(sim, graph);
        assert_eq!(trimmed(pool), LEN);
        Ok(())
    })
}

#[test]
fn a_pool_that_goes_leaves_the_memory_of_a_launch_that_it_cannot_wait_for() -> Outcome {
    let sim = Sim::new(stalled());
    let stream = Pool::new(0)?.stream()?;
    let (graph, ()) = stream.capture(|| stream.builder().zeroed(LEN).map(drop))?;
    launch(&graph, &stream)?;
    sim.fail(Failure::of("cuEventSynchronize"));
    drop((graph, stream));
    assert_eq!(sim.physical_bytes(0), LEN as u64);
    Ok(())
}

#[test]
fn a_pool_that_goes_just_after_its_graph_unmaps_nothing_under_an_unseen_stream() -> Outcome {
    let sim = Sim::new(stalled());
    let (pool, unseen) = (Pool::new(0)?, Foreign::new()?);
    let stream = pool.stream()?;
    let (graph, block) = stream.capture(|| Ok(allocate(&pool, stream.handle(), LEN).unwrap()))?;
    write(unseen.handle(), block, LEN)?;
    free(&pool, block)?;
    drop_unreported(&sim, graph);
    drop((stream, pool));
    sim.assert_clean();
    Ok(())
}

#[test]
fn a_foreign_graph_keeps_its_memory_when_the_pool_goes() -> Outcome {
    for vmm in [true, false] {
        let _sim = Sim::new(Config { vmm, ..stalled() });
        let (pool, stream) = (Pool::new(0)?, Foreign::new()?);
        let (graph, _) = capture(&stream, || scratch_raw(&pool, stream.handle(), LEN))?;
        drop(pool);
        // SAFETY: the simulator checks that the memory is there.
        unsafe { graph.launch(stream.driver()) }?;
    }
    Ok(())
}

/// What a builder does on one thread, if another begins a capture between its two steps.
#[test]
fn a_fill_or_copy_that_a_capture_overtakes_leaves_its_blocks_with_the_graph() -> Outcome {
    on_each(|sim, pool| {
        let (stream, layout) = (pool.stream()?, Layout::from_size_align(LEN, 1)?);
        let blocks = [(); 3].map(|()| pool.allocate(layout, &stream).unwrap());
        let [filled, from, to] = blocks.each_ref().map(|block| (pool.device(), block.start()));
        // SAFETY: the blocks are live, and are freed on their stream.
        unsafe {
            let _graph = stream.capture(|| {
                pool.fill(filled.1, LEN, 1, &stream)?;
                pool.copy(from, to, LEN, &stream)
            })?;
            blocks.into_iter().for_each(|block| pool.deallocate(block, &stream));
            for block in [(); 3].map(|()| stream.builder().zeroed(LEN).unwrap()) {
                sim.expect_private(block.as_ptr().addr() as u64, LEN);
            }
        }
        Ok(())
    })
}
