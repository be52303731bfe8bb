//! Keeps the heap far from the kernel's limit on a process's mappings.

use crate::os::{Os, blank};
use crate::policy::tuning::SPLITS_PER_COUNT;
use crate::sync::{AtomicIsize, Relaxed};

const FREE: isize = SPLITS_PER_COUNT as isize;

/// A budget of calls that may cut a mapping in three: moves, advice and unmapping.
pub struct SplitBudget {
    /// Such calls so far, less those that counting the mappings has allowed.
    spent: AtomicIsize,
}
blank!(SplitBudget { spent });

impl SplitBudget {
    /// Pays for one call, if it can. While it cannot, it counts again after every so many refusals.
    pub fn spend(&self, os: &impl Os) -> bool {
        let over = self.spent.fetch_add(1, Relaxed) - FREE;
        if over < 0 || over % (8 * FREE) != 0 {
            return over < 0;
        }
        let calls = (os.spare_mappings() / 2) as isize;
        if calls >= FREE {
            self.spent.store(FREE - calls, Relaxed);
        }
        calls >= FREE
    }

    /// Ends a spell of refusals, because there are fewer mappings now: the next call counts again.
    pub fn note_merge(&self) {
        self.spent.fetch_min(FREE, Relaxed);
    }
}
