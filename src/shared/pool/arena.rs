//! One segment, as its pool sees it.
//!
//! The invariant: the pool has one reference to each chunk that is `Warm` or `Filling`, which is entered
//! in its ledger, and none to any other. No method but the drop makes a system call or takes a lock.

use core::ops::Range;
use std::sync::Arc;

use super::policy::{self, Fit, Offer};
use crate::shared::chunk::Chunks;
use crate::shared::header::{CHUNK, DATA_AT, Extent, POOL_LEDGER};
use crate::shared::lease;
use crate::shared::process::{Moment, Process};
use crate::shared::segment::Segment;
use crate::shared::weight::Weight;

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// It has no pages, and reads as zeros.
    Cold,
    /// It has been handed out, but room for it may not have been taken yet.
    Filling,
    Warm {
        /// How many rounds in a row have found it spare.
        idle_rounds: u8,
    },
    /// It is not to be used: it has the header, or its pages are being freed, or could not be.
    Barred,
}

pub struct Arena {
    segment: Arc<Segment>,
    /// Up to the last chunk that was ever used.
    states: Vec<State>,
    /// Where the next small storage can start, in a chunk that is left open for it.
    tail: Option<u64>,
    idle_rounds: u8,
    /// The only process that may use it: a child's copy would hand out the parent's bytes.
    owner: Process,
}

/// A range that is now one caller's, with a reference for it on the counts.
pub struct Claim {
    pub segment: Arc<Segment>,
    pub extent: Extent,
    /// Whether the caller must take the room for it.
    pub lacks_room: bool,
    pub is_zero: bool,
}

impl Arena {
    pub fn new(segment: Arc<Segment>) -> Self {
        let owner = Moment::now().process;
        Self { segment, states: vec![State::Barred], tail: None, idle_rounds: 0, owner }
    }

    pub fn segment(&self) -> &Arc<Segment> {
        &self.segment
    }

    pub fn owner(&self) -> Process {
        self.owner
    }

    /// How many rounds have passed since it last handed anything out.
    pub fn idle_rounds(&self) -> u8 {
        self.idle_rounds
    }

    /// The best place for `len` chunks.
    pub fn fit(&self, len: usize) -> Option<Fit> {
        let end = (self.states.len() + len).min(self.segment.books().counts().len());
        policy::best_fit(end, len, self.offers())
    }

    /// How many chunks are spare, and how many are in use.
    pub fn tally(&self) -> (usize, usize) {
        let offer = self.offers();
        let count = |wanted| (1..self.states.len()).filter(|&it| offer(it) == wanted).count();
        (count(Offer::Warm), count(Offer::Used))
    }

    fn offers(&self) -> impl Fn(usize) -> Offer {
        let (counts, open) = (self.segment.books().counts(), self.open_chunk());
        move |chunk| match self.states.get(chunk).copied().unwrap_or(State::Cold) {
            State::Cold => Offer::Cold,
            State::Barred => Offer::Used,
            _ if Some(chunk) == open || !counts[chunk].is_spare() => Offer::Used,
            State::Filling => Offer::Cold,
            State::Warm { .. } => Offer::Warm,
        }
    }

    fn open_chunk(&self) -> Option<usize> {
        self.tail.map(|tail| ((DATA_AT + tail) / CHUNK) as usize)
    }

    /// Takes `len` bytes from the open chunk, if they fit there.
    pub fn append(&mut self, len: u64) -> Option<Claim> {
        let extent = Extent { offset: self.tail?, len };
        (self.segment.layout().chunks(extent).len() == 1).then(|| self.lend(extent, true))
    }

    /// Takes `len` bytes where `fit` says, unless a chunk there is no longer spare. A small storage
    /// starts in the open chunk if that lies just before, and leaves its own last chunk open.
    pub fn claim(&mut self, fit: Fit, len: u64, is_small: bool) -> Option<Claim> {
        let adjoining = self.tail.filter(|_| self.open_chunk() == Some(fit.first - 1));
        let extent =
            Extent { offset: adjoining.unwrap_or(fit.first as u64 * CHUNK - DATA_AT), len };
        let fresh = fit.first..self.segment.layout().chunks(extent).end;
        self.states.resize(self.states.len().max(fresh.end), State::Cold);

        let books = self.segment.books();
        let chunks = Chunks { counts: books.counts(), stamps: books.stamps(), free: &|_| () };
        if !chunks.reuse(fresh.clone(), |chunk| self.states[chunk] != State::Cold) {
            return None;
        }
        let is_zero = self.states[fresh.clone()].iter().all(|&state| state == State::Cold);
        for chunk in fresh {
            if self.states[chunk] == State::Cold {
                books.ledger(POOL_LEDGER).enter(chunk..chunk + 1, Weight::HOLDER);
                self.states[chunk] = State::Filling;
            }
        }
        Some(Claim { is_zero: is_zero && adjoining.is_none(), ..self.lend(extent, is_small) })
    }

    /// Adds the caller's reference to chunks that the pool holds.
    fn lend(&mut self, extent: Extent, leaves_open: bool) -> Claim {
        let range = self.segment.layout().chunks(extent);
        self.segment.books().counts()[range.clone()].iter().for_each(|count| count.lend(1));
        let lacks_room = self.states[range.clone()].contains(&State::Filling);
        if !lacks_room {
            self.states[range].fill(State::Warm { idle_rounds: 0 });
        }
        let next = (extent.offset + extent.len).next_multiple_of(crate::storage::ALIGN as u64);
        self.tail =
            Some(next).filter(|next| leaves_open && !(DATA_AT + next).is_multiple_of(CHUNK));
        self.idle_rounds = 0;
        Claim { segment: Arc::clone(&self.segment), extent, lacks_room, is_zero: false }
    }

    /// Leaves no chunk open.
    pub fn close_tail(&mut self) {
        self.tail = None;
    }

    /// Notes that room has been taken for `range`, which the caller holds.
    pub fn filled(&mut self, range: Range<usize>) {
        self.states[range].fill(State::Warm { idle_rounds: 0 });
    }

    /// Counts a round.
    pub fn age(&mut self) {
        self.idle_rounds = self.idle_rounds.saturating_add(1);
        for (state, count) in self.states.iter_mut().zip(self.segment.books().counts()) {
            if let State::Warm { idle_rounds } = state {
                *idle_rounds = if count.is_spare() { idle_rounds.saturating_add(1) } else { 0 };
            }
        }
    }

    /// Takes out of use the highest chunks that have been spare for `rounds`, up to `most`, which it
    /// lowers. The caller frees their pages, and then calls [`purged`](Self::purged).
    pub fn withdraw(&mut self, rounds: u8, most: &mut usize) -> Vec<Range<usize>> {
        let (books, open) = (self.segment.books(), self.open_chunk());
        let mut runs: Vec<Range<usize>> = Vec::new();
        for (chunk, state) in self.states.iter_mut().enumerate().rev() {
            let is_ripe = match *state {
                State::Warm { idle_rounds } => idle_rounds >= rounds,
                state => state == State::Filling,
            };
            let withdraw = || books.ledger(POOL_LEDGER).withdraw(chunk, books.counts());
            if *most > 0 && is_ripe && Some(chunk) != open && withdraw() {
                (*state, *most) = (State::Barred, *most - 1);
                match runs.last_mut().filter(|run| run.start == chunk + 1) {
                    Some(run) => run.start = chunk,
                    None => runs.push(chunk..chunk + 1),
                }
            }
        }
        runs
    }

    pub fn purged(&mut self, run: Range<usize>) {
        self.states[run].fill(State::Cold);
    }
}

/// Frees the spare chunks, and leaves the others to their last holders.
impl Drop for Arena {
    fn drop(&mut self) {
        if self.owner == Moment::now().process && self.segment.verify_length().is_ok() {
            lease::settle(self.segment.books(), &self.segment.file(), POOL_LEDGER);
        }
    }
}
