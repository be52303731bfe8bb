//! A pool's map, for snapshots, and a check of its books.

use super::mark::LaneId;
use super::pieces::{Status, Zone};
use super::{Pool, Shared};

/// Mapped addresses that follow one another.
#[derive(Clone, Debug)]
pub struct Segment {
    /// The first byte.
    pub address: u64,
    /// The sum of the blocks' sizes.
    pub size: usize,
    /// Whether it is for blocks of more than 1 MiB.
    pub is_large: bool,
    /// In address order.
    pub blocks: Vec<SegmentBlock>,
}

/// A part of a [`Segment`].
#[derive(Clone, Copy, Debug)]
pub struct SegmentBlock {
    /// The first byte.
    pub address: u64,
    /// After rounding.
    pub size: usize,
    /// Whether it is in use.
    pub state: BlockState,
    /// Tells streams apart: the one that made a live block, or that a pending one waits for.
    pub stream: u64,
}

/// Whether a [`SegmentBlock`] is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockState {
    /// Not freed.
    Live,
    /// Freed, behind work that is not known to be complete.
    Pending,
    /// Any stream may have it.
    Free,
}

impl Pool {
    /// Every mapped byte, in address order.
    #[doc(hidden)]
    pub fn segments(&self) -> Vec<Segment> {
        let resumed = self.0.with_regions().filter(|pool| !pool.regions.is_paused());
        let mut segments: Vec<_> = resumed.flat_map(Shared::segments).collect();
        segments.sort_unstable_by_key(|segment| segment.address);
        segments
    }

    /// How many lanes, joint marks and uses the pool remembers. For tests.
    #[doc(hidden)]
    pub fn records(&self) -> usize {
        let state = self.0.lock().expect("the process has not forked");
        let users: usize = state.order.ids().map(|lane| state.order[lane].users).sum();
        state.order.open_lanes() + state.order.joints() + users
    }

    /// Panics unless the pool's books balance. For tests and fuzzers.
    #[doc(hidden)]
    pub fn check(&self) {
        let state = self.0.lock().expect("the process has not forked");
        state.pieces.check();
        let (mut taken, mut free) = (0, 0);
        for (id, piece) in state.pieces.iter() {
            match piece.status {
                Status::Taken => taken += piece.size,
                Status::Free(mark) => {
                    free += piece.size;
                    assert!(
                        state.order[mark.lane].marked >= mark.epoch || mark.lane == LaneId::JOINT
                    );
                }
                Status::Vacated(_) => assert!(state.vacated.contains(&id)),
                Status::Hole | Status::Spare => {}
            }
        }
        assert_eq!((taken, taken + free), (state.taken, state.backing.reserved));
        assert!(state.records.keys().all(|&id| state.pieces[id].status == Status::Taken));
        let users: usize = state.order.ids().map(|lane| state.order[lane].users).sum();
        assert_eq!(users, state.records.values().map(Vec::len).sum());
    }
}

impl Shared {
    fn segments(&self) -> Vec<Segment> {
        let Ok(mut state) = self.lock() else {
            return Vec::new();
        };
        state.gather(None);
        let mut pieces: Vec<_> = state.pieces.iter().collect();
        pieces.sort_unstable_by_key(|(_, piece)| piece.start);
        let mut segments: Vec<Segment> = Vec::new();
        for (id, piece) in pieces {
            let (block_state, lane) = match piece.status {
                Status::Taken => (BlockState::Live, self.tickets.get(id).lane()),
                Status::Free(mark) if mark.lane == LaneId::DONE => (BlockState::Free, mark.lane),
                Status::Free(mark) => (BlockState::Pending, mark.lane),
                _ => continue,
            };
            let (address, size) = (piece.start, piece.size);
            let block = SegmentBlock { address, size, state: block_state, stream: lane.0.into() };
            match segments.last_mut() {
                Some(last)
                    if piece.before.is_some() && last.address + last.size as u64 == address =>
                {
                    last.size += size;
                    last.blocks.push(block);
                }
                _ => segments.push(Segment {
                    address,
                    size,
                    is_large: piece.zone == Zone::Large,
                    blocks: vec![block],
                }),
            }
        }
        segments
    }
}
