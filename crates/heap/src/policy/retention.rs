//! How much unused memory a busy program keeps.
//!
//! None, until it has come back for some that was taken from it. From then on the heap stays as large
//! as it became again, for twice as long as the program was away, and longer if it keeps returning.

use core::time::Duration;

use super::tuning::{LONGEST_ABSENCE, SMALL_HEAP};

/// What has been learnt about a program. Sizes are in pages, and times in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    /// The heap's size before and after the last large purge, and when the program left that memory.
    before: usize,
    after: usize,
    left_at: usize,
    /// The size below which nothing is purged.
    floor: usize,
    /// The use that shows the floor to be still wanted, when that was last seen, and how long it holds.
    proof: usize,
    proved_at: usize,
    patience: usize,
}

impl Retention {
    pub const WORDS: usize = 7;

    pub fn from_words(
        [before, after, left_at, floor, proof, proved_at, patience]: [usize; Self::WORDS],
    ) -> Self {
        Self { before, after, left_at, floor, proof, proved_at, patience }
    }

    pub fn to_words(self) -> [usize; Self::WORDS] {
        [
            self.before,
            self.after,
            self.left_at,
            self.floor,
            self.proof,
            self.proved_at,
            self.patience,
        ]
    }

    /// Whether the program has shown that it returns for its memory.
    pub fn is_holding(self) -> bool {
        self.floor > 0
    }

    /// Called once in each `period`, when `stale` of the `resident` pages have been free for all of
    /// the last. Says how many of those to purge.
    pub fn surplus(
        &mut self,
        now: Duration,
        period: Duration,
        resident: usize,
        stale: usize,
    ) -> usize {
        let [now, period, longest] =
            [now, period, LONGEST_ABSENCE].map(|time| time.as_millis() as usize);
        let away = now.saturating_sub(self.left_at);
        let regained = resident.min(self.before);
        if away <= longest && regained >= self.after.max(self.floor) + SMALL_HEAP {
            (self.floor, self.proof) = (regained, self.after.midpoint(regained));
            (self.proved_at, self.patience) = (now, 2 * (away + 2 * period));
        }
        if resident.saturating_sub(stale) >= self.proof {
            self.proved_at = now;
        }
        // The program has been away for all the time that its memory was held in vain.
        let mut since = now;
        if self.is_holding() && now.saturating_sub(self.proved_at) > self.patience {
            since = self.proved_at;
            *self = Self::default();
        }
        let surplus = stale.min(resident.saturating_sub(self.floor));
        if surplus >= SMALL_HEAP {
            // Memory that was freed together can go over two periods.
            let continues = self.before > 0 && away <= 2 * period;
            self.before = resident.max(if continues { self.before } else { 0 });
            (self.after, self.left_at) = (resident - surplus, since);
        }
        surplus
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: Duration = Duration::from_secs(5);

    /// The heap's size at the start of each period, if the program needs `need(period)` pages in it.
    fn sizes(periods: u32, need: impl Fn(u32) -> usize) -> Vec<usize> {
        let (mut retention, mut resident) = (Retention::default(), 0);
        let step = |period| {
            let at_start = resident;
            resident = need(period).max(resident);
            let stale = resident - need(period);
            resident -= retention.surplus(PERIOD * (period + 1), PERIOD, resident, stale);
            at_start
        };
        (0..periods).map(step).collect()
    }

    #[test]
    fn one_burst_goes_at_once() {
        assert_eq!(sizes(4, |period| if period == 0 { 90_000 } else { 10 }), [0, 90_000, 10, 10]);
    }

    #[test]
    fn a_step_a_minute_is_warm_from_the_third_until_the_steps_end() {
        let sizes =
            sizes(200, |period| if period % 12 == 0 && period <= 120 { 90_000 } else { 10 });
        assert_eq!(sizes[12], 10);
        assert!(sizes[24..=132].iter().all(|&size| size == 90_000));
        assert_eq!(sizes[160], 10);
    }

    #[test]
    fn only_what_the_program_returns_for_is_kept() {
        let need = |period| match period {
            0 => 900_000,
            _ if period % 12 == 0 => 90_000,
            _ => 10,
        };
        let sizes = sizes(29, need);
        assert_eq!(sizes[24], 90_000);
    }
}
