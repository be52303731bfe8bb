//! How much memory a static plan of the device's blocks would take.

use std::time::Duration;

use serde_json::{Value, json};
use tensalloc::plan::{Buffer, PlanError, Problem};
use tensalloc::storage::ALIGN;

use super::life::{Life, Moment};
use super::sizes::{self, Sizes};

/// The most blocks that are planned, which takes a few seconds. Past it the smallest are left out,
/// as they would be left to an allocator in practice.
const MAX_BUFFERS: usize = 200_000;

#[derive(Default)]
pub struct Saving {
    buffers: Vec<Buffer>,
    /// This band of sizes and those below it are not planned. At first that is only size 0.
    left_out: usize,
}

impl Saving {
    pub fn add(&mut self, life: &Life, end: Moment) {
        if sizes::band(life.bytes) <= self.left_out {
            return;
        }
        let buffer = Buffer::new(life.born.event..end.event, life.bytes);
        self.buffers.push(buffer.aligned(ALIGN as u64));
        while self.buffers.len() > MAX_BUFFERS {
            self.left_out += 1;
            self.buffers.retain(|buffer| sizes::band(buffer.size) > self.left_out);
        }
    }

    pub fn finish(self, sizes: &Sizes, search_time: Duration) -> Value {
        let planned = self.buffers.len();
        if planned == 0 {
            let error = match self.left_out {
                0 => "there are no bytes to place".into(),
                _ => format!("over {MAX_BUFFERS} blocks are within half of the largest size"),
            };
            return json!({ "error": error });
        }
        let (count, peak) = sizes.up_to(self.left_out);
        let search = |problem: Problem| match problem.search(search_time) {
            // Under `ulimit -v`, there may be no room for their stacks.
            Err(PlanError::NoThreads(_)) => problem.greedy(),
            outcome => outcome,
        };
        match Problem::new(self.buffers).and_then(search) {
            Ok(plan) => json!({
                "bytes": plan.total(),
                "lowerBound": plan.lower_bound(),
                "blocks": planned,
                "rest": { "band": self.left_out, "count": count, "peak": peak },
            }),
            Err(error) => json!({ "error": error.to_string() }),
        }
    }
}
