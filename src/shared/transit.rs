//! The count of a segment's tickets that are on their way to another process.
//!
//! The kernel counts holders, but cannot see a name that sits in a queue. This count can, and
//! because a killed process never lowers it, it lapses.

use core::time::Duration;

use crate::sync::{AtomicU64, Relaxed};

/// The longest that a ticket may keep a segment alive.
pub const MAX_LAPSE: Duration = Duration::from_secs(24 * 60 * 60);

/// No ticket sets a deadline this many seconds ahead. Such a one is from before a reboot, or is
/// garbage, and must not keep a segment for good.
const HORIZON: u64 = 2 * MAX_LAPSE.as_secs();

const COUNT_BITS: u32 = 20;
const ROUND_BITS: u32 = 12;

/// The most tickets that one segment can have in transit.
pub const MAX_TICKETS: u32 = (1 << COUNT_BITS) - 1;

/// Which run of the count a ticket belongs to. A lapse starts a new round, so that a ticket that
/// turns up late cannot take a newer one's count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Round(pub(super) u16);

impl Round {
    const MASK: u16 = (1 << ROUND_BITS) - 1;

    fn next(self) -> Self {
        Self((self.0 + 1) & Self::MASK)
    }
}

/// One value of the word. Every bit pattern is valid, since a peer can write any.
#[derive(Clone, Copy, Debug)]
pub struct Tickets {
    /// Bits 0 to 19.
    count: u32,
    /// Bits 20 to 31.
    round: Round,
    /// Bits 32 to 63: the second, on the monotonic clock, at which `count` lapses.
    deadline: u32,
}

impl Tickets {
    pub(super) fn unpack(word: u64) -> Self {
        Self {
            count: word as u32 & MAX_TICKETS,
            round: Round((word >> COUNT_BITS) as u16 & Round::MASK),
            deadline: (word >> (COUNT_BITS + ROUND_BITS)) as u32,
        }
    }

    fn pack(self) -> u64 {
        u64::from(self.count)
            | u64::from(self.round.0) << COUNT_BITS
            | u64::from(self.deadline) << (COUNT_BITS + ROUND_BITS)
    }

    /// How many tickets keep the segment alive at `now`.
    pub fn live(self, now: Duration) -> u32 {
        let left = u64::from(self.deadline).saturating_sub(now.as_secs());
        if (1..=HORIZON).contains(&left) {
            self.count
        } else {
            0
        }
    }
}

/// The word, as it lies in a segment's header.
///
/// Every access is relaxed, because the word publishes nothing. It changes only under a holder's
/// shared file lock and is acted on only under the exclusive one, and the kernel orders those.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Transit(AtomicU64);

impl Transit {
    /// Counts a ticket from `now` until at least `lapse` later, unless the count is full.
    pub fn issue(&self, now: Duration, lapse: Duration) -> Option<Round> {
        let end = now + lapse.min(MAX_LAPSE);
        let second = end.as_secs() + u64::from(end.subsec_nanos() > 0);
        let deadline = u32::try_from(second).unwrap_or(u32::MAX);
        let issued = self.update(|old| match old.live(now) {
            MAX_TICKETS => None,
            0 => Some(Tickets {
                count: 1,
                round: if old.count == 0 {
                    old.round
                } else {
                    old.round.next()
                },
                deadline,
            }),
            live => Some(Tickets {
                count: live + 1,
                round: old.round,
                deadline: deadline.max(old.deadline),
            }),
        });
        issued.map(|tickets| tickets.round)
    }

    /// Takes back the count of a ticket that was issued in `round`, if that round still runs.
    pub fn redeem(&self, round: Round) {
        self.update(|old| {
            let count = old.count.checked_sub(1)?;
            (old.round == round).then_some(Tickets { count, ..old })
        });
    }

    /// The present value.
    pub fn load(&self) -> Tickets {
        Tickets::unpack(self.0.load(Relaxed))
    }

    /// Applies `change` atomically, and returns what it stored.
    fn update(&self, change: impl Fn(Tickets) -> Option<Tickets>) -> Option<Tickets> {
        let mut word = self.0.load(Relaxed);
        loop {
            let new = change(Tickets::unpack(word))?;
            match self.0.compare_exchange(word, new.pack(), Relaxed, Relaxed) {
                Ok(_) => return Some(new),
                Err(current) => word = current,
            }
        }
    }
}

#[cfg(all(test, not(tensalloc_loom)))]
mod tests {
    use super::*;

    const fn second(n: u64) -> Duration {
        Duration::from_secs(n)
    }

    #[test]
    fn a_count_lasts_its_lapse_and_under_a_second_more() {
        let transit = Transit::default();
        transit.issue(Duration::from_millis(10_500), second(2));
        assert_eq!(transit.load().live(Duration::from_millis(12_999)), 1);
        assert_eq!(transit.load().live(second(13)), 0);
    }

    #[test]
    fn a_full_count_refuses_rather_than_wraps() {
        let transit = Transit(AtomicU64::new(100 << 32 | u64::from(MAX_TICKETS)));
        assert_eq!(transit.issue(second(1), second(1)), None);
        assert_eq!(transit.load().live(second(1)), MAX_TICKETS);
    }

    #[test]
    fn an_empty_count_does_not_underflow() {
        let transit = Transit::default();
        transit.redeem(transit.issue(second(1), second(9)).unwrap());
        transit.redeem(Round(0));
        assert_eq!(transit.load().live(second(1)), 0);
    }

    #[test]
    fn garbage_counts_as_lapsed() {
        let transit = Transit(AtomicU64::new(u64::MAX));
        assert_eq!(transit.load().live(second(1)), 0);
        assert_eq!(transit.issue(second(1), second(1)), Some(Round(0)));
        assert_eq!(transit.load().live(second(1)), 1);
    }
}
