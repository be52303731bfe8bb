//! The latest accesses to each physical byte, which is all that a race check needs.

use std::ops::Range;

use rangemap::RangeMap;

use super::clock::{Clock, Stamp};

/// How memory is accessed. Reads commute with reads, and atomic updates with their like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Read,
    Write,
    Atomic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub stamp: Stamp,
    pub mode: Mode,
    pub call: &'static str,
}

/// For each byte, its last write and the accesses since.
#[derive(Default)]
pub struct History(RangeMap<u64, Vec<Access>>);

impl History {
    /// An access to `bytes` that conflicts with one in `mode`, and is not among those `before` it.
    pub fn conflict(&self, bytes: &Range<u64>, mode: Mode, before: &Clock) -> Option<Access> {
        let mut earlier = self.0.overlapping(bytes).flat_map(|(_, accesses)| accesses);
        earlier
            .find(|it| (mode == Mode::Write || it.mode != mode) && !before.covers(it.stamp))
            .copied()
    }

    pub fn record(&mut self, bytes: &Range<u64>, access: Access, before: &Clock) {
        let mut kept = Vec::new();
        if access.mode != Mode::Write {
            for (range, accesses) in self.0.overlapping(bytes) {
                // What conflicts with an earlier access in the same mode conflicts with this one too.
                let others =
                    accesses.iter().filter(|it| it.mode != access.mode || !before.covers(it.stamp));
                let range = range.start.max(bytes.start)..range.end.min(bytes.end);
                kept.push((range, others.copied().chain([access]).collect()));
            }
        }
        self.0.insert(bytes.clone(), vec![access]);
        self.0.extend(kept);
    }

    pub fn forget(&mut self, bytes: Range<u64>) {
        self.0.remove(bytes);
    }
}
