//! When the reclaimer looks for the program's writes.
//!
//! It keeps up with a program that writes, and backs off from one that has stopped. It spends at most half of
//! its time on looks that find a writer, and a quarter on others.

use core::time::Duration;

use super::tuning::FOLLOW_PAUSE;

#[derive(Default)]
pub struct Pacer {
    last_look: Duration,
    /// The least time from that to the next.
    rest: Duration,
    /// The time from that to the next, if one is wanted.
    pause: Option<Duration>,
}

impl Pacer {
    pub fn may_look(&self, now: Duration) -> bool {
        now >= self.last_look + self.rest
    }

    pub fn next_look(&self) -> Duration {
        self.pause
            .map_or(Duration::MAX, |pause| self.last_look.saturating_add(pause.max(self.rest)))
    }

    /// Records a look that took `cpu`. `is_writing` is `None` if there was nothing to look for.
    pub fn note_look(&mut self, now: Duration, cpu: Duration, is_writing: Option<bool>) {
        let longer = self.pause.map_or(FOLLOW_PAUSE, |last| last.saturating_add(last / 2));
        self.pause = is_writing.map(|is_writing| if is_writing { FOLLOW_PAUSE } else { longer });
        // A look that finds a writer spares it faults that would take longer than the look did.
        let rest = if is_writing == Some(true) { cpu } else { 3 * cpu };
        (self.last_look, self.rest) = (now, rest.max(FOLLOW_PAUSE / 2));
    }

    /// Asks for a look soon, because there is a new block.
    pub fn hurry(&mut self) {
        self.pause = Some(FOLLOW_PAUSE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn looks_thin_out_when_they_find_nothing_or_cost_much() {
        let (mut pacer, now) = (Pacer::default(), Duration::ZERO);
        (0..20).for_each(|_| pacer.note_look(now, Duration::ZERO, Some(false)));
        assert!(pacer.next_look() > Duration::from_secs(1));
        pacer.hurry();
        assert_eq!(pacer.next_look(), FOLLOW_PAUSE);
        pacer.note_look(now, 10 * FOLLOW_PAUSE, Some(true));
        assert_eq!(pacer.next_look(), 10 * FOLLOW_PAUSE);
        pacer.note_look(now, 10 * FOLLOW_PAUSE, Some(false));
        assert_eq!(pacer.next_look(), 30 * FOLLOW_PAUSE);
        assert!(!pacer.may_look(29 * FOLLOW_PAUSE));
        pacer.note_look(now, Duration::ZERO, None);
        assert_eq!(pacer.next_look(), Duration::MAX);
    }
}
