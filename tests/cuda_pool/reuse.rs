//! One stream: reuse, growth and the counters.

use std::thread;

use cuda_sim::Config;
use tensalloc::storage::Stream;

use crate::support::*;

#[test]
fn reuse_on_an_own_stream_makes_no_driver_call() -> Outcome {
    on_each(|sim, pool| {
        for builder in [pool.stream()?.builder(), builder(pool, Stream::DEFAULT)] {
            // SAFETY: nothing reads the blocks.
            let make = |len| unsafe { builder.uninit(len) }.unwrap();
            let step = || drop([1, 4000, MIB, 3 * MIB, 4000].map(make));
            (0..2).for_each(|_| step());
            let calls = sim.stats().calls;
            step();
            thread::scope(|scope| _ = scope.spawn(step));
            assert_eq!(sim.stats().calls, calls);
        }
        Ok(())
    })
}

#[test]
fn a_stream_reuses_its_own_block_while_the_work_is_pending() -> Outcome {
    on_each(|sim, pool| {
        let builder = pool.stream()?.builder();
        let first = scratch(&builder, 8 * MIB)?;
        let before = sim.stats();
        assert_eq!(scratch(&builder, 8 * MIB)?, first);
        scratch(&builder, 5 * MIB)?;
        assert_eq!((sim.stats().pending, sim.stats().host_waits), (3, before.host_waits));
        assert_eq!((pool.stats().resident, sim.calls("cuEvent*")), (8 * MIB, 0));
        Ok(())
    })
}

#[test]
fn threads_that_share_a_stream_never_share_a_block() -> Outcome {
    on(Config::default(), |_, pool| {
        let builder = pool.stream()?.builder();
        let churn = |byte: u8| {
            for round in 0..100 {
                let blocks = [600, 600, 512 << (round % 4)].map(|len| builder.filled(len, byte));
                for block in blocks {
                    assert!(download(&block.unwrap()).unwrap().iter().all(|&it| it == byte));
                }
            }
        };
        thread::scope(|scope| (1..=4).for_each(|byte| _ = scope.spawn(move || churn(byte))));
        assert_eq!(pool.stats().live, 0);
        Ok(())
    })
}

#[test]
fn freed_neighbours_merge() -> Outcome {
    on(stalled(), |_, pool| {
        let builder = pool.stream()?.builder();
        drop([builder.zeroed(4 * MIB)?, builder.zeroed(6 * MIB)?, builder.zeroed(2 * MIB)?]);
        let calls = pool.stats().driver_calls;
        scratch(&builder, 12 * MIB)?;
        assert_eq!(pool.stats().driver_calls, calls);
        Ok(())
    })
}

#[test]
fn a_warm_step_of_fixed_shapes_makes_no_memory_call() -> Outcome {
    on(stalled(), |sim, pool| {
        let builder = pool.stream()?.builder();
        let step = || -> Outcome {
            let (first, _second) = (builder.zeroed(20 * MIB)?, builder.zeroed(4 * MIB)?);
            drop(first);
            drop((builder.zeroed(30 * MIB)?, builder.zeroed(100)?));
            Ok(())
        };
        (0..4).try_for_each(|_| step())?;
        let calls = sim.stats().memory_calls;
        (0..4).try_for_each(|_| step())?;
        assert_eq!(sim.stats().memory_calls, calls);
        Ok(())
    })
}

#[test]
fn the_counters_agree_with_the_driver() -> Outcome {
    on(stalled(), |sim, pool| {
        let builder = pool.stream()?.builder();
        let (small, large) = (builder.zeroed(1)?, builder.zeroed(3 * MIB + 1)?);
        let stats = pool.stats();
        assert_eq!((stats.live, stats.resident), (3 * MIB + 1024, 6 * MIB));
        assert_eq!(stats.cached, 3 * MIB - 1024);
        assert_eq!(sim.physical_bytes(0), 6 << 20);

        drop(large);
        assert_eq!((pool.stats().live, pool.stats().resident), (512, 6 * MIB));
        assert_eq!(pool.trim(), 4 * MIB);
        drop(small);
        assert_eq!((pool.trim(), pool.trim()), (2 * MIB, 0));
        let stats = pool.stats();
        assert_eq!((stats.resident, stats.peak), (0, 6 * MIB));
        assert_eq!((sim.physical_bytes(0), sim.stats().memory_calls), (0, stats.driver_calls));
        Ok(())
    })
}

#[test]
fn without_virtual_memory_the_drivers_pool_supplies_and_takes_back() -> Outcome {
    on(Config { vmm: false, ..stalled() }, |sim, pool| {
        let builder = pool.stream()?.builder();
        let block = builder.filled(100, 7)?;
        scratch(&builder, 40 * MIB)?;
        assert_eq!((sim.calls("cuMemAllocFromPoolAsync"), sim.calls("cuMemCreate")), (2, 0));
        assert_eq!(pool.trim(), 40 * MIB);
        assert_eq!((sim.stats().allocations, download(&block)?), (1, vec![7; 100]));
        Ok(())
    })
}

#[test]
fn a_device_with_neither_gives_an_error() {
    let _sim = cuda_sim::Sim::new(Config { vmm: false, pools: false, ..stalled() });
    let error = tensalloc::cuda::Pool::new(0).unwrap_err();
    assert!(error.to_string().contains("NOT_SUPPORTED"), "{error}");
}
