//! Which ids a trace has allocated, to tell a double free from an unknown id.

use std::collections::BTreeMap;

use super::Cause;

/// Ids that count up are one run. Ids that are addresses would take memory without bound, for
/// the sake of an error message.
const MAX_RUNS: usize = 4096;

#[derive(Debug, Default)]
pub struct SeenIds {
    /// The first and last id of each run of consecutive ones.
    runs: BTreeMap<u64, u64>,
    forgot_some: bool,
}

impl SeenIds {
    pub fn insert(&mut self, id: u64) {
        let has_room = self.runs.len() < MAX_RUNS;
        match self.runs.range_mut(..=id).next_back() {
            Some((_, last)) if id <= last.saturating_add(1) => *last = id.max(*last),
            _ if has_room => _ = self.runs.insert(id, id),
            _ => self.forgot_some = true,
        }
    }

    /// What is wrong with freeing `id`, which is not live.
    pub fn explain_free(&self, id: u64) -> Cause {
        match self.runs.range(..=id).next_back() {
            Some((_, &last)) if id <= last => Cause::DoubleFree(id),
            _ if self.forgot_some => Cause::NotLive(id),
            _ => Cause::UnknownId(id),
        }
    }
}
