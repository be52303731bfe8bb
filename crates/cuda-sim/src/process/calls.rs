//! How often each entry point was called.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use super::thread;
use crate::failure::matches;

/// The calls that take, place or give back memory.
pub const MEMORY_CALLS: &str = "cuMemAlloc*,cuMemFree*,cuMemAddress*,cuMemCreate,cuMemRelease,cuMemMap,cuMemUnmap,\
    cuMemSetAccess,cuMemHostAlloc,cuMemHostRegister,cuMemHostUnregister,cuMemPoolTrimTo";

/// Threads count apart, so that a benchmark of two does not time a shared cache line.
const SHARDS: usize = 8;

#[repr(align(128))]
struct Shard(AtomicU64);

/// An entry point. Its counts order nothing.
pub struct Call {
    pub name: &'static str,
    counts: [Shard; SHARDS],
    listed: Once,
}

/// Those that have been called.
fn list() -> MutexGuard<'static, Vec<&'static Call>> {
    static LIST: Mutex<Vec<&'static Call>> = Mutex::new(Vec::new());
    LIST.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Call {
    pub const fn new(name: &'static str) -> Self {
        Self { name, counts: [const { Shard(AtomicU64::new(0)) }; SHARDS], listed: Once::new() }
    }

    pub fn count(&'static self) {
        self.listed.call_once(|| list().push(self));
        self.counts[thread::id() as usize % SHARDS].0.fetch_add(1, Relaxed);
    }

    fn total(&self) -> u64 {
        self.counts.iter().map(|shard| shard.0.load(Relaxed)).sum()
    }
}

pub fn total(pattern: &str) -> u64 {
    list().iter().filter(|call| matches(pattern, call.name)).map(|call| call.total()).sum()
}

pub fn by_name() -> BTreeMap<&'static str, u64> {
    let mut counts = BTreeMap::new();
    list()
        .iter()
        .filter(|call| call.total() > 0)
        .for_each(|call| *counts.entry(call.name).or_default() += call.total());
    counts
}

pub fn reset() {
    list().iter().flat_map(|call| &call.counts).for_each(|shard| shard.0.store(0, Relaxed));
}
