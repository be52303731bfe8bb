//! The counts that lie in a segment, with threads in the place of processes.

#![cfg(all(tensalloc_loom, target_os = "linux"))]

use std::time::Duration;

use loom::cell::Cell;
use tensalloc::internal::shared::{Count, Transit, Weight};
use tensalloc_loom::{explore, race};

const FIRST: Weight = Weight(0x9e37_79b9_7f4a_7c15);
const SECOND: Weight = Weight(0xd1b5_4a32_d192_ed03);

const fn second(n: u64) -> Duration {
    Duration::from_secs(n)
}

#[test]
fn issue_against_issue_keeps_both_counts_and_the_later_deadline() {
    explore(3, || {
        let transit = Transit::default();
        race(
            || transit.issue(FIRST, second(1), second(50)),
            || transit.issue(SECOND, second(1), second(5)),
        );
        transit.redeem(SECOND);
        assert!(transit.load().are_live(second(50)) && !transit.load().are_live(second(51)));
        transit.redeem(FIRST);
        assert!(!transit.load().are_live(second(1)));
    });
}

#[test]
fn issue_against_the_last_redeem_keeps_the_new_ticket() {
    // The old ticket is on time, and then late.
    for now in [2, 20] {
        explore(3, move || {
            let transit = Transit::default();
            transit.issue(FIRST, second(1), second(5));
            race(|| transit.redeem(FIRST), || transit.issue(SECOND, second(now), second(9)));
            assert!(transit.load().are_live(second(now + 8)));
            transit.redeem(SECOND);
            assert!(!transit.load().are_live(second(now)));
        });
    }
}

#[test]
fn a_ticket_redeemed_twice_leaves_the_other_live() {
    explore(3, || {
        let transit = Transit::default();
        transit.issue(FIRST, second(1), second(5));
        transit.issue(SECOND, second(1), second(5));
        race(|| transit.redeem(FIRST), || transit.redeem(FIRST));
        assert!(transit.load().are_live(second(1)));
    });
}

/// A chunk with one holder. Loom checks its pages for races.
struct Chunk {
    count: Count,
    has_pages: Cell<bool>,
}

impl Chunk {
    fn new() -> Self {
        let count = Count::default();
        count.start();
        Self { count, has_pages: Cell::new(true) }
    }

    fn release(&self, weight: Weight) {
        if self.count.release(weight) {
            assert!(self.has_pages.replace(false), "freed twice");
        }
    }

    fn read_and_drop(&self) {
        assert!(self.has_pages.get());
        self.release(Weight::HOLDER);
    }

    /// As a message or ticket of this weight is received, unless it comes too late.
    fn receive(&self, weight: Weight) -> bool {
        let is_held = self.count.retain(Weight::HOLDER);
        if is_held {
            self.release(weight);
            self.read_and_drop();
        }
        is_held
    }
}

#[test]
fn a_chunk_is_freed_once_after_sender_and_receiver_have_read_it() {
    explore(3, || {
        let chunk = Chunk::new();
        assert!(chunk.count.retain(FIRST));
        race(|| chunk.read_and_drop(), || assert!(chunk.receive(FIRST)));
        assert!(!chunk.has_pages.get());
    });
}

#[test]
fn a_pool_adds_a_storage_to_a_chunk_while_another_is_dropped() {
    explore(3, || {
        let chunk = Chunk::new();
        chunk.count.start();
        let pool = || {
            chunk.count.start();
            chunk.release(Weight::HOLDER);
            chunk.read_and_drop();
        };
        race(pool, || chunk.read_and_drop());
        assert!(!chunk.has_pages.get());
    });
}

#[test]
fn a_ticket_redeemed_twice_gets_the_bytes_or_is_refused() {
    explore(3, || {
        let chunk = Chunk::new();
        assert!(chunk.count.retain(FIRST));
        chunk.read_and_drop();
        let (first, copy) = race(|| chunk.receive(FIRST), || chunk.receive(FIRST));
        assert!(first || copy);
    });
}
