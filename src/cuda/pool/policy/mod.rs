//! Where blocks go and how the pool grows, as functions from figures to decisions.
//!
//! The invariant: nothing here calls the driver or knows of streams, and no answer can make the pool
//! unsound. A bad one costs memory or time.

mod loop_detector;

use core::cmp::Reverse;
use core::ops::Range;

pub use loop_detector::LoopDetector;

use crate::cuda::order::ReuseCost;

/// What every block's size and address are multiples of. It is what `cuMemAlloc` gives, so kernels
/// that were written for the driver's memory find the same here.
pub const UNIT: usize = 512;

/// Blocks up to this size have addresses of their own, so that a long-lived scalar never splits the
/// room that a large tensor needs.
const SMALL_MAX: usize = 1 << 20;

/// No device maps memory in smaller pieces. Most have a granularity of 2 MiB.
pub const HANDLE_MIN: usize = 64 << 10;

/// Copies run at full speed over handles of this size, and larger ones only strand more memory.
pub const HANDLE_MAX: usize = 32 << 20;

/// A new handle is at most this fraction of the pool. Each gap between live blocks strands about one
/// handle, while each handle costs about 40 µs to make.
const HANDLES_PER_POOL: usize = 128;

/// And at most this fraction of the room that is left, so that a full pool strands about 1%.
const HANDLES_PER_HEADROOM: usize = 4096;

/// Once memory has been refused, something else holds part of the device, and handles shrink by this.
const REFUSED_DIVISOR: usize = 4;

/// How many entries of any list one growth looks at, so that its time does not depend on the pool's size.
/// Real models have far fewer. In a shortage it looks at all.
const GROWTH_SCAN: usize = 256;

/// Idle memory up to this fraction of the peak is not worth moving: the gaps that it leaves make
/// later blocks fit worse.
const TOLERATED_WASTE: usize = 32;

/// A loop that still grows takes this fraction of the peak besides, since its blocks do not fall in
/// quite the same places each time round.
const LOOP_MARGIN: usize = 256;

/// Small and large blocks have separate addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Zone {
    Small,
    Large,
}

impl Zone {
    pub const ALL: [Self; 2] = [Self::Small, Self::Large];

    #[inline]
    pub fn of(size: usize) -> Self {
        if size <= SMALL_MAX { Self::Small } else { Self::Large }
    }
}

/// How hard a search for memory tries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pressure {
    Normal,
    /// The device or the limit has refused to let the pool grow.
    Shortage,
}

impl Pressure {
    /// How many entries of a list to look at.
    pub fn scan(self) -> usize {
        if self == Self::Shortage { usize::MAX } else { GROWTH_SCAN }
    }
}

/// A request that no free memory fits, and the program that made it. Sizes are in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub size: usize,
    pub pressure: Pressure,
    /// The most that the request's stream may pay for memory that another has used.
    pub budget: ReuseCost,
    /// In blocks, live or cached: now, and at most.
    pub allocated: usize,
    pub peak_allocated: usize,
    /// What the [`LoopDetector`] says.
    pub is_looping: bool,
    /// Whether the pool has ever been refused memory.
    pub was_refused: bool,
}

/// The pool's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Supply {
    pub reserved: usize,
    /// What the device and the limit leave, if nothing else uses the device.
    pub headroom: usize,
    /// What every handle's size is a multiple of.
    pub granule: usize,
}

/// The most that a stream may pay for memory. PyTorch makes no stream wait, and a program that follows its
/// rule, and so `has_unseen_users`, may depend on that.
pub fn budget(may_wait: bool, has_unseen_users: bool) -> ReuseCost {
    if may_wait && !has_unseen_users { ReuseCost::Wait } else { ReuseCost::Nothing }
}

/// Given the sizes of two free blocks that fit: whether to take the one that any stream could have, and
/// not the one that the request's own stream freed.
#[inline]
pub fn prefers_shared_block(shared: usize, own: usize) -> bool {
    shared < own
}

/// What lies beside a free block.
#[derive(Clone, Copy, Debug)]
pub enum Neighbour {
    /// The end of the addresses.
    Edge,
    /// An allocated block: whether the request's stream made it, and how many were made before it.
    Block { is_own: bool, birth: u64 },
    /// Free memory or a hole.
    Idle,
}

/// Whether a block is cut from the end of a larger free one, and not from its start. It goes beside its
/// stream's older block, or failing that any older block. Blocks that last then lie together, and the rest
/// soon joins other free memory.
#[inline]
pub fn cuts_from_end(before: Neighbour, after: Neighbour) -> bool {
    let rank = |side| match side {
        Neighbour::Edge => (false, 0),
        Neighbour::Block { is_own, birth } => (!is_own, birth),
        Neighbour::Idle => (true, u64::MAX),
    };
    rank(after) < rank(before)
}

/// The bytes to map beyond those that the request lacks.
pub fn growth_margin(demand: Demand, supply: Supply) -> usize {
    let wants_margin = demand.pressure == Pressure::Normal && demand.is_looping;
    let margin = if wants_margin { demand.peak_allocated / LOOP_MARGIN } else { 0 };
    margin.min(HANDLE_MAX).next_multiple_of(supply.granule)
}

/// Whether idle memory, and not new memory, should supply the `missing` bytes.
pub fn moves_idle_memory(demand: Demand, supply: Supply, missing: usize) -> bool {
    let peak = demand.peak_allocated.max(demand.allocated + demand.size);
    let is_wasteful = supply.reserved + missing > peak + peak / TOLERATED_WASTE;
    demand.pressure == Pressure::Shortage || is_wasteful && !demand.is_looping
}

/// The size of new handles.
pub fn handle_size(demand: Demand, supply: Supply) -> usize {
    let most = (supply.headroom / HANDLES_PER_HEADROOM).min(HANDLE_MAX);
    let divisor = if demand.was_refused { REFUSED_DIVISOR } else { 1 };
    let size = (supply.reserved / HANDLES_PER_POOL).min(most) / divisor;
    (size / supply.granule).max(1) * supply.granule
}

/// A handle that is wholly free, and could be mapped elsewhere.
#[derive(Clone, Debug)]
pub struct IdleHandle {
    pub addresses: Range<u64>,
    pub cost: ReuseCost,
    /// The bytes in the run of free memory that it is part of.
    pub run: usize,
}

impl IdleHandle {
    pub fn size(&self) -> usize {
        (self.addresses.end - self.addresses.start) as usize
    }
}

/// The handles to move into a hole of `room` bytes, so as to cover as much of the `missing` as they can.
pub fn handles_to_move(mut idle: Vec<IdleHandle>, missing: usize, room: usize) -> Vec<IdleHandle> {
    // Short runs go first: they are the least likely to hold a block where they are.
    idle.sort_unstable_by_key(|it| (it.cost, it.run, Reverse(it.addresses.start)));
    let mut covered = 0;
    let (mut chosen, too_large): (Vec<_>, Vec<_>) = idle.into_iter().partition(|it| {
        let fits = covered + it.size() <= missing;
        covered += if fits { it.size() } else { 0 };
        fits
    });
    let last = too_large.into_iter().filter(|it| covered < missing && covered + it.size() <= room);
    chosen.extend(last.min_by_key(IdleHandle::size));
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;
    const SUPPLY: Supply = Supply { reserved: 1024 * MIB, headroom: 64 << 30, granule: 2 * MIB };
    const DEMAND: Demand = Demand {
        size: 16 * MIB,
        pressure: Pressure::Normal,
        budget: ReuseCost::Wait,
        allocated: 512 * MIB,
        peak_allocated: 1024 * MIB,
        is_looping: false,
        was_refused: false,
    };

    #[test]
    fn memory_moves_once_growth_is_wasteful_but_in_a_loop_only_in_a_shortage() {
        let looping = Demand { is_looping: true, ..DEMAND };
        let short = Demand { pressure: Pressure::Shortage, ..looping };
        let moves = |demand, missing| moves_idle_memory(demand, SUPPLY, missing * MIB);
        assert_eq!([moves(DEMAND, 16), moves(DEMAND, 64)], [false, true]);
        assert_eq!([moves(looping, 64), moves(short, 2)], [false, true]);
        assert_eq!([DEMAND, looping, short].map(|it| growth_margin(it, SUPPLY)), [0, 4 * MIB, 0]);
    }

    #[test]
    fn handles_shrink_as_the_device_fills_and_after_a_refusal() {
        assert_eq!(handle_size(DEMAND, SUPPLY), 8 * MIB);
        assert_eq!(handle_size(DEMAND, Supply { headroom: 0, ..SUPPLY }), 2 * MIB);
        assert_eq!(handle_size(Demand { was_refused: true, ..DEMAND }, SUPPLY), 2 * MIB);
    }

    #[test]
    fn the_last_handle_to_move_may_overshoot_only_within_the_hole() {
        let idle = |addresses| IdleHandle { addresses, cost: ReuseCost::Nothing, run: 0 };
        let moved = |room| {
            let chosen = handles_to_move(vec![idle(0..8), idle(10..14), idle(20..22)], 3, room);
            Vec::from_iter(chosen.iter().map(IdleHandle::size))
        };
        assert_eq!((moved(6), moved(5)), (vec![2, 4], vec![2]));
    }
}
