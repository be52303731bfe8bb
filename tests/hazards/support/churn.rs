//! Seeded random work of every kind, on blocks that check themselves.

use std::array;

use fastrand::Rng;

use super::block::{Block, Touch, layout};
use super::{KIB, MIB};

const SLOTS: usize = 96;

/// Allocates, zeroes, resizes and frees small and large blocks. It allocates nothing else.
pub struct Churn {
    slots: [Option<Block>; SLOTS],
    rng: Rng,
    touch: Touch,
}

impl Churn {
    pub fn new(seed: u64, touch: Touch) -> Self {
        Self { slots: array::from_fn(|_| None), rng: Rng::with_seed(seed), touch }
    }

    /// Takes `steps` steps, none of which may be refused.
    #[track_caller]
    pub fn run(&mut self, steps: usize) {
        assert_eq!(self.try_run(steps), 0, "requests were refused");
    }

    /// Takes `steps` steps, and returns how many of them the heap refused.
    pub fn try_run(&mut self, steps: usize) -> usize {
        (0..steps).filter(|_| !self.step()).count()
    }

    /// One of its places for a block, at random.
    pub fn any_slot(&mut self) -> &mut Option<Block> {
        &mut self.slots[self.rng.usize(..SLOTS)]
    }

    fn step(&mut self) -> bool {
        let (size, touch) = (mixed_size(&mut self.rng), self.touch);
        let align = if self.rng.u8(..8) == 0 { 1 << self.rng.u8(..18) } else { 8 };
        let choice = self.rng.u8(..4);
        // Reading a zeroed block back costs as much as touching it all.
        let zeroed = choice == 0 && (touch == Touch::Pages || size < 64 * KIB);
        let slot = self.any_slot();
        match slot {
            Some(block) if choice == 0 => return block.try_resize(size),
            Some(_) => {
                *slot = None;
                return true;
            }
            None if zeroed => *slot = Block::try_zeroed(layout(size, align), touch),
            None => *slot = Block::try_new(layout(size, align), touch),
        }
        slot.is_some()
    }
}

/// Mostly small sizes, with most of the bytes in tensors of up to 16 MiB.
pub fn mixed_size(rng: &mut Rng) -> usize {
    match rng.u8(..20) {
        0 => size_between(rng, 2 * MIB, 16 * MIB),
        1..=4 => size_between(rng, 32 * KIB, 2 * MIB),
        _ => size_between(rng, 1, 32 * KIB),
    }
}

/// A size between two powers of two, with each doubling as likely as the next.
pub fn size_between(rng: &mut Rng, least: usize, most: usize) -> usize {
    let floor = 1 << rng.u32(least.ilog2()..most.ilog2());
    rng.usize(floor..=2 * floor)
}

/// Sizes from 1 to `most`, each larger than the last by one part in `parts`.
pub fn ladder(most: usize, parts: usize) -> impl Iterator<Item = usize> {
    let next = move |size: &usize| Some(size + size.div_ceil(parts));
    std::iter::successors(Some(1), next).take_while(move |&size| size <= most)
}
