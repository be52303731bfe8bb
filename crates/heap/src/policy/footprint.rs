//! How far the heap may outgrow what the program uses.

use super::tuning::{Allowance, MOVE_SLACK, PURGE_SLACK, SPAN_SLACK};

/// The heap's size, in pages.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub resident: usize,
    /// The most that `resident` has been.
    pub peak: usize,
    /// The most that has been in use, since pages last went back to the kernel.
    pub peak_used: usize,
    pub limit: usize,
}

/// What to do with idle pages before a run's cold ones are faulted in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// Idle huge pages move under the run while the heap would be larger than this allows.
    pub slack: Allowance,
    /// The idle pages to purge after that.
    pub purge: usize,
}

impl Footprint {
    /// By how much `pages` more would outgrow the most ever used plus `slack`, or the limit.
    pub fn excess(self, pages: usize, slack: Allowance) -> usize {
        let allowed = self.peak_used + slack.of(self.peak_used);
        (self.resident + pages).saturating_sub(allowed.min(self.limit))
    }

    /// The idle pages that must go before `pages` more are faulted in, however much that costs later.
    pub fn bloat(self, pages: usize) -> usize {
        self.excess(pages, PURGE_SLACK)
    }

    /// The plan for a run of `pages`, of which `cold` are cold.
    ///
    /// A run that is larger than the whole heap has ever been gets no slack, and as many idle pages are
    /// purged as it adds to the peak. No loop keeps doing that, and its own faults cost about as much.
    pub fn plan(self, pages: usize, cold: usize) -> Plan {
        let lift = self.peak_used.saturating_sub(self.peak).min(cold);
        if pages >= self.peak && lift > MOVE_SLACK.of(self.peak) {
            Plan { slack: Allowance::NONE, purge: lift }
        } else {
            Plan { slack: MOVE_SLACK, purge: 0 }
        }
    }
}

/// Whether spans with `warm` pages, of which blocks take `used`, have too much room to let the heap grow.
pub fn are_spans_slack(warm: usize, used: usize) -> bool {
    warm.saturating_sub(used) > SPAN_SLACK.of(warm)
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEADY: Footprint =
        Footprint { resident: 100_000, peak: 100_000, peak_used: 100_000, limit: usize::MAX };

    #[test]
    fn a_little_growth_is_no_excess_unless_it_passes_the_limit() {
        assert_eq!(STEADY.excess(1000, MOVE_SLACK), 0);
        assert_eq!(STEADY.excess(5000, MOVE_SLACK), 5000 - MOVE_SLACK.of(100_000));
        assert_eq!(STEADY.bloat(5000), 0);
        assert_eq!(Footprint { limit: 100_400, ..STEADY }.bloat(1000), 600);
    }

    #[test]
    fn only_a_run_that_dwarfs_the_heap_purges() {
        let growing = Footprint { peak_used: 230_000, ..STEADY };
        assert_eq!(growing.plan(99_000, 99_000), Plan { slack: MOVE_SLACK, purge: 0 });
        assert_eq!(growing.plan(200_000, 200_000), Plan { slack: Allowance::NONE, purge: 130_000 });
    }
}
