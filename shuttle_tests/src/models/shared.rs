//! The counts of one segment's chunks, with threads in the place of processes. They take turns at being the
//! pool, send and receive storages, and die with references that others must settle.

use std::cell::Cell;
use std::ops::Range;

use fastrand::Rng;
use shuttle::sync::Mutex;
use tensalloc::internal::shared::{Chunks, Count, Entry, Ledger, Stamp, Weight};

use super::{Shelf, take_any};
use crate::runner::{blocking, explore, pause, race, saw};

const TURNS: usize = 160;
/// The mean life of the pool. It outlives about half of the schedules.
const POOL_TURNS: u16 = 400;
const CHUNKS: usize = 12;
/// The pool's ledger, one for each thread by its name, and that of a sender who has died and been settled.
const LEDGERS: usize = 18;
const POOL: u64 = 0;
const SETTLED: u64 = 17;

/// A storage: its chunks, their stamp, and what it holds.
#[derive(Clone)]
struct Contents {
    range: Range<usize>,
    stamp: u64,
    mark: u64,
}

#[derive(Clone)]
struct Ticket {
    contents: Contents,
    weight: Weight,
    /// The sender whose ledger has the weight, if the ticket is a parcel.
    sender: Option<u64>,
    /// Whether it has been redeemed before, so that nothing keeps its storage.
    is_repeat: bool,
}

impl Ticket {
    /// A parcel whose sender has been settled. Nothing keeps its storage, so it races with the pool's reuse.
    fn orphaned(contents: Contents) -> Self {
        Self { contents, weight: Weight::HOLDER, sender: Some(SETTLED), is_repeat: false }
    }
}

#[derive(Default)]
struct Segment {
    counts: [Count; CHUNKS],
    stamps: [Stamp; CHUNKS],
    ledgers: [[Entry; CHUNKS]; LEDGERS],
    /// The mark of the storage whose bytes are there, or 0 if there are no pages.
    pages: [Cell<u64>; CHUNKS],
    /// Whether a weight has come off twice, which keeps a chunk until its segment goes.
    is_stuck: [Cell<bool>; CHUNKS],
    /// Held by the thread that is playing the pool.
    pool_has_ended: Mutex<bool>,
    last_mark: Cell<u64>,
}

impl Segment {
    fn ledger(&self, party: u64) -> Ledger<'_> {
        Ledger(&self.ledgers[party as usize])
    }

    fn with<R>(&self, work: impl FnOnce(Chunks<'_>) -> R) -> R {
        let free = |run: Range<usize>| {
            self.pages[run].iter().for_each(|page| assert_ne!(page.replace(0), 0, "freed twice"));
        };
        work(Chunks { counts: &self.counts, stamps: &self.stamps, free: &free })
    }

    #[track_caller]
    fn read(&self, Contents { range, mark, .. }: &Contents) {
        let holds = self.pages[range.clone()].iter().all(|page| page.get() == *mark);
        assert!(holds, "chunks {range:?} were freed or reused under a storage");
    }

    /// Runs `work` as the pool, unless that has ended.
    fn as_pool<R>(&self, work: impl FnOnce(&mut bool) -> R) -> Option<R> {
        let mut has_ended = blocking(|| self.pool_has_ended.lock().unwrap());
        let result = (!*has_ended).then(|| work(&mut has_ended));
        blocking(|| drop(has_ended));
        result
    }

    /// For the pool: makes a storage for `party`, if the chunks that it picks are spare.
    fn make(&self, party: u64, rng: &mut Rng) -> Option<Contents> {
        let start = rng.usize(..CHUNKS);
        let range = start..CHUNKS.min(start + rng.usize(1..=3));
        let is_warm = self.pages.each_ref().map(|page| page.get() != 0);
        self.with(|chunks| chunks.reuse(range.clone(), |it| is_warm[it])).then(|| {
            let mark = self.last_mark.get() + 1;
            self.last_mark.set(mark);
            for chunk in range.clone() {
                saw("reused chunks", usize::from(is_warm[chunk]));
                if !is_warm[chunk] {
                    self.ledger(POOL).enter(chunk..chunk + 1, Weight::HOLDER);
                }
                self.counts[chunk].lend(1);
                self.pages[chunk].set(mark);
            }
            self.ledger(party).enter(range.clone(), Weight::HOLDER);
            Contents { stamp: self.with(|chunks| chunks.stamp(range.clone())), range, mark }
        })
    }

    fn drop(&self, party: u64, contents: Contents) {
        self.read(&contents);
        let strike = |chunk| self.ledger(party).strike(chunk, Weight::HOLDER);
        self.with(|chunks| chunks.release(contents.range, strike));
    }

    fn send(&self, party: u64, contents: &Contents, rng: &mut Rng) -> Ticket {
        let (weight, sender) = (Weight(rng.u64(..) | 1), rng.bool().then_some(party));
        assert!(self.with(|chunks| chunks.retain(contents.range.clone(), weight)));
        sender.inspect(|&sender| self.ledger(sender).enter(contents.range.clone(), weight));
        Ticket { contents: contents.clone(), weight, sender, is_repeat: false }
    }

    fn receive(&self, party: u64, ticket: Ticket) -> Option<Contents> {
        let Ticket { contents, weight, sender, is_repeat } = ticket;
        let range = || contents.range.clone();
        let is_granted = self.with(|chunks| {
            let is_held = chunks.retain(range(), Weight::HOLDER);
            let is_same = is_held && chunks.stamp(range()) == contents.stamp;
            if is_held && !is_same {
                chunks.release(range(), |_| Some(Weight::HOLDER));
            }
            is_same
        });
        saw("refused tickets", usize::from(!is_granted));
        assert!(is_granted || is_repeat || sender.is_some(), "a ticket did not keep its storage");
        is_granted.then(|| {
            self.ledger(party).enter(range(), Weight::HOLDER);
            range().filter(|_| is_repeat).for_each(|chunk| self.is_stuck[chunk].set(true));
            let take_off =
                |it| sender.map_or(Some(weight), |by| self.ledger(by).strike(it, weight));
            self.with(|chunks| chunks.release(range(), take_off));
            self.read(&contents);
            contents.clone()
        })
    }

    fn settle(&self, party: u64) {
        self.with(|chunks| self.ledger(party).settle(chunks));
    }
}

struct World {
    segment: Segment,
    tickets: Shelf<Ticket>,
    /// Processes that have died. Each is here twice, since several others may notice.
    dead: Shelf<u64>,
}

impl World {
    fn work(&self, party: u64, rng: &mut Rng) {
        let (segment, mut held) = (&self.segment, Vec::new());
        for _ in 0..rng.usize(TURNS / 4..TURNS) {
            match rng.u8(..16) {
                0..4 => {
                    let made = segment.as_pool(|has_ended| {
                        *has_ended = rng.u16(..POOL_TURNS) == 0;
                        let made = segment.make(party, rng);
                        has_ended.then(|| segment.settle(POOL));
                        made
                    });
                    held.extend(made.flatten());
                }
                4..6 => {
                    if let Some(contents) = held.last() {
                        self.tickets.put(segment.send(party, contents, rng));
                    }
                }
                6..9 => {
                    let Some(ticket) = self.tickets.take(rng) else { continue };
                    let again = Ticket { is_repeat: true, ..ticket.clone() };
                    held.extend(segment.receive(party, ticket));
                    if again.sender.is_none() && rng.u8(..8) == 0 {
                        self.tickets.put(again);
                    }
                }
                9 => {
                    if let Some(dead) = self.dead.take(rng) {
                        saw("settlements", 1);
                        segment.settle(dead);
                    }
                }
                _ => {
                    let Some(contents) = take_any(&mut held, rng) else { continue };
                    segment.drop(party, contents.clone());
                    if rng.bool() {
                        self.tickets.put(Ticket::orphaned(contents));
                    }
                }
            }
            pause();
            held.iter().for_each(|contents| segment.read(contents));
        }
        (0..2).for_each(|_| self.dead.put(party));
    }
}

#[test]
fn chunks_keep_their_bytes_while_held_and_are_freed_once() {
    explore(1024, |rng| {
        saw("settlements", 0);
        let world =
            World { segment: Segment::default(), tickets: Shelf::new([]), dead: Shelf::new([]) };
        race(rng, |name, rng| world.work(name, rng));
        let World { segment, tickets, .. } = world;
        let last = tickets.0.take().into_iter().filter(|ticket| !ticket.is_repeat);
        last.for_each(|ticket| _ = segment.receive(1, ticket));
        (0..LEDGERS as u64).for_each(|party| segment.settle(party));
        for (chunk, page) in segment.pages.iter().enumerate() {
            assert!(page.get() == 0 || segment.is_stuck[chunk].get(), "chunk {chunk} has leaked");
        }
    });
}
