//! The counts that lie in a segment, with threads in the place of processes.

#![cfg(all(tensalloc_loom, target_os = "linux"))]

use std::cell::RefCell;
use std::ops::Range;
use std::time::Duration;

use loom::cell::Cell;
use loom::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tensalloc::internal::shared::{
    Chunks, Count, Entry, Forks, Ledger, OwnLedger, Stamp, Transit, Weight, forks,
};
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

/// Two chunks that a pool keeps warm, with one storage over both. Loom checks their pages for races.
struct Segment {
    counts: [Count; 2],
    stamps: [Stamp; 2],
    /// The pool's, a holder's and a sender's.
    ledgers: [[Entry; 2]; 3],
    /// Which storage's bytes are there, or 0 if there are no pages.
    pages: [Cell<u8>; 2],
}

const ALL: Range<usize> = 0..2;
const POOL: usize = 0;
const HOLDER: usize = 1;
const SENDER: usize = 2;

impl Segment {
    fn new() -> Self {
        let (counts, stamps, ledgers) = Default::default();
        let segment = Self { counts, stamps, ledgers, pages: [1, 1].map(Cell::new) };
        segment.counts.iter().for_each(|count| count.lend(2));
        segment.ledger(POOL).enter(ALL, Weight::HOLDER);
        segment
    }

    fn ledger(&self, party: usize) -> Ledger<'_> {
        Ledger(&self.ledgers[party])
    }

    fn with<R>(&self, work: impl FnOnce(Chunks<'_>) -> R) -> R {
        let free = |run: Range<usize>| {
            self.pages[run].iter().for_each(|page| assert_ne!(page.replace(0), 0, "freed twice"));
        };
        work(Chunks { counts: &self.counts, stamps: &self.stamps, free: &free })
    }

    fn read(&self) -> [u8; 2] {
        self.pages.each_ref().map(Cell::get)
    }

    fn release(&self, weight: Weight) {
        self.with(|chunks| chunks.release(ALL, |_| Some(weight)));
    }

    fn read_and_drop(&self) {
        assert_eq!(self.read(), [1, 1]);
        self.release(Weight::HOLDER);
    }

    fn send(&self, weight: Weight) {
        assert!(self.with(|chunks| chunks.retain(ALL, weight)));
    }

    /// As a ticket is redeemed or a parcel claimed, unless it comes too late.
    fn receive(&self, take_off: impl Fn(usize) -> Option<Weight>) -> bool {
        if !self.with(|chunks| chunks.retain(ALL, Weight::HOLDER)) {
            return false;
        }
        let is_same = self.with(|chunks| chunks.stamp(ALL)) == 0;
        if is_same {
            self.with(|chunks| chunks.release(ALL, take_off));
            assert_eq!(self.read(), [1, 1]);
        }
        self.release(Weight::HOLDER);
        is_same
    }

    /// As the pool makes the next storage there, if it can.
    fn reuse(&self) -> bool {
        let is_taken = self.with(|chunks| chunks.reuse(ALL, |_| true));
        if is_taken {
            self.counts.iter().for_each(|count| count.lend(1));
            self.pages.iter().for_each(|page| page.set(2));
        }
        is_taken
    }

    /// One whose pool has ended, with a parcel on its way in the sender's ledger.
    fn with_parcel() -> Self {
        let segment = Self::new();
        segment.send(FIRST);
        segment.ledger(SENDER).enter(ALL, FIRST);
        segment.settle(POOL);
        segment
    }

    fn claim_parcel(&self) -> bool {
        self.receive(|chunk| self.ledger(SENDER).strike(chunk, FIRST))
    }

    /// As the pool purges its spare chunks.
    fn purge(&self) {
        for chunk in ALL.filter(|&chunk| self.ledger(POOL).withdraw(chunk, &self.counts)) {
            self.with(|chunks| (chunks.free)(chunk..chunk + 1));
        }
    }

    fn settle(&self, party: usize) {
        self.with(|chunks| self.ledger(party).settle(chunks));
    }
}

#[test]
fn chunks_are_freed_once_after_sender_and_receiver_have_read_them() {
    explore(3, || {
        let segment = Segment::new();
        segment.settle(POOL);
        segment.send(FIRST);
        race(|| segment.read_and_drop(), || assert!(segment.receive(|_| Some(FIRST))));
        assert_eq!(segment.read(), [0, 0]);
    });
}

#[test]
fn chunks_are_reused_only_after_their_last_holder_has_read_them() {
    explore(3, || {
        let segment = Segment::new();
        segment.send(FIRST);
        segment.read_and_drop();
        let (is_received, is_reused) =
            race(|| segment.receive(|_| Some(FIRST)), || segment.reuse());
        assert!(is_received && (is_reused || segment.reuse()));
    });
}

#[test]
fn a_ticket_that_comes_again_gets_its_own_bytes_or_is_refused() {
    explore(3, || {
        let segment = Segment::new();
        segment.read_and_drop();
        let (is_received, is_reused) =
            race(|| segment.receive(|_| Some(FIRST)), || segment.reuse());
        assert!(!(is_received && is_reused));
    });
}

#[test]
fn a_pool_that_ends_and_the_last_holder_free_the_chunks_once() {
    explore(3, || {
        let segment = Segment::new();
        race(|| segment.settle(POOL), || segment.read_and_drop());
        assert_eq!(segment.read(), [0, 0]);
    });
}

#[test]
fn a_parcel_comes_off_once_whether_it_is_claimed_or_its_sender_is_gone() {
    explore(3, || {
        let segment = Segment::with_parcel();
        segment.read_and_drop();
        race(|| segment.claim_parcel(), || segment.settle(SENDER));
        assert_eq!(segment.read(), [0, 0]);
    });
}

#[test]
fn a_purge_frees_only_chunks_that_no_holder_or_late_ticket_reads() {
    explore(3, || {
        let segment = Segment::new();
        let drop_and_redeem_again = || {
            segment.read_and_drop();
            segment.receive(|_| None);
        };
        race(drop_and_redeem_again, || segment.purge());
        segment.settle(POOL);
        assert_eq!(segment.read(), [0, 0]);
    });
}

#[test]
fn an_outbox_that_is_let_go_once_it_seems_empty_takes_nothing_from_the_receiver() {
    explore(3, || {
        let segment = Segment::with_parcel();
        segment.read_and_drop();
        let tidy = || segment.ledger(SENDER).is_empty().then(|| segment.settle(SENDER));
        assert!(race(|| segment.claim_parcel(), tidy).0);
        assert_eq!(segment.read(), [0, 0]);
    });
}

/// The receiver has found the parcel's lease current. The sender then goes, and its ledger passes on.
#[test]
fn a_parcel_that_is_struck_from_the_next_partys_ledger_frees_nothing_early() {
    explore(2, || {
        let segment = Segment::with_parcel();
        let pass_on = || {
            segment.settle(SENDER);
            segment.ledger(SENDER).enter(ALL, Weight::HOLDER);
        };
        assert!(race(|| segment.claim_parcel(), pass_on).0);
        assert_eq!(segment.read(), [1, 1]);
        segment.settle(SENDER);
        assert_eq!(segment.read(), [0, 0]);
    });
}

#[test]
fn a_ledger_that_is_copied_after_a_fork_keeps_the_chunks_for_either_side() {
    explore(3, || {
        let segment = Segment::new();
        segment.ledger(HOLDER).enter(ALL, Weight::HOLDER);
        let parent = || {
            segment.with(|chunks| segment.ledger(SENDER).copy(segment.ledger(HOLDER), chunks));
            let strike = |chunk| segment.ledger(SENDER).strike(chunk, Weight::HOLDER);
            segment.with(|chunks| chunks.release(ALL, strike));
        };
        race(parent, || assert!(!segment.reuse() && segment.read() == [1, 1]));
        segment.settle(HOLDER);
        assert!(segment.reuse());
    });
}

#[test]
fn a_sole_holder_may_write_what_the_others_have_read() {
    explore(3, || {
        let segment = Segment::new();
        segment.send(Weight::HOLDER);
        let others = || {
            segment.settle(POOL);
            segment.read_and_drop();
        };
        race(others, || {
            if ALL
                .into_iter()
                .all(|chunk| segment.ledger(POOL).is_beside_one(chunk, &segment.counts))
            {
                segment.pages.iter().for_each(|page| page.set(2));
            }
        });
    });
}

/// As the kernel copies a value, between the handlers.
fn fork(forks: &Forks, is_held: &AtomicBool) -> bool {
    forks.begin();
    let copy = is_held.load(Relaxed);
    forks.end();
    copy
}

#[test]
fn a_hold_that_a_fork_copies_is_known_to_have_been_copied() {
    explore(3, || {
        let (forks, is_held) = (Forks::default(), AtomicBool::new(false));
        let hold_and_drop = || {
            let ended = forks.ended();
            is_held.swap(true, Relaxed);
            is_held.swap(false, Relaxed);
            forks.any_since(ended)
        };
        let (is_known, is_copied) = race(hold_and_drop, || fork(&forks, &is_held));
        assert!(is_known || !is_copied);
    });
}

#[test]
fn what_is_made_after_a_fork_has_ended_is_not_in_its_copy() {
    explore(3, || {
        let (forks, memory) = (Forks::default(), Cell::new(0));
        let fork = || {
            forks.begin();
            assert_eq!(memory.get(), 0);
            forks.end();
        };
        race(fork, || (forks.ended() == 1).then(|| memory.set(1)));
    });
}

/// A process whose threads count references in its ledger, with the kernel's side of its leases.
struct Party {
    own: OwnLedger<()>,
    /// Each ledger that has been leased. Loom runs one thread at a time, so this orders nothing.
    ledgers: RefCell<Vec<Leased>>,
    /// Changed by each system call, so that loom tries them in every order.
    kernel: AtomicBool,
}

#[derive(Default)]
struct Leased {
    references: usize,
    /// Whether a child has the lease too.
    is_shared: bool,
}

impl Party {
    fn with_one_reference() -> Self {
        let (ledgers, kernel) = Default::default();
        let party = Self { own: OwnLedger::new(()), ledgers, kernel };
        assert!(party.enter());
        party
    }

    fn enter(&self) -> bool {
        let take = || {
            self.kernel.swap(true, Relaxed);
            let mut ledgers = self.ledgers.borrow_mut();
            ledgers.push(Leased::default());
            Some((ledgers.len() - 1, ()))
        };
        let add = |index: usize, references| {
            let ledger = &mut self.ledgers.borrow_mut()[index];
            assert!(!ledger.is_shared, "ledger {index} was written after a fork");
            ledger.references += references;
        };
        let copy = |(): &(), new, old| add(new, self.references(old));
        self.own.write(take, copy, |index| add(index, 1)).is_some()
    }

    /// The handlers count the fork, and hold every mutex while the kernel copies the descriptors.
    fn fork(&self) {
        forks().begin();
        self.own.with_lease(|()| {
            self.kernel.swap(true, Relaxed);
            self.ledgers.borrow_mut().iter_mut().for_each(|ledger| ledger.is_shared = true);
        });
        forks().end();
    }

    fn references(&self, ledger: usize) -> usize {
        self.ledgers.borrow()[ledger].references
    }
}

#[test]
fn threads_that_renew_a_lease_at_once_keep_one_ledger_with_every_reference() {
    explore(3, || {
        let party = Party::with_one_reference();
        party.fork();
        assert_eq!(race(|| party.enter(), || party.enter()), (true, true));
        assert_eq!(party.references(party.own.index().unwrap()), 3);
        assert_eq!(party.ledgers.borrow().iter().map(|it| it.references).sum::<usize>(), 1 + 3);
    });
}

#[test]
fn no_ledger_is_written_once_a_fork_has_copied_its_lease() {
    for must_renew in [false, true] {
        explore(3, move || {
            let party = Party::with_one_reference();
            if must_renew {
                party.fork();
            }
            let (is_entered, ()) = race(|| party.enter(), || party.fork());
            assert!(party.enter());
            assert_eq!(party.references(party.own.index().unwrap()), 2 + usize::from(is_entered));
        });
    }
}
