//! What the device's lock guards, and the count of the blocks that are taken.

use std::collections::HashMap;
use std::sync::Arc;

use super::backing::Backing;
use super::habit::Habit;
use super::lane::Kind;
use super::mark::{LaneId, Mark};
use super::order::Order;
use super::pieces::{Pieces, Status, Zone};
use super::raw::Raw;
use super::search::Need;
use super::tickets::{PieceId, Tickets};
use super::tuning::IDLE_LANES;
use super::users::{Holds, User};
use super::visit::Visit;
use crate::cuda::driver::Context;
use crate::storage::Error;

#[derive(Debug)]
pub struct State {
    pub context: Context,
    pub tickets: Arc<Tickets>,
    pub pieces: Pieces,
    pub order: Order,
    pub backing: Backing,
    /// The streams of each block that has more than one of the pool's own.
    pub records: HashMap<PieceId, Vec<User>>,
    pub holds: Holds,
    /// The blocks that are freed by pointer, with their streams.
    pub raw: HashMap<u64, Raw>,
    pub vacated: Vec<PieceId>,
    pub habit: Habit,
    /// Whether the pool has ever been refused memory.
    pub pressed: bool,
    /// The other devices whose streams have used the pool.
    pub strangers: Vec<Context>,
    /// How many lanes may be open before the finished ones are looked for.
    pub sweep_at: usize,
    pub limit: usize,
    pub may_wait: bool,
    /// The bytes in blocks, live or cached.
    pub taken: usize,
    births: u64,
    pub peak_taken: usize,
    pub waits: u64,
    pub moves: u64,
}

/// `size`, if a block of that size is large.
#[inline]
fn large(size: usize) -> usize {
    if Zone::of(size) == Zone::Large { size } else { 0 }
}

impl State {
    pub fn new(context: Context, tickets: Arc<Tickets>) -> Result<Self, Error> {
        let (backing, mut pieces) = (Backing::new(context)?, Pieces::default());
        if let Some(range) = backing.range() {
            let all = (range.end - range.start) as usize;
            let small = backing.total.next_multiple_of(backing.granule).min(all / 2);
            pieces.add(Zone::Small, range.start, small, Status::Hole);
            pieces.add(Zone::Large, range.start + small as u64, all - small, Status::Hole);
        }
        Ok(Self {
            context,
            tickets,
            pieces,
            order: Order::default(),
            backing,
            records: HashMap::new(),
            holds: Holds::default(),
            raw: HashMap::new(),
            vacated: Vec::new(),
            habit: Habit::default(),
            pressed: false,
            strangers: Vec::new(),
            sweep_at: IDLE_LANES,
            limit: usize::MAX,
            may_wait: true,
            taken: 0,
            births: 0,
            peak_taken: 0,
            waits: 0,
            moves: 0,
        })
    }

    /// A block of `size` bytes for `visit`'s work from now on.
    #[inline]
    pub fn allocate(
        &mut self,
        visit: Visit<'_>,
        size: usize,
        need: Need,
    ) -> Result<PieceId, Error> {
        // Large blocks merge first, which keeps the pool as tight as if it had no cache.
        if Zone::of(size) == Zone::Large {
            self.drain(visit.lane, false);
            self.habit.note(size, self.order[visit.lane].large);
        }
        let id = match self.fit(visit.lane, size) {
            Some(id) => id,
            None => self.search(visit, size, need)?,
        };
        self.births += 1;
        self.pieces[id].birth = (self.births, visit.lane);
        self.taken += size;
        self.peak_taken = self.peak_taken.max(self.taken);
        self.order[visit.lane].large += large(size);
        self.tickets.issue(id, self.pieces[id].start, size, visit.lane);
        Ok(id)
    }

    /// Frees a block, for reuse after `mark`.
    #[inline]
    pub fn release(&mut self, id: PieceId, mark: Mark) {
        let size = self.pieces[id].size;
        self.taken -= size;
        self.order[self.tickets.get(id).lane()].large -= large(size);
        self.pieces.put(id, Status::Free(mark));
    }

    /// Frees the blocks in `lane`'s cache: all, or just the large ones.
    #[inline]
    pub fn drain(&mut self, lane: LaneId, all: bool) {
        let Self { order, pieces, tickets, taken, .. } = self;
        let Kind::Own(queue) = &order[lane].kind else {
            return;
        };
        let (mark, mut freed, mut freed_large) = (Mark { lane, epoch: order[lane].epoch }, 0, 0);
        let release = |id| {
            freed += pieces[id].size;
            freed_large += large(pieces[id].size);
            pieces.put(id, Status::Free(mark));
        };
        if all {
            queue.cache.drain(tickets, release);
        } else {
            queue.cache.drain_large(tickets, release);
        }
        if freed > 0 {
            *taken -= freed;
            order[lane].large -= freed_large;
            order.mark(lane);
        }
    }
}
