//! What may be known about a block without the device's lock.

use core::num::{NonZeroU32, NonZeroU64};
use std::sync::OnceLock;

use super::scaled;
use crate::cuda::order::{HomeStream, TimelineId};
use crate::sync::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Relaxed};

/// Names a block of the pool's addresses, and its header while it is allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockId(NonZeroU32);

impl BlockId {
    /// The block with this number, or `None` for 0.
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
    pub(crate) fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// One allocated block, described on the host. Only its holder writes it, and a cache orders each holder
/// after the last, so every access is relaxed. The fields are atomic because others read them too: a search
/// of the directory, and a push or pop that is about to fail.
#[derive(Debug)]
#[repr(align(64))]
pub struct BlockHeader {
    address: AtomicU64,
    size: AtomicUsize,
    /// The timeline that the block was made on. A cache serves one timeline, so reuse does not change it.
    timeline: AtomicU32,
    /// Whether the pool has a use set for the block, so that no cache may take it.
    tracked: AtomicBool,
    /// For a block that is known by pointer: its [`HomeStream`], and otherwise 0.
    home: AtomicU64,
    /// For such a block: its size before rounding while the program holds it, and otherwise 0.
    requested: AtomicUsize,
    /// In a cache: the number of the next block down.
    pub(super) below: AtomicU32,
    /// In a cache: the bytes in this block and all below it.
    pub(super) stacked: AtomicUsize,
}

impl BlockHeader {
    fn new() -> Self {
        Self {
            address: AtomicU64::new(0),
            size: AtomicUsize::new(0),
            timeline: AtomicU32::new(0),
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

    pub(crate) fn set_size(&self, size: usize) {
        self.size.store(size, Relaxed);
    }

    #[inline]
    pub(crate) fn timeline(&self) -> TimelineId {
        TimelineId(self.timeline.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_tracked(&self) -> bool {
        self.tracked.load(Relaxed)
    }

    #[inline]
    pub(crate) fn home(&self) -> Option<HomeStream> {
        NonZeroU64::new(self.home.load(Relaxed)).map(HomeStream)
    }

    #[inline]
    pub(crate) fn set_home(&self, home: HomeStream) {
        self.home.store(home.0.get(), Relaxed);
    }

    #[inline]
    pub(crate) fn requested(&self) -> usize {
        self.requested.load(Relaxed)
    }

    #[inline]
    pub fn set_requested(&self, bytes: usize) {
        self.requested.store(bytes, Relaxed);
    }

    /// Ends the program's hold on the block, and returns the size that it asked for. A second call gets 0,
    /// even if the two race, which is how a double free is told.
    #[inline]
    pub fn take_requested(&self) -> usize {
        self.requested.swap(0, Relaxed)
    }

    pub(crate) fn track(&self) {
        self.tracked.store(true, Relaxed);
    }
}

/// The headers in the first page. Each later page is twice as long as the one before.
const FIRST: usize = scaled(64, 4, 4);

/// A table of headers that never moves, and is read without a lock.
#[derive(Debug)]
pub struct Headers {
    /// By the logarithm of their length.
    pages: [OnceLock<Box<[BlockHeader]>>; usize::BITS as usize],
}

impl Default for Headers {
    fn default() -> Self {
        Self { pages: [const { OnceLock::new() }; usize::BITS as usize] }
    }
}

impl Headers {
    #[inline]
    fn place(id: BlockId) -> (usize, usize) {
        let position = id.index() + FIRST;
        let page = position.ilog2() as usize;
        (page, position ^ (1 << page))
    }

    /// Describes a new block. Call it under the device's lock.
    #[inline]
    pub fn issue(
        &self,
        id: BlockId,
        address: u64,
        size: usize,
        timeline: TimelineId,
    ) -> &BlockHeader {
        let (page, index) = Self::place(id);
        let make = || (0..1 << page).map(|_| BlockHeader::new()).collect();
        let header: &BlockHeader = &self.pages[page].get_or_init(make)[index];
        header.address.store(address, Relaxed);
        header.size.store(size, Relaxed);
        header.timeline.store(timeline.0, Relaxed);
        header.tracked.store(false, Relaxed);
        header.home.store(0, Relaxed);
        header
    }

    /// The header of a block that has been allocated.
    #[inline]
    pub fn get(&self, id: BlockId) -> &BlockHeader {
        let (page, index) = Self::place(id);
        &self.pages[page].get().expect("the header was issued")[index]
    }
}
