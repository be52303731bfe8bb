//! The use sets of blocks that no cache may take: those on foreign streams, on several, or in a graph.
//!
//! The invariant: a block is either untracked, and used only on the timeline that made it, or every timeline
//! that may have work on it is in its set. The first in a set is the one that made the block.

use std::collections::HashMap;
use std::sync::Arc;

use super::cache::BlockId;
use super::placer::Placer;
use crate::cuda::order::{
    Key, Resolved, ReuseCost, StreamHandle, StreamName, SyncPoint, TimelineId, Timelines, UseKind,
    UseSet, driver_stream, is_retired,
};
use crate::storage::{Error, Stream};

/// Each timeline with the stream that fed it, which is `None` where the pool need not keep one.
type Users = UseSet<TimelineId, Option<Stream>>;

/// Users that have left a set. Dropping one may destroy its stream, so that is done without the lock.
pub type Released = Vec<(TimelineId, Option<Stream>)>;

#[derive(Debug, Default)]
pub struct BlockUses {
    sets: HashMap<BlockId, Users>,
    /// How many entries of the sets hold each counted stream, by its address.
    holders: HashMap<usize, usize>,
    waits: u64,
}

fn address_of(stream: Option<&Stream>) -> Option<usize> {
    Some(Arc::as_ptr(stream?.queue()?).addr())
}

impl BlockUses {
    /// How often a stream has been made to wait for another's use.
    pub fn waits(&self) -> u64 {
        self.waits
    }

    /// The block of each entry of each set.
    pub fn entries(&self) -> impl Iterator<Item = BlockId> {
        self.sets.iter().flat_map(|(&id, users)| users.iter().map(move |_| id))
    }

    /// Adds `timeline`, fed by `stream`, to the block's set, and says whether it is new there.
    pub fn track(
        &mut self,
        placer: &mut Placer,
        id: BlockId,
        timeline: TimelineId,
        stream: Option<&Stream>,
    ) -> bool {
        let users = self.sets.entry(id).or_default();
        if users.get(&timeline).is_some() {
            return false;
        }
        users.add(timeline, || stream.cloned());
        if let Some(address) = address_of(stream) {
            *self.holders.entry(address).or_default() += 1;
        }
        placer.timelines_mut()[timeline].retain();
        placer.headers().get(id).track();
        true
    }

    /// Starts the set of a block that has none.
    pub fn track_maker(&mut self, placer: &mut Placer, id: BlockId) {
        let header = placer.headers().get(id);
        if !header.is_tracked() {
            self.track(placer, id, header.timeline(), None);
        }
    }

    /// Undoes [`track`](Self::track) for users that have left their set.
    fn release(&mut self, timelines: &mut Timelines, users: Released) -> Released {
        for (timeline, stream) in &users {
            timelines[*timeline].release();
            if let Some(address) = address_of(stream.as_ref()) {
                let holders = self.holders.get_mut(&address).expect("the user was counted");
                *holders -= 1;
                if *holders == 0 {
                    self.holders.remove(&address);
                }
            }
        }
        users
    }

    /// Notes that work on `stream` uses a block, and orders it after the uses that it conflicts with. With
    /// no `kind`, the caller does the ordering.
    pub fn add(
        &mut self,
        placer: &mut Placer,
        id: BlockId,
        stream: &Stream,
        kind: Option<UseKind>,
    ) -> Result<Released, Error> {
        let (user, header) = (placer.resolve(stream)?, placer.headers().get(id));
        if !header.is_tracked() && header.timeline() == user.timeline {
            return Ok(Released::new());
        }
        self.track_maker(placer, id);
        // First, so that the timeline stays open while others are resolved.
        let is_new = self.track(placer, id, user.timeline, Some(stream));
        let follows = kind.is_some() && !placer.timelines()[user.timeline].is_graph();
        // Before the waits, which then cover all the work that these will ever have.
        let needless = if is_new { self.needless(placer, id, follows) } else { Vec::new() };
        let users = self.sets.get_mut(&id).expect("the block is tracked");
        if let Some(kind) = kind
            && !(kind == UseKind::Read && follows && users.may_read(&user.timeline))
        {
            for (&other, stream) in users.others(&user.timeline) {
                order_after(placer, user, other, stream.as_ref(), &mut self.waits)?;
            }
            users.note_ordered(&user.timeline, kind);
        }
        let gone = users.extract(|timeline, _| needless.contains(timeline));
        Ok(self.release(placer.timelines_mut(), gone))
    }

    /// The timelines that the block's set can do without, now that it has a new last user: a model's weights
    /// outlive many streams and graphs, and must not keep them all. `follows` says whether the new user is
    /// about to be ordered after the others.
    fn needless(&self, placer: &mut Placer, id: BlockId, follows: bool) -> Vec<TimelineId> {
        let users = self.sets[&id].iter();
        let between = users.clone().enumerate().take(users.len() - 1).skip(1);
        let needless = between.filter(|&(index, (&timeline, stream))| {
            if !placer.timelines()[timeline].is_graph() {
                return follows && self.is_retired(stream.as_ref());
            }
            placer.poll(timeline);
            let is_kept_earlier = || users.clone().take(index).any(|(_, it)| it == stream);
            placer.timelines()[timeline].is_released()
                && (is_kept_earlier() || self.is_retired(stream.as_ref()))
        });
        needless.map(|(_, (&timeline, _))| timeline).collect()
    }

    /// Whether only use sets hold `stream`, so that it will get no more work.
    fn is_retired(&self, stream: Option<&Stream>) -> bool {
        let Some(counted) = stream.and_then(Stream::queue) else {
            return false;
        };
        is_retired(
            || Arc::strong_count(counted) != self.holders[&Arc::as_ptr(counted).addr()],
            || stream.and_then(StreamHandle::of).is_some_and(|handle| handle.state().is_lent()),
        )
    }

    /// Frees a block behind all of its users. `home` is the stream that it was made on, unless that must
    /// not be called.
    pub fn free(&mut self, placer: &mut Placer, id: BlockId, home: Option<&Stream>) -> Released {
        self.track_maker(placer, id);
        let users = self.sets.remove(&id).unwrap_or_default().extract(|_, _| true);
        let mut points =
            Vec::from_iter(users.iter().map(|it| placer.timelines_mut().sync_point(it.0)));
        // A stream may have begun or ended a capture since it first used the block.
        let others = users.iter().filter_map(|it| it.1.as_ref()).filter(|&it| Some(it) != home);
        for stream in others.chain(home) {
            let now = add_present_work(placer, stream, &mut points);
            let fed = users.iter().filter(|it| it.1.as_ref().or(home) == Some(stream));
            if hides_real_work(placer.timelines(), now, fed.map(|it| it.0)) {
                let outside = timeline_outside_capture(placer, stream);
                points.push(placer.timelines_mut().sync_point(outside));
            }
        }
        let users = self.release(placer.timelines_mut(), users);
        let point = placer.timelines_mut().join(points);
        placer.free(id, point);
        users
    }
}

/// Has the later work of `user` follow what `other`, fed by `stream`, has been given so far.
fn order_after(
    placer: &mut Placer,
    user: Resolved<'_>,
    other: TimelineId,
    stream: Option<&Stream>,
    waits: &mut u64,
) -> Result<(), Error> {
    match (placer.timelines()[user.timeline].key(), placer.timelines()[other].key()) {
        (Some(Key::Capture(ours, _)), Some(Key::Capture(theirs, name))) if ours == theirs => {
            let stream = stream.expect("a capture's stream is kept");
            let stream = driver_stream(placer.memory().context(), stream)?;
            if StreamName::of(stream) != name {
                return Err(Error::Unsupported("following another thread's default stream"));
            }
            return Ok(user.stream.wait_for(stream)?);
        }
        // Whoever launches a graph orders it.
        (Some(Key::Capture(..)), _) | (_, Some(Key::Capture(..))) => return Ok(()),
        _ => {}
    }
    let mut point = placer.timelines_mut().sync_point(other);
    match stream.filter(|_| placer.timelines()[other].owned().is_none()) {
        Some(stream) => {
            let theirs = placer.resolve(stream)?;
            if theirs.timeline == other {
                placer.timelines_mut().record_event(theirs)?;
            }
        }
        None => placer.timelines_mut().record_if_owned(other)?,
    }
    let timelines = placer.timelines_mut();
    if timelines[other].owned().is_some_and(|stream| stream.is_capturing()) {
        // The event that came just before the capture is after all of the stream's real work.
        point.epoch = timelines[other].last_recorded();
    }
    if timelines.cost(user.timeline, point) == ReuseCost::Impossible {
        return Err(Error::Unsupported(
            "following a foreign stream that is capturing, or another thread's default stream,",
        ));
    }
    Ok(timelines.follow(user, point, waits)?)
}

/// Adds a sync point for the timeline that `stream` feeds now, and returns that timeline if it can be told.
fn add_present_work(
    placer: &mut Placer,
    stream: &Stream,
    points: &mut Vec<SyncPoint>,
) -> Option<TimelineId> {
    let (resolved, timelines) = (placer.resolve(stream), placer.timelines_mut());
    match resolved {
        Ok(now) => {
            points.retain(|earlier| earlier.timeline != now.timeline);
            points.push(timelines.sync_point(now.timeline));
            timelines.record_if_foreign(now);
            return Some(now.timeline);
        }
        // Its capture has failed, and will never be a graph.
        Err(Error::Unsupported(_)) => {}
        // The driver would say nothing, as in a host callback: it may be in any capture.
        Err(_) => {
            for id in timelines.ids() {
                points.extend(timelines[id].may_be_capturing().then(|| timelines.sync_point(id)));
            }
        }
    }
    None
}

/// Whether a stream may have used a block outside any capture, with no sync point to cover that work.
///
/// `fed` has the stream's timelines in the block's set, and `now` the one that it is on at the free. If all
/// are captures, and one has ended, the stream may have used the block between that capture and this one.
fn hides_real_work(
    timelines: &Timelines,
    now: Option<TimelineId>,
    mut fed: impl Iterator<Item = TimelineId> + Clone,
) -> bool {
    let is_graph = |id: TimelineId| timelines[id].is_graph();
    now.is_none_or(is_graph) && fed.clone().all(is_graph) && fed.any(|id| Some(id) != now)
}

/// The timeline of the real work on `stream`, as far as can be told without the driver.
fn timeline_outside_capture(placer: &Placer, stream: &Stream) -> TimelineId {
    let stream = driver_stream(placer.memory().context(), stream).ok();
    let timelines = placer.timelines();
    let is_its =
        |&id: &TimelineId| timelines[id].owned().is_some_and(|it| Some(it.stream()) == stream);
    timelines.ids().find(is_its).unwrap_or(TimelineId::UNKNOWN)
}
