//! The table of stitches. This is bookkeeping alone.
//!
//! A *stitch* is a range of addresses at which scattered handles are mapped in a row, besides at their own
//! addresses. It serves one block at a time, and stays mapped when that is freed. So a program that repeats
//! itself soon finds every stitch that it needs, and the handles' own addresses never get holes.

use core::ops::Range;
use std::collections::{BTreeMap, HashMap};

use range_alloc::RangeAllocator;

use crate::cuda::pool::cache::BlockId;
use crate::cuda::pool::policy::HANDLE_MAX;

#[derive(Debug)]
pub struct Stitch {
    addresses: Range<u64>,
    /// The own addresses of each handle, in the stitch's order.
    handles: Vec<Range<u64>>,
}

impl Stitch {
    pub fn start(&self) -> u64 {
        self.addresses.start
    }

    /// For each handle: where it starts at its own addresses, and where in the stitch.
    pub fn aliases(&self) -> impl Iterator<Item = (u64, u64)> {
        self.handles.iter().scan(self.start(), |at, handle| {
            let start = *at;
            *at += handle.end - handle.start;
            Some((handle.start, start))
        })
    }

    /// The own addresses of the memory behind a block of `size` bytes, which ends in the last handle.
    pub fn parts(&self, size: usize) -> impl Iterator<Item = Range<u64>> {
        let end = self.start() + size as u64;
        let parts = self.handles.iter().zip(self.aliases());
        parts.map(move |(handle, (_, at))| handle.start..handle.end.min(handle.start + (end - at)))
    }

    fn len(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }

    /// Whether a block of `size` bytes would end in the last handle.
    fn suits(&self, size: u64) -> bool {
        let last = self.handles.last().map_or(0, |handle| handle.end - handle.start);
        (self.len() - last + 1..=self.len()).contains(&size)
    }
}

#[derive(Debug, Default)]
pub struct Stitches {
    addresses: Range<u64>,
    /// `None` if there are no addresses.
    room: Option<RangeAllocator<u64>>,
    /// By length and start.
    idle: BTreeMap<(u64, u64), Stitch>,
    /// By the block that each serves, with the blocks that lend their memory.
    serving: HashMap<BlockId, (Stitch, Vec<BlockId>)>,
    /// Addresses that will not be used again, and may still be mapped.
    discarded: Vec<Range<u64>>,
}

impl Stitches {
    pub fn new(addresses: Range<u64>) -> Self {
        let room = (!addresses.is_empty()).then(|| RangeAllocator::new(addresses.clone()));
        Self { addresses, room, ..Self::default() }
    }

    /// Whether `address` is set aside for stitches.
    #[inline]
    pub fn holds(&self, address: u64) -> bool {
        self.addresses.contains(&address)
    }

    /// Finds addresses for a new stitch, which the caller maps. `None` if they have run out.
    pub fn create(&mut self, handles: Vec<Range<u64>>) -> Option<Stitch> {
        let len = handles.iter().map(|handle| handle.end - handle.start).sum();
        Some(Stitch { addresses: self.room.as_mut()?.allocate_range(len).ok()?, handles })
    }

    /// Takes an idle stitch for `size` bytes whose every part `is_usable`, trying at most `most`.
    pub fn take_idle(
        &mut self,
        size: usize,
        most: usize,
        is_usable: impl Fn(Range<u64>) -> bool,
    ) -> Option<Stitch> {
        let about_as_long = self.idle.range((size as u64, 0)..((size + HANDLE_MAX) as u64, 0));
        let mut suitable = about_as_long.take(most).filter(|(_, it)| it.suits(size as u64));
        let (&key, _) = suitable.find(|(_, it)| it.parts(size).all(&is_usable))?;
        self.idle.remove(&key)
    }

    pub fn keep_idle(&mut self, stitch: Stitch) {
        self.idle.insert((stitch.len(), stitch.start()), stitch);
    }

    pub fn begin_serving(&mut self, block: BlockId, stitch: Stitch, lenders: Vec<BlockId>) {
        self.serving.insert(block, (stitch, lenders));
    }

    /// Makes the stitch of `block` idle, and returns the blocks that lent their memory.
    pub fn end_serving(&mut self, block: BlockId) -> Vec<BlockId> {
        let (stitch, lenders) = self.serving.remove(&block).expect("the block has a stitch");
        self.keep_idle(stitch);
        lenders
    }

    /// Gives up a stitch that no pending work uses.
    pub fn discard(&mut self, stitch: Stitch) {
        self.discarded.push(stitch.addresses);
    }

    /// Discards each idle stitch that has a handle that `proves_complete` its work.
    pub fn discard_idle(&mut self, proves_complete: impl Fn(&Range<u64>) -> bool) {
        self.idle.retain(|_, stitch| {
            let is_complete = stitch.handles.iter().any(&proves_complete);
            self.discarded.extend(is_complete.then(|| stitch.addresses.clone()));
            !is_complete
        });
    }

    /// Lets new stitches have the discarded addresses for which `unmap` succeeds.
    pub fn reclaim(&mut self, mut unmap: impl FnMut(Range<u64>) -> bool) {
        for range in self.discarded.extract_if(.., |range| unmap(range.clone())) {
            self.room.as_mut().expect("the stitch had addresses").free_range(range);
        }
    }
}
