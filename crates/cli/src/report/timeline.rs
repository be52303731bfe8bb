//! Memory along one axis, in a bounded number of buckets that lose no peak.

use serde_json::{Value, json};

use super::device::Source;

/// Two to four for each pixel of the chart, which leaves some detail to zoom into.
const MAX_BUCKETS: u64 = 4096;

/// A device's totals after an event.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    pub live: u64,
    /// Reserved, by the trace.
    pub noted: Option<u64>,
    /// Reserved, by the dry run.
    pub replayed: Option<u64>,
}

impl Sample {
    /// The higher of each figure.
    pub fn max(self, other: Self) -> Self {
        Self {
            live: self.live.max(other.live),
            noted: self.noted.max(other.noted),
            replayed: self.replayed.max(other.replayed),
        }
    }
}

#[derive(Clone, Copy)]
struct Bucket {
    index: u64,
    most: Sample,
    least_live: u64,
    last_live: u64,
}

impl Bucket {
    /// Takes in a bucket that is not earlier, if it has the same index.
    fn absorb(&mut self, later: &Self) -> bool {
        let is_same = self.index == later.index;
        if is_same {
            self.most = self.most.max(later.most);
            self.least_live = self.least_live.min(later.least_live);
            self.last_live = later.last_live;
        }
        is_same
    }
}

/// The buckets that have samples, in order. Their width doubles whenever the axis outgrows them.
#[derive(Default)]
pub struct Timeline {
    buckets: Vec<Bucket>,
    /// A bucket is `1 << shift` wide.
    shift: u32,
}

impl Timeline {
    /// Adds a sample at `position`, which is not before the last one.
    pub fn add(&mut self, position: u64, sample: Sample) {
        while position >> self.shift >= MAX_BUCKETS {
            self.shift += 1;
            self.buckets.iter_mut().for_each(|bucket| bucket.index /= 2);
            self.buckets.dedup_by(|later, earlier| earlier.absorb(later));
        }
        let (index, live) = (position >> self.shift, sample.live);
        let bucket = Bucket { index, most: sample, least_live: live, last_live: live };
        if !self.buckets.last_mut().is_some_and(|last| last.absorb(&bucket)) {
            self.buckets.push(bucket);
        }
    }

    /// Each bucket as `[index, least live, most live, last live, most reserved]`.
    pub fn to_json(&self, source: Option<Source>) -> Value {
        let buckets = self.buckets.iter().map(|&Bucket { index, most, least_live, last_live }| {
            let reserved = source.and_then(|source| match source {
                Source::Trace => most.noted,
                Source::DryRun => most.replayed,
            });
            json!([index, least_live, most.live, last_live, reserved])
        });
        json!({ "width": 1_u64 << self.shift, "buckets": buckets.collect::<Value>() })
    }
}
