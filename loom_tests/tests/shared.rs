//! The count of tickets in a segment's header, with threads in the place of processes.
//!
//! It is the only count that shared memory keeps itself: the kernel counts the holders.

#![cfg(all(tensalloc_loom, target_os = "linux"))]

use std::time::Duration;

use loom::sync::Arc;
use loom::thread;
use tensalloc::internal::shared::Transit;
use tensalloc_loom::explore;

const fn second(n: u64) -> Duration {
    Duration::from_secs(n)
}

/// Runs two operations on the count at once.
fn race<A: Send + 'static, B>(
    transit: &Arc<Transit>,
    theirs: impl FnOnce(&Transit) -> A + Send + 'static,
    ours: impl FnOnce(&Transit) -> B,
) -> (A, B) {
    let shared = Arc::clone(transit);
    let other = thread::spawn(move || theirs(&shared));
    let ours = ours(transit);
    (other.join().unwrap(), ours)
}

#[test]
fn issue_against_issue_keeps_both_counts_and_the_later_deadline() {
    explore(3, || {
        let transit = Arc::new(Transit::default());
        race(
            &transit,
            |t| t.issue(second(1), second(50)),
            |t| t.issue(second(1), second(5)),
        );
        assert_eq!(transit.load().live(second(50)), 2);
        assert_eq!(transit.load().live(second(51)), 0);
    });
}

#[test]
fn issue_against_the_last_redeem_keeps_the_new_ticket() {
    explore(3, || {
        let transit = Arc::new(Transit::default());
        let old = transit.issue(second(1), second(5)).unwrap();
        let ((), new) = race(
            &transit,
            move |t| t.redeem(old),
            |t| t.issue(second(2), second(9)),
        );
        assert_eq!(transit.load().live(second(10)), 1);
        transit.redeem(new.unwrap());
        assert_eq!(transit.load().live(second(2)), 0);
    });
}

#[test]
fn redeem_against_redeem_takes_one_count_each_and_never_underflows() {
    for tickets in 1..=3u32 {
        explore(3, move || {
            let transit = Arc::new(Transit::default());
            let issued = (0..tickets).filter_map(|_| transit.issue(second(1), second(5)));
            let round = issued.reduce(|_, last| last).unwrap();
            race(&transit, move |t| t.redeem(round), |t| t.redeem(round));
            assert_eq!(transit.load().live(second(1)), tickets.saturating_sub(2));
        });
    }
}

#[test]
fn a_lapsed_ticket_never_takes_a_new_ones_count() {
    explore(3, || {
        let transit = Arc::new(Transit::default());
        transit.issue(second(1), second(5));
        let late = transit.issue(second(1), second(5)).unwrap();
        race(
            &transit,
            move |t| t.redeem(late),
            |t| t.issue(second(20), second(5)),
        );
        assert_eq!(transit.load().live(second(20)), 1);
    });
}

#[test]
fn two_issuers_clear_a_lapsed_count_once() {
    explore(3, || {
        let transit = Arc::new(Transit::default());
        transit.issue(second(1), second(5));
        let issue = |transit: &Transit| transit.issue(second(20), second(5)).unwrap();
        let (first, other) = race(&transit, issue, issue);
        assert_eq!(transit.load().live(second(20)), 2);
        transit.redeem(first);
        transit.redeem(other);
        assert_eq!(transit.load().live(second(20)), 0);
    });
}
