//! The count of a segment's tickets that are on their way to another process.
//!
//! The kernel counts holders, but cannot see a name that sits in a queue. This count can, and
//! because a killed process never lowers it, it lapses.

use core::time::Duration;

use super::weight::Weight;
use crate::sync::{AtomicU64, Relaxed};

/// The longest that a ticket may keep a segment alive.
pub const MAX_LAPSE: Duration = Duration::from_secs(24 * 60 * 60);

/// No ticket sets a deadline this far ahead. Such a one is from before a reboot, or is garbage, and
/// must not keep a segment for good.
const HORIZON: Duration = MAX_LAPSE.saturating_mul(2);

/// A copy of a [`Transit`]. Every bit pattern is valid, since a peer can write any.
#[derive(Clone, Copy, Debug)]
pub struct Tickets {
    /// The sum of the weights of the tickets not yet redeemed.
    pub count: u64,
    /// When the count lapses, in nanoseconds on the monotonic clock.
    pub deadline: u64,
}

impl Tickets {
    /// Whether they keep the segment alive at `now`.
    pub fn are_live(self, now: Duration) -> bool {
        self.count != 0 && is_ahead(self.deadline, now)
    }
}

fn is_ahead(deadline: u64, now: Duration) -> bool {
    let left = Duration::from_nanos(deadline).saturating_sub(now);
    !left.is_zero() && left <= HORIZON
}

/// The count and its deadline, as they lie in a segment's header.
///
/// Every access is relaxed, and the two words need not change together. They change only under a
/// holder's shared file lock and are acted on only under the exclusive one, and the kernel orders
/// those.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Transit {
    count: AtomicU64,
    deadline: AtomicU64,
}

impl Transit {
    /// Counts a ticket from `now` until at least `lapse` later.
    pub fn issue(&self, weight: Weight, now: Duration, lapse: Duration) {
        let end = (now + lapse.min(MAX_LAPSE)).as_nanos() as u64;
        let postpone = |old| (old < end || !is_ahead(old, now)).then_some(end);
        let _ = self.deadline.fetch_update(Relaxed, Relaxed, postpone);
        self.count.fetch_add(weight.0, Relaxed);
    }

    /// Takes a ticket off the count.
    pub fn redeem(&self, weight: Weight) {
        self.count.fetch_sub(weight.0, Relaxed);
    }

    /// The present value.
    pub fn load(&self) -> Tickets {
        Tickets { count: self.count.load(Relaxed), deadline: self.deadline.load(Relaxed) }
    }
}

#[cfg(all(test, not(tensalloc_loom)))]
mod tests {
    use super::*;

    const fn second(n: u64) -> Duration {
        Duration::from_secs(n)
    }

    #[test]
    fn a_count_lasts_exactly_its_lapse() {
        let transit = Transit::default();
        transit.issue(Weight(7), second(10), second(2));
        assert!(transit.load().are_live(Duration::from_millis(11_999)));
        assert!(!transit.load().are_live(second(12)));
    }

    #[test]
    fn garbage_counts_as_lapsed() {
        let transit = Transit { count: u64::MAX.into(), deadline: u64::MAX.into() };
        assert!(!transit.load().are_live(second(1)));
        transit.issue(Weight(7), second(1), second(1));
        assert!(transit.load().are_live(second(1)));
        assert!(!transit.load().are_live(second(2)));
    }
}
