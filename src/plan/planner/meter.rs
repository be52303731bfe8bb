//! Counts work, so that what the planner does never depends on how fast it runs.

use std::sync::atomic::{AtomicBool, Ordering};

/// Steps done and allowed. A step is about one visit to a node of a tree: some 10 ns.
pub struct Meter<'a> {
    spent: u64,
    limit: u64,
    stop: Option<&'a AtomicBool>,
}

impl<'a> Meter<'a> {
    pub fn new(limit: u64) -> Self {
        Self { spent: 0, limit, stop: None }
    }

    /// Also ends the work once `stop` is set.
    pub fn or_until(self, stop: &'a AtomicBool) -> Self {
        Self { stop: Some(stop), ..self }
    }

    /// Runs `work` with a limit of its own, and counts what it spends.
    pub fn within<T>(&mut self, limit: u64, work: impl FnOnce(&mut Self) -> T) -> T {
        let mut inner = Self { spent: 0, limit, stop: self.stop };
        let result = work(&mut inner);
        self.spent += inner.spent;
        result
    }

    /// Whether so many more steps are within the limit.
    pub fn affords(&self, steps: u64) -> bool {
        self.spent.saturating_add(steps) <= self.limit
    }

    pub fn spent(&self) -> u64 {
        self.spent
    }

    pub fn charge(&mut self, steps: usize) {
        self.spent += steps as u64;
    }

    /// `None` once the work must end.
    pub fn go_on(&self) -> Option<()> {
        // Relaxed: the flag publishes nothing.
        let stopped = self.stop.is_some_and(|stop| stop.load(Ordering::Relaxed));
        (self.spent <= self.limit && !stopped).then_some(())
    }
}
