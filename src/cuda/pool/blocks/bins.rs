//! The heads of lists of free blocks, by size: eight lists to each power of two.

use crate::cuda::pool::cache::BlockId;
use crate::cuda::pool::policy::UNIT;

const STEPS: u32 = 3;
const WORDS: usize = 5;
/// Enough for 2^50 bytes. Anything larger shares the last.
const BINS: usize = WORDS * u64::BITS as usize;

/// A range of sizes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bin(u16);

impl Bin {
    #[inline]
    pub fn of(size: usize) -> Self {
        let units = size / UNIT;
        let shift = (units | (1 << STEPS)).ilog2() - STEPS;
        Self((((shift as usize) << STEPS) + (units >> shift)).min(BINS - 1) as u16)
    }

    #[inline]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

#[derive(Debug)]
pub struct Bins {
    occupied: [u64; WORDS],
    heads: [Option<BlockId>; BINS],
}

impl Default for Bins {
    fn default() -> Self {
        Self { occupied: [0; WORDS], heads: [None; BINS] }
    }
}

impl Bins {
    #[inline]
    pub fn head(&self, bin: Bin) -> Option<BlockId> {
        self.heads[usize::from(bin.0)]
    }

    #[inline]
    pub fn set_head(&mut self, bin: Bin, head: Option<BlockId>) {
        let index = usize::from(bin.0);
        let (word, bit) = (&mut self.occupied[index / 64], index % 64);
        *word = *word & !(1 << bit) | u64::from(head.is_some()) << bit;
        self.heads[index] = head;
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.occupied.iter().fold(0, |any, word| any | word) == 0
    }

    /// The first bin from `from` on that holds a block.
    #[inline]
    pub fn first_from(&self, from: Bin) -> Option<Bin> {
        let (mut word, mut mask) = (usize::from(from.0) / 64, u64::MAX << (from.0 % 64));
        loop {
            let bits = self.occupied.get(word)? & mask;
            if bits != 0 {
                return Some(Bin(word as u16 * 64 + bits.trailing_zeros() as u16));
            }
            (word, mask) = (word + 1, u64::MAX);
        }
    }

    /// The head of each list, from the bin `from` on.
    pub fn heads_from(&self, from: Bin) -> impl Iterator<Item = BlockId> {
        let first = self.first_from(from);
        core::iter::successors(first, |bin| self.first_from(bin.next()))
            .filter_map(|bin| self.head(bin))
    }
}

#[test]
fn bins_rise_with_size_and_skip_none() {
    for units in 1..100_000 {
        let (this, next) = (Bin::of(units * UNIT), Bin::of((units + 1) * UNIT));
        assert!(next == this || next == this.next(), "{units}");
    }
    assert_eq!(Bin::of(usize::MAX), Bin(BINS as u16 - 1));
}
