//! Device memory is a storage like any other.

use std::ptr::NonNull;
use std::sync::Arc;

use cuda_sim::{Config, Sim};
use cudarc::driver::DevicePtr;
use tensalloc::adapters::dlpack::Tensor;
use tensalloc::adapters::dlpack::dlpark::ffi::{DLDataType, DLDeviceType};
use tensalloc::cuda::{Pool, PoolStream};
use tensalloc::profile::{Action, Profiler};
use tensalloc::storage::{Access, Error, Scope, Stream, by_pointer, registry};
use tensalloc::{Device, Storage};

use crate::support::{MIB, Outcome, alone, cudarc_stream, download, stalled};

const GPU: Device = Device::Cuda(0);

/// Runs `test` on a pool that maps its memory, and on one that takes it from the driver's pool.
fn on_each_pool(test: impl Fn(&Sim, &Pool, &PoolStream) -> Outcome) -> Outcome {
    for (seed, vmm) in [(0, true), (1, true), (2, false)] {
        let sim = Sim::new(Config { seed, vmm, ..Config::default() });
        let pool = Pool::new(0)?;
        test(&sim, &pool, &pool.stream()?)?;
        assert_eq!(pool.stats().live, 0);
    }
    Ok(())
}

#[test]
fn a_reused_block_is_zeroed_in_stream_order() -> Outcome {
    on_each_pool(|sim, _, stream| {
        let (dirty, waits) = (stream.builder().filled(1000, 9)?.as_ptr(), sim.stats().host_waits);
        let zeros = stream.builder().zeroed(1000)?;
        assert_eq!((zeros.as_ptr(), zeros.device(), sim.stats().host_waits), (dirty, GPU, waits));
        assert_eq!(download(&zeros)?, [0; 1000]);
        assert!(matches!(zeros.as_slice::<u8>(), Err(Error::NotOnHost(GPU))));
        assert!(download(&stream.builder().zeroed(0)?)?.is_empty());
        Ok(())
    })
}

#[test]
fn any_alignment_is_kept() -> Outcome {
    on_each_pool(|_, _, stream| {
        let _first = stream.builder().zeroed(1)?;
        for align in [512, 4096, 4 * MIB] {
            let storage = stream.builder().align(align).filled(3, 1)?;
            assert_eq!((storage.as_ptr().addr() % align, download(&storage)?), (0, vec![1; 3]));
        }
        Ok(())
    })
}

#[test]
fn a_resize_keeps_the_bytes_and_adds_zeros_or_changes_nothing() -> Outcome {
    on_each_pool(|_, pool, stream| {
        let mut storage = stream.builder().copy_of_slice(&[1u8, 2, 3, 4])?;
        storage.resize(2)?;
        storage.resize(4)?;
        assert_eq!(download(&storage)?, [1, 2, 0, 0]);
        storage.resize(40 * MIB)?;
        assert_eq!(download(&storage.view(..3)?)?, [1, 2, 0]);
        assert_eq!(download(&storage.view(40 * MIB - 2..)?)?, [0, 0]);

        pool.set_limit(Some(128 * MIB));
        let Err(Error::OutOfMemory(full)) = storage.resize(200 * MIB) else { panic!("it fitted") };
        assert_eq!((full.device, full.requested), (GPU, 200 * MIB));
        assert!(full.usage.live >= 40 * MIB && full.usage.free.is_some());
        assert_eq!((storage.len(), download(&storage.view(..3)?)?), (40 * MIB, vec![1, 2, 0]));
        Ok(())
    })
}

#[test]
fn copy_on_write_stays_on_the_device_and_the_stream() -> Outcome {
    on_each_pool(|sim, _, stream| {
        let original = stream.builder().copy_of_slice(&[1u8, 2, 3])?;
        let (mut tail, waits) = (original.view(1..)?, sim.stats().host_waits);
        assert!(matches!(tail.fill(0), Err(Error::NotUnique { others: 1, .. })));
        tail.make_unique()?;
        assert_eq!((tail.stream(), sim.stats().host_waits), (&**stream, waits));
        assert_eq!(download(&tail)?, [2, 3]);
        tail.fill(7)?;
        assert_eq!((download(&original)?, download(&tail)?), (vec![1, 2, 3], vec![7, 7]));
        Ok(())
    })
}

#[test]
fn bytes_move_among_streams_devices_and_the_host() -> Outcome {
    on_each_pool(|_, pool, stream| {
        let (second, far) = (pool.stream()?, Pool::new(1)?.stream()?);
        let (cudarc, on) = (cudarc_stream(0)?, |it| stream.builder().stream(it));
        // SAFETY: `cudarc` outlives it.
        let raw = unsafe { Stream::from_raw(cudarc.cu_stream().cast()) };
        let stops = [second.builder(), far.builder(), on(Stream::DEFAULT), far.builder(), on(raw)];
        let mut storage = stream.builder().filled(4096, 5)?;
        for next in &stops {
            let left = stream.builder().stream(storage.stream().clone());
            let was_here = storage.device() == GPU;
            storage.move_to(next)?;
            if was_here {
                left.filled(4096, 0)?;
            }
        }
        storage.move_to(&Storage::builder())?;
        assert_eq!(storage.as_slice::<u8>()?, [5; 4096]);
        Ok(())
    })
}

#[test]
fn a_weak_reference_does_not_hold_the_block() -> Outcome {
    on_each_pool(|_, pool, stream| {
        let storage = stream.builder().filled(8, 4)?;
        let weak = storage.downgrade();
        assert_eq!(download(&weak.upgrade().ok_or("gone")?)?, [4; 8]);
        drop(storage);
        assert!(weak.upgrade().is_none() && pool.stats().live == 0);
        Ok(())
    })
}

#[test]
fn a_storage_outlives_its_pool_and_stream_and_then_all_is_given_back() -> Outcome {
    let sim = stalled();
    let storage = Pool::new(0)?.stream()?.builder().filled(8, 4)?;
    assert_eq!(download(&storage)?, [4; 8]);
    drop(storage);
    assert_eq!((sim.physical_bytes(0), sim.stats().streams), (0, 0));
    Ok(())
}

#[test]
fn foreign_memory_is_filled_and_copied_by_the_pool_and_freed_by_its_owner() -> Outcome {
    on_each_pool(|sim, _, stream| {
        let theirs = cudarc_stream(0)?;
        let before = sim.stats().allocations;
        let owner = theirs.clone_htod(&[1u8; 16])?;
        let start = NonNull::new(owner.device_ptr(&theirs).0 as *mut u8).ok_or("null")?;
        let builder = stream.builder().stream(Stream::new(theirs.clone()));
        // SAFETY: `owner` holds these bytes.
        let mut foreign = unsafe { builder.foreign(start, 16, Access::Exclusive, owner) }?;
        foreign.fill(2)?;
        assert!(matches!(foreign.resize(32), Err(Error::NotResizable)));
        let copy = stream.builder().copy_of(&foreign)?;
        let held = sim.stats().allocations;
        drop(foreign);
        assert!(held > before && sim.stats().allocations == held - 1);
        assert_eq!(download(&copy)?, [2; 16]);
        Ok(())
    })
}

#[test]
fn counts_by_pointer_hold_the_block() -> Outcome {
    on_each_pool(|_, pool, stream| {
        // SAFETY: no slice is taken, and each count is released once.
        unsafe {
            let pointer = by_pointer::adopt(stream.builder().filled(8, 6)?)?.as_ptr();
            assert_eq!((by_pointer::retain(pointer)?, by_pointer::release(pointer)?), (2, 1));
            let mut host = Storage::zeroed(8)?;
            host.copy_from_unchecked(&by_pointer::get(pointer)?)?;
            assert!(host.as_slice::<u8>()? == [6; 8] && pool.stats().live > 0);
            assert_eq!(by_pointer::release(pointer)?, 0);
        }
        Ok(())
    })
}

#[test]
fn a_dlpack_consumer_holds_the_block() -> Outcome {
    on_each_pool(|_, pool, stream| {
        let storage = stream.builder().copy_of_slice(&[1.0f32, 2.0])?;
        let start = storage.as_ptr();
        let managed = Tensor::new(storage, DLDataType::of::<f32>(), &[2])?.export();
        // SAFETY: the tensor was just made, and is ready on this stream.
        let tensor = unsafe {
            let device = managed.tensor().device;
            assert_eq!((device.device_type, device.device_id), (DLDeviceType::CUDA, 0));
            Tensor::import_with(managed, (**stream).clone(), None)
        }?;
        assert_eq!((tensor.storage().as_ptr(), tensor.storage().device()), (start, GPU));
        assert!(pool.stats().live > 0);

        let (_scope, mut host) = (Scope::enter(Arc::new(pool.clone())), Storage::zeroed(8)?);
        // SAFETY: nothing writes the tensor.
        unsafe { host.copy_from_unchecked(tensor.storage()) }?;
        assert_eq!(host.as_slice::<f32>()?, [1.0, 2.0]);
        Ok(())
    })
}

#[test]
fn the_global_pool_is_the_default_in_the_registry() -> Outcome {
    alone(
        |_| (),
        || {
            let _sim = Sim::new(Config::default());
            let (global, other) = (Pool::global(0)?, Pool::new(0)?);
            let served = || -> Outcome<[bool; 2]> {
                let storage = Storage::builder().device(GPU).filled(8, 1)?;
                assert_eq!(download(&storage)?, [1; 8]);
                Ok([global.stats().live > 0, other.stats().live > 0])
            };
            assert_eq!(served()?, [true, false]);
            registry::register(Arc::new(other.clone()), 1)?;
            assert_eq!(served()?, [false, true]);
            registry::reset(GPU);
            assert_eq!(served()?, [true, false]);
            Ok(())
        },
    )
}

#[test]
fn the_profiler_sees_the_device_the_stream_and_what_is_reserved() -> Outcome {
    on_each_pool(|_, pool, stream| {
        pool.set_limit(Some(128 * MIB));
        let profiler = Profiler::start()?;
        let address = stream.builder().zeroed(1000)?.as_ptr() as u64;
        let reserved = pool.stats().resident as u64;
        assert!(stream.builder().zeroed(200 * MIB).is_err());
        let mut events = profiler.stop().events;
        events.retain(|event| match event.action {
            Action::Alloc(block) | Action::Free(block) => block.device == GPU,
            _ => true,
        });
        let actions: Vec<_> = events.iter().map(|event| event.action).collect();
        let [Action::Alloc(made), Action::Free(freed), Action::OutOfMemory { device, .. }] =
            actions[..]
        else {
            panic!("{actions:?}");
        };
        assert!(made == freed && made.bytes == 1000 && made.stream != 0 && device == GPU);
        assert_eq!((events[0].address, events[0].reserved), (Some(address), Some(reserved)));
        Ok(())
    })
}
