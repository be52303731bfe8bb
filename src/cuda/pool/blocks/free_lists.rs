//! The lists in which idle blocks are found: segregated free lists for each timeline, and the holes.

use super::bins::{Bin, Bins};
use super::block::{Block, Links, Status};
use super::chain::Chain;
use crate::cuda::order::{SyncPoint, TimelineId};
use crate::cuda::pool::cache::BlockId;
use crate::cuda::pool::policy::Zone;

/// How many blocks of one bin a search compares.
const BIN_SCAN: usize = 16;

/// The heads of the lists. Their links are in the blocks.
#[derive(Debug, Default)]
pub struct FreeLists {
    /// By timeline, then by zone.
    bins: Vec<[Bins; 2]>,
    /// By zone.
    holes: [Option<BlockId>; 2],
}

#[inline]
fn list(chain: &Chain, head: Option<BlockId>) -> impl Iterator<Item = BlockId> {
    core::iter::successors(head, |&id| chain[id].links.older)
}

fn lists_from(chain: &Chain, bins: &Bins, from: Bin) -> impl Iterator<Item = BlockId> {
    bins.heads_from(from).flat_map(|head| list(chain, Some(head)))
}

impl FreeLists {
    /// Puts a free block or a hole at the head of its list.
    #[inline]
    pub fn insert(&mut self, chain: &mut Chain, id: BlockId) {
        let Block { status, zone, size, .. } = chain[id];
        let (bin, older) = match status {
            Status::Free(SyncPoint { timeline, .. }) => {
                if self.bins.len() <= timeline.index() {
                    self.bins.resize_with(timeline.index() + 1, Default::default);
                }
                let (bins, bin) = (&mut self.bins[timeline.index()][zone as usize], Bin::of(size));
                let older = bins.head(bin);
                bins.set_head(bin, Some(id));
                (bin, older)
            }
            Status::Hole => (Bin::default(), self.holes[zone as usize].replace(id)),
            _ => return,
        };
        if let Some(older) = older {
            chain[older].links.newer = Some(id);
        }
        chain[id].links = Links { bin, newer: None, older };
    }

    #[inline]
    pub fn remove(&mut self, chain: &mut Chain, id: BlockId) {
        let Block { status, zone, links: Links { bin, newer, older }, .. } = chain[id];
        debug_assert!(matches!(status, Status::Free(_) | Status::Hole));
        match (newer, status) {
            (Some(newer), _) => chain[newer].links.older = older,
            (None, Status::Free(SyncPoint { timeline, .. })) => {
                self.bins[timeline.index()][zone as usize].set_head(bin, older)
            }
            (None, _) => self.holes[zone as usize] = older,
        }
        if let Some(older) = older {
            chain[older].links.newer = newer;
        }
    }

    /// The smallest free block of `timeline` that holds `size` bytes, and of those the lowest.
    #[inline]
    pub fn best_fit(&self, chain: &Chain, timeline: TimelineId, size: usize) -> Option<BlockId> {
        let bins = &self.bins.get(timeline.index())?[Zone::of(size) as usize];
        let mut from = Bin::of(size);
        loop {
            let bin = bins.first_from(from)?;
            let (mut best, mut least) = (None, (usize::MAX, 0));
            for id in list(chain, bins.head(bin)).take(BIN_SCAN) {
                let block = &chain[id];
                if block.size >= size && (block.size, block.start) < least {
                    (best, least) = (Some(id), (block.size, block.start));
                }
            }
            if best.is_some() {
                return best;
            }
            from = bin.next();
        }
    }

    pub fn free_on(&self, chain: &Chain, timeline: TimelineId) -> impl Iterator<Item = BlockId> {
        let zones = self.bins.get(timeline.index()).into_iter().flatten();
        zones
            .filter(|bins| !bins.is_empty())
            .flat_map(|bins| lists_from(chain, bins, Bin::default()))
    }

    /// Of each timeline, the first `most` blocks of the bin for `size`, and as many of the larger bins.
    pub fn about_as_large(
        &self,
        chain: &Chain,
        zone: Zone,
        size: usize,
        most: usize,
    ) -> impl Iterator<Item = BlockId> {
        let own = Bin::of(size);
        let all = self.bins.iter().map(move |zones| &zones[zone as usize]);
        all.filter(|bins| !bins.is_empty()).flat_map(move |bins| {
            let larger = lists_from(chain, bins, own.next()).take(most);
            list(chain, bins.head(own)).take(most).chain(larger)
        })
    }

    pub fn holes(&self, chain: &Chain, zone: Zone) -> impl Iterator<Item = BlockId> {
        list(chain, self.holes[zone as usize])
    }

    /// The blocks of every list. Panics if a free one is in the wrong list.
    pub fn checked_members(&self, chain: &Chain) -> Vec<BlockId> {
        let mut listed = Vec::from_iter(self.holes.iter().flat_map(|&head| list(chain, head)));
        for (timeline, zones) in self.bins.iter().enumerate() {
            for (zone, bins) in Zone::ALL.into_iter().zip(zones) {
                listed.extend(lists_from(chain, bins, Bin::default()).inspect(|&id| {
                    let block = &chain[id];
                    assert_eq!(block.sync_point().map(|it| it.timeline.index()), Some(timeline));
                    assert_eq!((block.zone, block.links.bin), (zone, Bin::of(block.size)));
                }));
            }
        }
        listed
    }
}
