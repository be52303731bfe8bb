//! Chooses huge or small pages for each frame, within a budget of kernel mappings.
//!
//! One touch makes a huge frame resident, so a frame is huge only while it is all warm or all cold.

use super::Pool;
use super::furnish::Fill;
use super::map::Zone;
use super::run::{Run, coalesce};
use crate::heap::geometry::FRAME;
use crate::heap::tuning::{FIRST_SPLITS, HUGE_BLOCK, HUGE_HEAP, SPLITS_REFUSED};
use crate::os::{Backing, Os, blank};
use crate::sync::{AtomicIsize, AtomicU8, Relaxed};

/// When the heap asks for transparent huge pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HugePages {
    /// For a large program that writes what it allocates.
    Auto,
    /// Not at all.
    Never,
    /// For everything but big zeroed blocks that may be sparse.
    Always,
}

pub struct Advice {
    huge_pages: AtomicU8,
    /// Calls that may split a mapping, made so far less those allowed by counting the mappings.
    splits: AtomicIsize,
}
blank!(Advice { huge_pages, splits });

impl Advice {
    pub fn set_huge_pages(&self, when: HugePages) {
        self.huge_pages.store(when as u8, Relaxed);
    }

    /// Ends a spell of refusals, because there are fewer mappings now: the next call counts again.
    pub(super) fn note_mended(&self) {
        self.splits.fetch_min(FIRST_SPLITS as isize, Relaxed);
    }

    fn is(&self, when: HugePages) -> bool {
        self.huge_pages.load(Relaxed) == when as u8
    }
}

impl<O: Os> Pool<O> {
    /// The backing for the cold frames of `zone`, whatever the request.
    pub(super) fn usual_backing(&self, zone: Zone) -> Backing {
        let proved =
            self.density(zone).verdict().is_trusted() && self.budget.resident() >= HUGE_HEAP;
        if self.advice.is(HugePages::Always) || self.advice.is(HugePages::Auto) && proved {
            Backing::Huge
        } else {
            Backing::Small
        }
    }

    /// The backing for the cold frames of a request for `pages`.
    pub(super) fn backing_for(&self, pages: usize, fill: Fill, zone: Zone) -> Backing {
        let trusted = !self.density(zone).verdict().is_distrusted();
        match fill {
            Fill::SparseZeros => Backing::Small,
            _ if trusted && pages >= HUGE_BLOCK && self.advice.is(HugePages::Auto) => Backing::Huge,
            _ => self.usual_backing(zone),
        }
    }

    /// Sets the backing of each frame in which `run` has cold pages that are about to be used.
    pub(super) fn prepare_frames(&self, run: Run, backing: Backing) {
        let wanted = |piece: Run| {
            let cold = self.map.count(piece, |word| word.cold());
            let all_warm_after = || cold == self.map.count(piece.outer(FRAME), |word| word.cold());
            (cold > 0).then(|| {
                if backing == Backing::Huge && all_warm_after() { backing } else { Backing::Small }
            })
        };
        for change_to in [Backing::Huge, Backing::Small] {
            let changes = run.cut(FRAME).filter(|&piece| {
                self.map.frame(piece.start).backing() != change_to
                    && wanted(piece) == Some(change_to)
            });
            coalesce(changes.map(|piece| piece.outer(FRAME)))
                .for_each(|frames| self.advise(frames, change_to));
        }
    }

    /// Makes the frames that `run` covers only in part small, before it is purged. The kernel
    /// would otherwise fill them up again.
    pub(super) fn shrink_edges(&self, run: Run) {
        for edge in [run.start, run.end] {
            if edge.floor(FRAME) != edge && self.map.frame(edge).backing() == Backing::Huge {
                self.advise(Run::new(edge.floor(FRAME), FRAME), Backing::Small);
            }
        }
    }

    fn advise(&self, frames: Run, backing: Backing) {
        if self.may_split_mapping() && self.os.advise(frames.extent(), backing) {
            self.map.frames(frames).for_each(|frame| frame.set_patched(backing));
        }
    }

    /// Advises and records frames that have just been mapped.
    pub(super) fn adopt_frames(&self, frames: Run, zone: Zone) {
        let wanted = self.usual_backing(zone);
        let backing = if self.os.advise(frames.extent(), wanted) { wanted } else { Backing::Small };
        self.map.frames(frames).for_each(|frame| frame.set_fresh(backing));
    }

    /// Pays for one call that may cut a mapping in three.
    pub(super) fn may_split_mapping(&self) -> bool {
        let over = self.advice.splits.fetch_add(1, Relaxed) - FIRST_SPLITS as isize;
        if over < 0 {
            return true;
        }
        if over % SPLITS_REFUSED as isize != 0 {
            return false;
        }
        // Counting is slow, so an allowance too small to spread its cost is no allowance.
        let calls = self.os.spare_mappings() / 2;
        if calls >= FIRST_SPLITS {
            self.advice.splits.store(FIRST_SPLITS as isize - calls as isize, Relaxed);
        }
        calls >= FIRST_SPLITS
    }
}
