//! What a cgroup's limit leaves to the heap's idle pages.

use core::time::Duration;

use super::tuning::{CGROUP_MARGIN, CONFINED_IDLE_ONE_IN, FASTEST_GROWTH};

/// A cgroup's limit and what is left under it, in pages.
#[derive(Clone, Copy, Debug)]
pub struct Headroom {
    pub limit: usize,
    pub left: usize,
}

impl Headroom {
    /// The room that lets the program grow unseen until the reclaimer next looks.
    pub fn margin(self) -> usize {
        CGROUP_MARGIN.min(self.limit / 2)
    }

    /// The least time in which the program could use up the room, or the margin.
    pub fn time_left(self) -> Duration {
        Duration::from_secs_f64(self.left.max(self.margin()) as f64 / FASTEST_GROWTH as f64)
    }

    /// Whether even the free pages inside spans should go.
    pub fn is_critical(self) -> bool {
        self.left < self.margin() / 4
    }

    /// How many of the `idle` pages must go. A few stay, or a program that lives inside the margin
    /// would fault in every block.
    pub fn surplus(self, idle: impl FnOnce() -> usize) -> usize {
        let spared = (self.limit / CONFINED_IDLE_ONE_IN).min(self.left / 2);
        match self.margin().saturating_sub(self.left) {
            0 => 0,
            short => short.min(idle().saturating_sub(spared)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_pages_restore_the_margin_but_for_a_few() {
        let surplus = |left, idle| Headroom { limit: 1600, left }.surplus(|| idle);
        assert_eq!(surplus(800, 700), 0);
        assert_eq!(surplus(600, 700), 200);
        assert_eq!(surplus(300, 400), 300);
        assert_eq!(surplus(20, 400), 390);
    }
}
