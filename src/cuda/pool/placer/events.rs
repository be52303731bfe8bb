//! Learning which work is complete, so that its memory can serve any stream or go back to the driver.
//!
//! If the event for a free fails, other streams get that memory only after the stream's next call, or a
//! trim.

use super::{Account, IDLE_TIMELINES, Placer};
use crate::cuda::order::{HostWait, Kind, SyncPoint, TimelineId};
use crate::cuda::pool::cache::Drain;

impl Placer {
    /// Empties the caches, records the events that are lacking, and learns what has completed, for every
    /// timeline but `except`. Memory whose event fails stays with its timeline until the next time.
    pub(super) fn process_events(&mut self, except: Option<TimelineId>) {
        self.poll_device();
        for timeline in self.timelines.ids().filter(|&id| Some(id) != except) {
            let is_finished = match self.timelines[timeline].kind() {
                Kind::Owned(stream) => stream.is_abandoned(),
                Kind::Foreign | Kind::Pointers => {
                    timeline != TimelineId::UNKNOWN && self.timelines.open_count() > IDLE_TIMELINES
                }
                Kind::Graph(life) => life.is_over(),
                Kind::Vacant => continue,
            };
            let cache = self.accounts[timeline.index()].cache.as_ref();
            if is_finished || cache.is_some_and(|cache| !cache.seems_empty()) {
                self.drain(timeline, if is_finished { Drain::All } else { Drain::Seen });
            }
            if self.timelines[timeline].can_progress() {
                let _ = self.timelines.record_if_owned(timeline);
                self.poll(timeline);
            }
            if is_finished && self.timelines[timeline].is_idle() {
                self.timelines.close(timeline);
                self.accounts[timeline.index()] = Account::default();
            }
        }
        self.space.settle(&self.timelines, TimelineId::JOINED);
        let blocks = self.space.blocks();
        let joins = blocks.free_on(TimelineId::JOINED).filter_map(|id| blocks[id].sync_point());
        self.timelines.prune_joins(joins.chain(self.space.last_uses_of_stitches()));
    }

    /// Learns how far the work of `user` has got, and unmaps surplus stitches. It asks, and never waits.
    pub(super) fn evict_stitches(&mut self, user: TimelineId, may_ask_device: bool) {
        let _ = self.timelines.record_if_owned(user);
        self.poll(user);
        if may_ask_device && self.memory().peers().is_empty() {
            self.ask_device();
        }
        self.space.evict_surplus_stitches(&self.timelines);
    }

    /// Closes finished timelines, if many have been opened since the last time.
    pub(super) fn sweep(&mut self) {
        if self.timelines.open_count() > self.sweep_at {
            self.process_events(None);
            self.sweep_at = IDLE_TIMELINES.max(2 * self.timelines.open_count());
        }
    }

    /// Learns how far the work of one timeline has got.
    pub fn poll(&mut self, timeline: TimelineId) {
        self.space.poll(&mut self.timelines, timeline);
    }

    /// Whether an event on the device could free memory that `user` cannot have now.
    pub(super) fn would_gain_from_device_event(&self, user: TimelineId) -> bool {
        // A peer's streams may be using the memory too, and this device's event says nothing of them.
        self.memory().peers().is_empty() && self.timelines.others_await_device(user)
    }

    /// Lets the memory that is known by pointer change streams, once the device has done all that it has
    /// been given so far. It asks, and never waits: some of that work may not end until the host goes on.
    pub(super) fn ask_device(&mut self) {
        if self.timelines.record_device_event() {
            self.poll_device();
            self.space.settle(&self.timelines, TimelineId::JOINED);
        }
    }

    fn poll_device(&mut self) {
        while let Some(points) = self.timelines.poll_device() {
            self.complete(points);
        }
    }

    fn complete(&mut self, points: Vec<SyncPoint>) {
        for point in points {
            self.timelines.complete(point);
            self.space.settle(&self.timelines, point.timeline);
        }
    }

    /// The first half of a trim: frees every cached block, and says what the host is to wait for.
    pub fn begin_trim(&mut self) -> HostWait {
        self.timelines.ids().for_each(|timeline| self.drain(timeline, Drain::All));
        self.process_events(None);
        self.timelines.host_wait(self.space.memory().peers())
    }

    /// The second half, given what the wait has `proved`: releases all that is known to be idle, and says
    /// how many bytes.
    pub fn finish_trim(&mut self, proved: Vec<SyncPoint>) -> usize {
        self.complete(proved);
        self.process_events(None);
        self.space.unmap_stuck();
        let released = self.space.release_idle(&self.timelines);
        self.memory_mut().flush();
        released
    }

    /// For a pool that is being dropped, after a trim: releases its own graphs' memory, and its addresses.
    pub fn close(&mut self) {
        let graphs = self.timelines.finish_own_graphs();
        if !graphs.is_empty() {
            graphs.into_iter().for_each(|graph| self.space.settle(&self.timelines, graph));
            self.finish_trim(Vec::new());
        }
        self.memory_mut().close();
    }
}
