//! The requests of one run, and their plan.

use core::alloc::Layout;
use core::fmt;
use std::collections::BTreeMap;
use std::time::Duration;

use super::replay::{Request, Schedule};
use super::run::Lane;
use super::{Replay, ReplayStats};
use crate::plan::planner::{Buffer, PlanError, Problem};
use crate::storage::lock::Mutex;

/// The storages that a step made, and how long each lived. It comes from
/// [`Arena::record`](super::Arena::record).
#[must_use = "a recording does nothing until it is planned and replayed"]
pub struct Recording {
    pub(super) lanes: BTreeMap<Lane, Vec<Life>>,
    /// How many requests were made. Each is one tick.
    pub(super) clock: u64,
}

#[derive(Clone)]
pub struct Life {
    pub layout: Layout,
    pub start: u64,
    pub end: End,
}

#[derive(Clone, Copy)]
pub enum End {
    At(u64),
    /// Freed during the run, at a point that may vary.
    WithRun,
    /// Still live after the run.
    Outlives,
}

impl Recording {
    /// Gives each request a slot. The planner searches for at most `budget`; zero takes its first plan.
    ///
    /// A storage that outlived the run shares its slot with no other, so an output that is kept gets in
    /// the way of nothing but the same output of a later run.
    pub fn plan(&self, budget: Duration) -> Result<Replay, PlanError> {
        let (mut requests, mut lanes) = (Vec::new(), BTreeMap::new());
        let (mut size, mut align) = (0_usize, 1);
        let bytes = |count| usize::try_from(count).unwrap_or(usize::MAX);
        for (&lane, lives) in &self.lanes {
            let problem = Problem::new(lives.iter().map(|life| self.buffer(life)).collect())?;
            let share = budget.as_secs_f64() * lives.len() as f64 / self.clock as f64;
            let plan = problem.search(Duration::try_from_secs_f64(share).unwrap_or(budget))?;

            // A size that saturates is more than any arena accepts, so its offsets are never used.
            align = lives.iter().map(|life| life.layout.align()).fold(align, usize::max);
            let base = size.checked_next_multiple_of(align).unwrap_or(usize::MAX);
            size = base.saturating_add(bytes(plan.total()));
            lanes.insert(lane, requests.len()..requests.len() + lives.len());
            requests.extend(lives.iter().zip(plan.offsets()).map(|(life, &offset)| Request {
                layout: life.layout,
                offset: base.saturating_add(bytes(offset)),
            }));
        }
        let stats = Mutex::new(ReplayStats::default());
        Ok(Replay::new(Schedule { requests, lanes, size, align, stats }))
    }

    fn buffer(&self, life: &Life) -> Buffer {
        let lifetime = match life.end {
            End::At(end) => life.start..end,
            End::WithRun => life.start..self.clock,
            End::Outlives => 0..self.clock,
        };
        Buffer::new(lifetime, life.layout.size() as u64).aligned(life.layout.align() as u64)
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recording").field("requests", &self.clock).finish_non_exhaustive()
    }
}
