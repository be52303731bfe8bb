//! Looks for a smaller plan than the greedy one.

use std::time::Duration;

/// How far a search has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The [total](super::Plan::total) of the best plan so far.
    pub total: u64,
    /// How much of the budget is spent.
    pub elapsed: Duration,
}
