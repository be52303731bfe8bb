//! What the device's lock guards, and the count of the blocks that are taken.

use core::ops::Range;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::backing::Backing;
use super::cache::{Cache, SharedCaches};
use super::device_events::DeviceEvents;
use super::habit::Habit;
use super::lane::Kind;
use super::ledger::Ledger;
use super::mark::{LaneId, Mark};
use super::order::Order;
use super::pieces::{Pieces, Status, Zone};
use super::search::Need;
use super::tickets::{PieceId, Ticket, Tickets};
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
    /// Where the small blocks lie. Empty if memory comes in segments.
    pub small_addresses: Range<u64>,
    pub order: Order,
    pub backing: Backing,
    /// The streams of each block that has more than one of the pool's own.
    pub records: HashMap<PieceId, Vec<User>>,
    pub holds: Holds,
    pub shared_caches: Arc<SharedCaches>,
    pub device_events: DeviceEvents,
    pub vacated: VecDeque<PieceId>,
    /// Empty between calls. It is kept so that a drain need not allocate.
    drained: Vec<PieceId>,
    pub habit: Habit,
    /// Whether the pool has ever been refused memory.
    pub pressed: bool,
    /// The other devices whose streams have used the pool.
    pub strangers: Vec<Context>,
    /// How many lanes may be open before the finished ones are looked for.
    pub sweep_at: usize,
    pub may_wait: bool,
    /// The bytes in blocks, live or cached.
    pub taken: usize,
    births: u64,
    pub peak_taken: usize,
    pub waits: u64,
    pub use_waits: u64,
    pub moves: u64,
}

/// `size`, if a block of that size is large.
#[inline]
fn large(size: usize) -> usize {
    if Zone::of(size) == Zone::Large { size } else { 0 }
}

/// Takes a block that is being freed out of its lane's counts.
#[inline]
fn uncount(order: &mut Order, ticket: &Ticket) {
    let lane = &mut order[ticket.lane()];
    lane.large -= large(ticket.size());
    lane.pointers -= usize::from(ticket.home().is_some());
}

impl State {
    pub fn new(
        context: Context,
        tickets: Arc<Tickets>,
        ledger: Arc<Ledger>,
    ) -> Result<Self, Error> {
        let (backing, mut pieces) = (Backing::new(context, ledger)?, Pieces::default());
        let mut small_addresses = 0..0;
        if let Some(range) = backing.range() {
            let all = (range.end - range.start) as usize;
            let small = backing.total.next_multiple_of(backing.granule).min(all / 2);
            small_addresses = range.start..range.start + small as u64;
            pieces.add(Zone::Small, range.start, small, Status::Hole);
            pieces.add(Zone::Large, small_addresses.end, all - small, Status::Hole);
        }
        Ok(Self {
            context,
            tickets,
            pieces,
            small_addresses,
            order: Order::default(),
            backing,
            records: HashMap::new(),
            holds: Holds::default(),
            shared_caches: Arc::default(),
            device_events: DeviceEvents::new(context),
            vacated: VecDeque::new(),
            drained: Vec::new(),
            habit: Habit::default(),
            pressed: false,
            strangers: Vec::new(),
            sweep_at: IDLE_LANES,
            may_wait: true,
            taken: 0,
            births: 0,
            peak_taken: 0,
            waits: 0,
            use_waits: 0,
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
        uncount(&mut self.order, self.tickets.get(id));
        self.pieces.put(id, Status::Free(mark));
    }

    /// The cache that holds `lane`'s freed blocks, perhaps among other lanes'.
    pub fn cache_of(&self, lane: LaneId) -> Option<&Cache> {
        match &self.order[lane].kind {
            Kind::Own(queue) => Some(&queue.cache),
            Kind::Pointers(home) => Some(self.shared_caches.of(*home)),
            _ => None,
        }
    }

    /// Frees the blocks in `lane`'s cache: all, or just the large ones.
    #[inline]
    pub fn drain(&mut self, lane: LaneId, all: bool) {
        let mut drained = core::mem::take(&mut self.drained);
        match self.cache_of(lane) {
            Some(cache) if all => cache.drain(&self.tickets, |id| drained.push(id)),
            Some(cache) => cache.drain_large(&self.tickets, |id| drained.push(id)),
            None => {}
        }
        for id in drained.drain(..) {
            let mark = self.order.mark(self.tickets.get(id).lane());
            self.release(id, mark);
        }
        self.drained = drained;
    }
}
