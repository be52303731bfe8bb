//! Taking blocks from a span, which one thread does at a time.

use super::descriptor::{Actions, SPAN_WORDS, Span, level};
use super::state::{Levels, State};
use crate::sync::{AcqRel, Acquire, Relaxed};

/// Why a span that came off a list cannot be held.
pub enum Refusal {
    /// The descriptor is now the caller's, to reuse.
    Retired,
    /// It is held in place. The next free that changes a level links it again, or else its holder.
    Held,
}

impl Span {
    /// Becomes the holder of a span that the caller took off a list.
    #[inline]
    pub fn hold(&self) -> Result<Hold<'_>, Refusal> {
        let step = |bits| match State(bits) {
            state if state.is_held() => Some(state.with(State::LINKED, false).0),
            _ => Some(bits | State::HELD | State::USED),
        };
        // Acquire pairs with the Release in `settle` and `unpark`: the bits are there, or the
        // descriptor is done with. Release hands the link to the `settle` that links it next.
        let (Ok(bits) | Err(bits)) = self.state.fetch_update(AcqRel, Relaxed, step);
        match State(bits) {
            state if state.is_retired() => Err(Refusal::Retired),
            state if state.is_held() => Err(Refusal::Held),
            found => Ok(Hold { span: self, found, taken: 0, has_link: true }),
        }
    }

    /// Becomes the holder of a span that anyone may be using, if it has free blocks and no holder.
    pub fn hold_in_place(&self) -> Option<Hold<'_>> {
        let step = |bits| {
            (State(bits).levels() > 0 && !State(bits).is_held()).then_some(bits | State::HELD)
        };
        // Acquire pairs with the Release in `open` and `settle`.
        let found = State(self.state.fetch_update(Acquire, Relaxed, step).ok()?);
        Some(Hold { span: self, found, taken: 0, has_link: false })
    }
}

/// The sole right to take a span's free blocks, or to purge the pages under them.
#[must_use = "a span that stays held serves nobody"]
pub struct Hold<'a> {
    span: &'a Span,
    /// The state when it began, with PURGED as it is to be left.
    found: State,
    /// The levels that its takes have removed.
    taken: Levels,
    /// Whether the holder took the span off a list.
    has_link: bool,
}

impl Hold<'_> {
    /// Whether free blocks must get their pages back before they are taken.
    #[inline]
    pub fn is_purged(&self) -> bool {
        self.found.is_purged()
    }

    pub fn set_purged(&mut self, purged: bool) {
        self.found = self.found.with(State::PURGED, purged);
    }

    /// The bitmap. Its blocks stay free, and nobody reads or writes them, until the hold ends.
    pub fn free_bits(&self) -> [u64; SPAN_WORDS] {
        // Acquire pairs with the Release in `put_bits`.
        core::array::from_fn(|index| self.span.words().get(index).map_or(0, |w| w.load(Acquire)))
    }

    /// Takes up to `most` blocks, lowest first, and passes them on a word at a time: its number,
    /// the bits, and how many they are.
    #[inline]
    pub fn take(&mut self, mut most: usize, mut taken: impl FnMut(usize, u64, usize)) {
        let class = self.span.class();
        for (index, word) in self.span.words().iter().enumerate() {
            if most == 0 || self.taken >= self.found.levels() {
                return;
            }
            let free = word.load(Relaxed);
            if free != 0 {
                let (mine, count) = lowest_ones(free, most);
                // Only a holder clears bits, so these are still set.
                // Acquire pairs with the Release in `put_bits`.
                let old = word.fetch_sub(mine, Acquire);
                self.taken += level(class, index, old) - level(class, index, old - mine);
                taken(index, mine, count);
                most -= count;
            }
        }
    }

    /// Ends the hold. After this the caller has only its actions.
    #[inline]
    pub fn end(self) -> Actions {
        let given_up = State::HELD | if self.has_link { State::LINKED } else { 0 };
        self.span.settle(self.span.class(), |state| {
            state.plus(-self.taken).with(given_up, false).with(State::PURGED, self.is_purged())
        })
    }
}

/// The lowest `most` ones of `bits` or all of them, and how many that is.
#[inline]
fn lowest_ones(bits: u64, most: usize) -> (u64, usize) {
    let ones = bits.count_ones() as usize;
    if ones <= most {
        return (bits, ones);
    }
    let row = ((1 << most) - 1) << bits.trailing_zeros();
    let lowest =
        if bits & row == row { row } else { bits ^ (0..most).fold(bits, |b, _| b & (b - 1)) };
    (lowest, most)
}
