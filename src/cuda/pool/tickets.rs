//! What may be known about a block without the device's lock.

use core::num::{NonZeroU32, NonZeroU64};
use std::sync::OnceLock;

use super::mark::{Home, LaneId};
use crate::sync::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Relaxed};

/// Names a piece of the pool's addresses, and its ticket while it is a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PieceId(NonZeroU32);

impl PieceId {
    /// The piece with this number, or `None` for 0.
    #[inline]
    pub fn new(number: u32) -> Option<Self> {
        NonZeroU32::new(number).map(Self)
    }

    /// The inverse of [`new`](Self::new).
    #[inline]
    pub fn number(id: Option<Self>) -> u32 {
        id.map_or(0, |id| id.0.get())
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// One block. Its holder reads and writes it, and a cache hands it from holder to holder, so every
/// access is relaxed. The fields are atomic because a pop that is about to fail reads them too.
#[derive(Debug)]
#[repr(align(64))]
pub struct Ticket {
    address: AtomicU64,
    size: AtomicUsize,
    /// The lane that the block was made on. A cache serves one lane, so reuse does not change it.
    lane: AtomicU32,
    /// Whether the pool has a record of the block's streams, so that no cache may take it.
    tracked: AtomicBool,
    /// For a block that is known by pointer: its [`Home`], and otherwise 0.
    home: AtomicU64,
    /// For such a block: its size before rounding.
    requested: AtomicUsize,
    /// In a cache: the number of the next block down.
    pub(super) below: AtomicU32,
    /// In a cache: the bytes in this block and all below it.
    pub(super) stacked: AtomicUsize,
}

impl Ticket {
    fn new() -> Self {
        Self {
            address: AtomicU64::new(0),
            size: AtomicUsize::new(0),
            lane: AtomicU32::new(0),
            tracked: AtomicBool::new(false),
            home: AtomicU64::new(0),
            requested: AtomicUsize::new(0),
            below: AtomicU32::new(0),
            stacked: AtomicUsize::new(0),
        }
    }

    /// The block's first byte.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address.load(Relaxed)
    }

    /// The block's size, after rounding.
    #[inline]
    pub fn size(&self) -> usize {
        self.size.load(Relaxed)
    }

    #[inline]
    pub(super) fn lane(&self) -> LaneId {
        LaneId(self.lane.load(Relaxed))
    }

    #[inline]
    pub(super) fn is_tracked(&self) -> bool {
        self.tracked.load(Relaxed)
    }

    #[inline]
    pub(super) fn home(&self) -> Option<Home> {
        NonZeroU64::new(self.home.load(Relaxed)).map(Home)
    }

    #[inline]
    pub(super) fn set_home(&self, home: Home) {
        self.home.store(home.0.get(), Relaxed);
    }

    #[inline]
    pub(super) fn requested(&self) -> usize {
        self.requested.load(Relaxed)
    }

    #[inline]
    pub(super) fn set_requested(&self, bytes: usize) {
        self.requested.store(bytes, Relaxed);
    }

    pub(super) fn track(&self) {
        self.tracked.store(true, Relaxed);
    }
}

/// The tickets in the first page. Each later page is twice as long as the one before.
const FIRST: usize = if cfg!(tensalloc_loom) { 4 } else { 64 };

/// A table of tickets that never moves, and is read without a lock.
#[derive(Debug, Default)]
pub struct Tickets {
    pages: [OnceLock<Box<[Ticket]>>; u32::BITS as usize],
}

impl Tickets {
    #[inline]
    fn place(id: PieceId) -> (usize, usize) {
        let position = id.index() + FIRST;
        let page = (position / FIRST).ilog2() as usize;
        (page, position - (FIRST << page))
    }

    /// Describes a new block. Call it under the device's lock.
    #[inline]
    pub fn issue(&self, id: PieceId, address: u64, size: usize, lane: LaneId) {
        let (page, index) = Self::place(id);
        let make = || (0..FIRST << page).map(|_| Ticket::new()).collect();
        let ticket: &Ticket = &self.pages[page].get_or_init(make)[index];
        ticket.address.store(address, Relaxed);
        ticket.size.store(size, Relaxed);
        ticket.lane.store(lane.0, Relaxed);
        ticket.tracked.store(false, Relaxed);
        ticket.home.store(0, Relaxed);
    }

    /// The ticket of a piece that has been a block.
    #[inline]
    pub fn get(&self, id: PieceId) -> &Ticket {
        let (page, index) = Self::place(id);
        &self.pages[page].get().expect("the ticket was issued")[index]
    }
}
