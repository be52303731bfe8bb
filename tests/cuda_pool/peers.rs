//! One pool's memory on another device's streams.

use std::ptr::NonNull;

use cuda_sim::{Config, Sim};
use tensalloc::cuda::Pool;
use tensalloc::internal::cuda::{Address, Context, OwnedStream, StreamRef};
use tensalloc::storage::{Allocator, Error, Stream};

use crate::support::*;

const LEN: usize = 8 * MIB;

#[test]
fn a_grant_covers_memory_that_is_present_new_and_stitched() -> Outcome {
    on_each(|_, pool| {
        let (stream, peer) = (pool.stream()?, OwnedStream::new(Context::open(1)?)?);
        let (first, present) = (stream.builder().zeroed(LEN)?, stream.builder().zeroed(LEN)?);
        pool.grant_access(1)?;
        drop(first);
        let stitched = stream.builder().zeroed(3 * LEN)?;
        stream.synchronize()?;
        for block in [&present, &stitched] {
            // SAFETY: the block's stream is idle, and the write is waited for.
            unsafe { peer.as_ref().fill(Address(block.as_ptr().addr() as u64), block.len(), 2) }?;
        }
        peer.as_ref().synchronize()?;
        assert_eq!(download(&present.view(..2)?)?, [2; 2]);
        Ok(())
    })
}

#[test]
fn a_peers_stream_gets_access_and_is_waited_for() -> Outcome {
    on_each(|_, pool| {
        let peer = Pool::new(1)?.stream()?;
        let block = scratch(&builder(pool, Stream::clone(&peer)), LEN)?;
        assert_eq!(scratch(&pool.stream()?.builder(), LEN)?, block);
        assert_eq!(pool.stats().stream_waits, 1);
        Ok(())
    })
}

#[test]
fn a_peers_stream_is_given_no_spare_event_of_the_pools_device() -> Outcome {
    on_each(|sim, pool| {
        scratch(&pool.stream()?.builder(), LEN)?;
        assert_eq!((trimmed(pool), sim.stats().events), (0, 1));
        let peer = Pool::new(1)?.stream()?;
        scratch(&builder(pool, Stream::clone(&peer)), LEN)?;
        sim.assert_clean();
        Ok(())
    })
}

#[test]
fn without_peer_access_only_copies_cross() -> Outcome {
    on(Config { peer_access: false, ..stalled() }, |_, pool| {
        assert!(matches!(pool.grant_access(1), Err(Error::Unsupported(_))));
        assert!(pool.grant_access(2).unwrap_err().to_string().contains("no GPU cuda:2"));
        pool.grant_access(0)?;

        let peer = Pool::new(1)?.stream()?;
        let refused = builder(pool, Stream::clone(&peer)).zeroed(1);
        assert!(matches!(refused, Err(Error::Unsupported(_))), "{refused:?}");
        let copy = peer.builder().copy_of(&pool.stream()?.builder().filled(3, 9)?)?;
        assert_eq!(download(&copy)?, [9; 3]);
        Ok(())
    })
}

#[test]
fn an_unidentified_stream_may_be_of_a_gpu_that_has_only_copied() -> Outcome {
    on(Config { peer_access: false, ..stalled() }, |_, pool| {
        let (home, other) = (pool.stream()?, Pool::new(1)?);
        let (known, unknown) = (other.stream()?, other.stream()?);
        let copy = known.builder().copy_of(&home.builder().zeroed(LEN)?)?;
        let block = allocate(pool, home.handle(), LEN)?;
        home.synchronize()?;
        known.synchronize()?;
        let end = |pool: &Pool, at| (pool.device(), NonNull::new(at).unwrap());
        // SAFETY: both blocks are idle, and the stream outlives them.
        unsafe {
            other.copy(end(pool, block), end(&other, copy.as_ptr()), LEN, &unknown)?;
            pool.record_pointer(block, unknown.handle(), None)?;
        }
        free(pool, block)?;
        assert_eq!(trimmed(pool), 0);
        Ok(())
    })
}

#[test]
fn a_peers_handle_is_recognised_once_its_device_has_a_global_pool() -> Outcome {
    alone(|| {
        let _sim = Sim::new(stalled());
        let (pool, peer) = (Pool::global(0)?, OwnedStream::new(Context::open(1)?)?);
        let (home, peer) = (Foreign::new()?, peer.as_ref());
        let block = allocate(pool, home.handle(), LEN)?;
        assert!(matches!(record(pool, block, peer.handle()), Err(Error::Unsupported(_))));

        Pool::global(1)?;
        assert_eq!(Pool::owning(block).map(Pool::ordinal), Some(0));
        record(pool, block, peer.handle())?;
        peer.wait_for(home.driver())?;
        // SAFETY: the write is ordered, and the pool has been told.
        unsafe { peer.fill(Address(block.addr() as u64), LEN, 2) }?;
        free(pool, block)?;
        assert!(Pool::owning(block).is_none());
        assert_ne!(scratch_raw(pool, home.handle(), LEN)?, block);
        Ok(())
    })
}

#[test]
fn a_null_stream_that_is_recorded_may_be_another_gpus() -> Outcome {
    alone(|| {
        let _sim = Sim::new(stalled());
        let (pool, home) = (Pool::global(0)?, StreamRef::legacy(Context::open(0)?));
        let peer = StreamRef::legacy(Context::open(Pool::global(1)?.ordinal())?);
        for device in [None, Some(1)] {
            let block = allocate(pool, home.handle(), LEN)?;
            // SAFETY: null is always a stream. The write is ordered, and the pool has been told.
            unsafe {
                pool.record_pointer(block, peer.handle(), device)?;
                peer.wait_for(home)?;
                peer.fill(Address(block.addr() as u64), LEN, 2)?;
            }
            free(pool, block)?;
            assert_ne!(allocate(pool, home.handle(), LEN)?, block);
        }
        Ok(())
    })
}
