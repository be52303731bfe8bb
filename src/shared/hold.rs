//! References to a range of a segment. The last one to a chunk frees its pages.

use core::ops::Range;
use std::sync::Arc;

use super::error::{Error, Refusal};
use super::header::Extent;
use super::mapping;
use super::process::Moment;
use super::segment::Segment;
use super::weight::Weight;
use crate::storage::Storage;

/// This process's reference to an extent.
pub struct Hold {
    segment: Arc<Segment>,
    extent: Extent,
    since: Moment,
}

impl Hold {
    /// For a pool, whose `extent` is in bounds, and in chunks that are unused or that it holds.
    /// Makes no system call.
    pub fn first(segment: Arc<Segment>, extent: Extent, now: Moment) -> Self {
        for chunk in segment.layout().chunks(extent) {
            segment.count(chunk).start();
        }
        Self { segment, extent, since: now }
    }

    /// For an `extent` that something else refers to, as a peer claims.
    pub fn join(segment: Arc<Segment>, extent: Extent) -> Result<Self, Refusal> {
        let since = Moment::now();
        retain(&segment, extent, Weight::HOLDER)?;
        Ok(Self { segment, extent, since })
    }

    /// As [`join`](Self::join), in a named segment, where the extent may lie past the file's end or
    /// have no room yet. Room is taken last, so that a refusal does not fill freed chunks again.
    pub fn join_named(segment: Arc<Segment>, extent: Extent) -> Result<Self, Error> {
        segment.verify_length()?;
        let hold = Self::join(segment, extent)?;
        hold.segment.verify(extent)?;
        Ok(hold)
    }

    pub fn into_storage(self) -> Result<Storage, Error> {
        let start = self.segment.data(self.extent.offset);
        // SAFETY: the extent was checked against the segment's mapping, which `self` keeps.
        unsafe { mapping::storage(start, self.extent.len as usize, self) }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // A fork copies a hold without counting it, so neither side may take it off. And if a named
        // segment was cut short, its counts are the first to go.
        let is_counted = self.segment.layout().chunked;
        if is_counted && !self.since.forked_since() && self.segment.verify_length().is_ok() {
            release(&self.segment, self.extent, Weight::HOLDER);
        }
    }
}

/// Checks `extent`, and adds a reference to all its chunks or to none.
pub fn retain(segment: &Segment, extent: Extent, weight: Weight) -> Result<(), Refusal> {
    segment.layout().check(extent)?;
    let chunks = segment.layout().chunks(extent);
    let retain = |&chunk: &u64| segment.count(chunk).retain(weight);
    match chunks.clone().find(|chunk| !retain(chunk)) {
        None => Ok(()),
        Some(freed) => {
            release_chunks(segment, chunks.start..freed, weight);
            Err(Refusal::Released)
        }
    }
}

/// Takes a reference off the chunks of an `extent` that is in bounds.
pub fn release(segment: &Segment, extent: Extent, weight: Weight) {
    release_chunks(segment, segment.layout().chunks(extent), weight);
}

fn release_chunks(segment: &Segment, chunks: Range<u64>, weight: Weight) {
    let free = |run| mapping::decommit(segment.file(), segment.layout().bytes_of(run));
    let mut run_start = chunks.start;
    for chunk in chunks.clone() {
        if !segment.count(chunk).release(weight) {
            free(run_start..chunk);
            run_start = chunk + 1;
        }
    }
    free(run_start..chunks.end);
}
