//! The lanes that have used each tracked block, and forgetting those that no longer matter.
//!
//! A block such as a model's weights outlives many streams and graphs, and must not keep them all.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{Ordering::Acquire, fence};

use super::mark::LaneId;
use super::state::State;
use super::stream::Own;
use super::tickets::PieceId;
use crate::storage::Stream;

/// A lane that has used a block, and the stream that fed it.
#[derive(Clone, Debug)]
pub struct User {
    pub lane: LaneId,
    /// `None` for the pool's own stream on which the block was made.
    pub stream: Option<Stream>,
    /// Whether the lane follows every write of the block, so that it may read without a wait.
    pub may_read: bool,
}

impl User {
    /// Tells counted streams apart.
    fn key(&self) -> Option<usize> {
        Some(Arc::as_ptr(self.stream.as_ref()?.queue()?).addr())
    }
}

/// How many users hold each counted stream.
#[derive(Debug, Default)]
pub struct Holds(HashMap<usize, usize>);

impl Holds {
    /// Whether only users hold this one's stream, so that it will get no more work.
    fn is_retired(&self, user: &User) -> bool {
        let Some((queue, key)) = user.stream.as_ref().and_then(Stream::queue).zip(user.key())
        else {
            return false;
        };
        let retired = Arc::strong_count(queue) == self.0[&key]
            && queue.downcast_ref::<Own>().is_none_or(|own| !own.queue.is_lent());
        // Unmodelled Acquire: it pairs with the drop of the standard library's `Arc`, for the work
        // that the last holder queued.
        fence(Acquire);
        retired
    }
}

impl State {
    /// Notes that `lane`, fed by `stream`, uses the block, and says whether that is news.
    pub fn track(&mut self, id: PieceId, lane: LaneId, stream: Option<&Stream>) -> bool {
        let users = self.records.entry(id).or_default();
        if users.iter().any(|user| user.lane == lane) {
            return false;
        }
        let user = User { lane, stream: stream.cloned(), may_read: users.is_empty() };
        if let Some(key) = user.key() {
            *self.holds.0.entry(key).or_default() += 1;
        }
        users.push(user);
        self.order[lane].users += 1;
        self.tickets.get(id).track();
        true
    }

    /// Undoes [`track`](Self::track) for a user that has left its record.
    pub fn untrack(&mut self, user: &User) {
        self.order[user.lane].users -= 1;
        if let Some(key) = user.key() {
            let holds = self.holds.0.get_mut(&key).expect("the user was counted");
            *holds -= 1;
            if *holds == 0 {
                self.holds.0.remove(&key);
            }
        }
    }

    /// The lanes that the block's record can do without, now that it has a new last user. `follows`
    /// says whether that one is about to be ordered after the other streams.
    pub fn needless_users(&mut self, id: PieceId, follows: bool) -> Vec<LaneId> {
        // The first user is the lane that made the block.
        let between = 1..self.records[&id].len() - 1;
        let is_needless = |index: usize| {
            let lane = self.records[&id][index].lane;
            if self.order[lane].is_graph() {
                self.poll(lane);
            }
            let (earlier, user) = (&self.records[&id][..index], &self.records[&id][index]);
            let needless = if self.order[lane].is_graph() {
                self.order[lane].is_released()
                    && (earlier.iter().any(|it| it.stream == user.stream)
                        || self.holds.is_retired(user))
            } else {
                follows && self.holds.is_retired(user)
            };
            needless.then_some(lane)
        };
        between.filter_map(is_needless).collect()
    }

    /// Takes `lanes` out of the block's record, and returns their users.
    pub fn forget_users(&mut self, id: PieceId, lanes: &[LaneId]) -> Vec<User> {
        if lanes.is_empty() {
            return Vec::new();
        }
        let users = self.records.get_mut(&id).expect("the block is tracked");
        let forgotten: Vec<_> = users.extract_if(.., |user| lanes.contains(&user.lane)).collect();
        forgotten.iter().for_each(|user| self.untrack(user));
        forgotten
    }
}
