//! The table of stitches. This is bookkeeping alone.
//!
//! A *stitch* is a range of addresses at which scattered handles are mapped in a row, besides at their own
//! addresses. It serves one block at a time, and stays mapped when that is freed. So a program that repeats
//! itself soon finds every stitch that it needs, and the handles' own addresses never get holes.
//!
//! The invariant: all work that may use an idle stitch's addresses precedes its last use. Each block of a
//! stitch has the same first bytes of memory as the one before, and so follows that one's sync point.
//!
//! Stitches have addresses for five times the GPU's memory. If live ones fill those, the next gets a
//! range of its own from the driver. Idle ones may keep three quarters of the addresses, and may map as
//! many handles as `policy::idle_aliases` allows. Beyond that, the pool unmaps the oldest whose work is
//! known to be complete, and never waits for it.

use core::ops::Range;
use std::collections::{BTreeMap, HashMap};

use range_alloc::RangeAllocator;

use crate::cuda::order::SyncPoint;
use crate::cuda::pool::cache::BlockId;
use crate::cuda::pool::policy::HANDLE_MAX;

#[derive(Debug)]
pub struct Stitch {
    addresses: Range<u64>,
    /// The own addresses of each handle, in the stitch's order.
    handles: Vec<Range<u64>>,
    /// The sync point that its latest block was freed with.
    last_use: SyncPoint,
    /// While it is idle: its place in the order in which stitches became so.
    turn: u64,
}

impl Stitch {
    /// `addresses` are as long as the `handles` together. The caller maps them.
    pub fn new(addresses: Range<u64>, handles: Vec<Range<u64>>) -> Self {
        Self { addresses, handles, last_use: SyncPoint::DONE, turn: 0 }
    }

    pub fn last_use(&self) -> SyncPoint {
        self.last_use
    }

    pub fn start(&self) -> u64 {
        self.addresses.start
    }

    /// Where each handle starts at its own addresses.
    pub fn homes(&self) -> impl Iterator<Item = u64> {
        self.handles.iter().map(|handle| handle.start)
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
    /// The keys of the idle stitches, by turn.
    oldest_first: BTreeMap<u64, (u64, u64)>,
    /// The handles and the bytes that the idle stitches map.
    idle_aliases: usize,
    idle_bytes: u64,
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

    /// Finds `len` bytes of addresses for a new stitch, if there are that many in a row.
    pub fn find_room(&mut self, len: usize) -> Option<Range<u64>> {
        self.room.as_mut()?.allocate_range(len as u64).ok()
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
        Some(self.remove_idle(key))
    }

    fn remove_idle(&mut self, key: (u64, u64)) -> Stitch {
        let stitch = self.idle.remove(&key).expect("the stitch is idle");
        self.oldest_first.remove(&stitch.turn);
        self.idle_aliases -= stitch.handles.len();
        self.idle_bytes -= stitch.len();
        stitch
    }

    pub fn keep_idle(&mut self, mut stitch: Stitch) {
        let key = (stitch.len(), stitch.start());
        stitch.turn = self.oldest_first.last_key_value().map_or(0, |(turn, _)| turn + 1);
        self.oldest_first.insert(stitch.turn, key);
        self.idle_aliases += stitch.handles.len();
        self.idle_bytes += stitch.len();
        self.idle.insert(key, stitch);
    }

    pub fn idle(&self) -> impl Iterator<Item = &Stitch> {
        self.idle.values()
    }

    /// Whether idle stitches map more than `most` handles, or leave less than a quarter of the addresses.
    pub fn has_surplus(&self, most: usize) -> bool {
        let all = self.addresses.end - self.addresses.start;
        self.idle_aliases > most || self.idle_bytes > all - all / 4
    }

    pub fn begin_serving(&mut self, block: BlockId, stitch: Stitch, lenders: Vec<BlockId>) {
        self.serving.insert(block, (stitch, lenders));
    }

    /// Makes the stitch of `block`, which is freed with `point`, idle. Returns the blocks that lent their memory.
    pub fn end_serving(&mut self, block: BlockId, point: SyncPoint) -> Vec<BlockId> {
        let (stitch, lenders) = self.serving.remove(&block).expect("the block has a stitch");
        self.keep_idle(Stitch { last_use: point, ..stitch });
        lenders
    }

    /// Gives up a stitch that no pending work uses.
    pub fn discard(&mut self, stitch: Stitch) {
        self.discarded.push(stitch.addresses);
    }

    /// Discards each idle stitch whose work `is_complete`.
    pub fn discard_idle(&mut self, is_complete: impl Fn(&Stitch) -> bool) {
        self.discard_oldest(|_| true, is_complete);
    }

    /// Discards idle stitches whose work `is_complete`, oldest first, while there are `too_many`.
    pub fn discard_oldest(
        &mut self,
        too_many: impl Fn(&Self) -> bool,
        is_complete: impl Fn(&Stitch) -> bool,
    ) {
        let mut from = 0;
        while too_many(self)
            && let Some((&turn, &key)) =
                self.oldest_first.range(from..).find(|(_, key)| is_complete(&self.idle[key]))
        {
            from = turn;
            let stitch = self.remove_idle(key);
            self.discard(stitch);
        }
    }

    /// Forgets the discarded addresses for which `unmap` succeeds, and lets new stitches have those that
    /// came from [`find_room`](Self::find_room). `unmap` is told whether they did.
    pub fn reclaim(&mut self, mut unmap: impl FnMut(Range<u64>, bool) -> bool) {
        let is_ours = |range: &Range<u64>| self.addresses.contains(&range.start);
        let unmapped = self.discarded.extract_if(.., |range| unmap(range.clone(), is_ours(range)));
        for range in unmapped.filter(is_ours) {
            self.room.as_mut().expect("the stitch had addresses").free_range(range);
        }
    }
}
