//! The calls by which allocators tell the profiler what they do.

use std::sync::Arc;
use std::time::Instant;

use super::inbox::Inbox;
use super::scope;
use crate::Device;
use crate::sync::{AtomicU64, Relaxed};

/// What the running profiler has yet to collect.
pub struct Pending {
    pub reports: Inbox<Report>,
    /// How many reports there was no memory for.
    pub lost: AtomicU64,
}

#[cfg(not(tensalloc_loom))]
pub static PENDING: Pending = Pending { reports: Inbox::new(), lost: AtomicU64::new(0) };
#[cfg(tensalloc_loom)]
loom::lazy_static! {
    pub static ref PENDING: Pending = Pending { reports: Inbox::new(), lost: AtomicU64::new(0) };
}

/// An event as its thread saw it, before it has an id or a total.
pub struct Report {
    pub call: Call,
    pub at: Instant,
    pub tag: Option<Arc<str>>,
    pub reserved: Option<usize>,
}

pub enum Call {
    Alloc { extent: Extent, stream: u64 },
    Free(Extent),
    OutOfMemory { device: Device, stream: u64, bytes: usize },
    Step,
}

/// What matches a free to its allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Extent {
    pub device: Device,
    pub address: usize,
    pub bytes: usize,
}

/// Whether a profiler is running: one relaxed load.
#[inline]
pub fn is_on() -> bool {
    // Other protocols' loom models must not gain ordering from the first use of a lazy static.
    !cfg!(tensalloc_loom) && PENDING.reports.is_open()
}

/// Reports a block, after allocating it and before anything can free it.
#[inline]
pub fn report_alloc(
    device: Device,
    stream: u64,
    address: usize,
    bytes: usize,
    reserved: impl FnOnce() -> Option<usize>,
) {
    if is_on() {
        send(Call::Alloc { extent: Extent { device, address, bytes }, stream }, reserved());
    }
}

/// Reports a block, as it was given to [`report_alloc`], before freeing it.
#[inline]
pub fn report_free(
    device: Device,
    address: usize,
    bytes: usize,
    reserved: impl FnOnce() -> Option<usize>,
) {
    if is_on() {
        send(Call::Free(Extent { device, address, bytes }), reserved());
    }
}

/// Reports a request that has failed for good.
#[inline]
pub fn report_out_of_memory(
    device: Device,
    stream: u64,
    bytes: usize,
    reserved: impl FnOnce() -> Option<usize>,
) {
    if is_on() {
        send(Call::OutOfMemory { device, stream, bytes }, reserved());
    }
}

#[inline]
pub fn report_step() {
    if is_on() {
        send(Call::Step, None);
    }
}

#[cold]
fn send(call: Call, reserved: Option<usize>) {
    let report = Report { call, at: Instant::now(), tag: scope::current_tag(), reserved };
    if PENDING.reports.push(report).is_err() {
        PENDING.lost.fetch_add(1, Relaxed);
    }
}
