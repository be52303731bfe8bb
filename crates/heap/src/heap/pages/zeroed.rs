//! Tells big zeroed blocks that will be written from sparse tables, by what became of earlier ones.
//!
//! The first kind is fastest on warm or huge pages. The second must cost nothing until it is touched.
//! Everything here is a guess that orders nothing: all Relaxed.

use super::Pool;
use super::furnish::Fill;
use super::run::{Claim, Page, Run};
use crate::heap::geometry::PAGE;
use crate::heap::tuning::{ZEROED_DENSE_MAX, ZEROED_SAMPLE_BYTES, ZEROED_SAMPLES};
use crate::os::{Extent, Os, blank};
use crate::sync::{AtomicBool, AtomicUsize, Relaxed};

#[repr(align(64))]
pub struct Zeroed {
    /// The pages in the largest such block seen written, since one was last seen unwritten.
    written: AtomicUsize,
    /// The latest block that was taken to be sparse, while it is live and not yet seen written.
    latest_start: AtomicUsize,
    latest_len: AtomicUsize,
    purge_failed: AtomicBool,
}
blank!(Zeroed { written, latest_start, latest_len, purge_failed });

impl Zeroed {
    /// Whether a request for `fill` should leave warm pages to others, who need not purge them.
    ///
    /// Not once a purge has failed: freed pages may then never turn cold, and the heap would grow
    /// with every such request.
    pub(super) fn wants_cold(&self, fill: Fill) -> bool {
        fill == Fill::SparseZeros && !self.purge_failed.load(Relaxed)
    }

    pub(super) fn note_failed_purge(&self) {
        self.purge_failed.store(true, Relaxed);
    }

    pub(super) fn note_sparse(&self, run: Run) {
        self.latest_start.store(run.start.0, Relaxed);
        self.latest_len.store(run.len(), Relaxed);
    }
}

/// Whether at least half of some pages spread over `run` pass `test`.
fn mostly(run: Run, mut test: impl FnMut(Page) -> bool) -> bool {
    let stride = (run.len() / ZEROED_SAMPLES).max(1);
    let stretches = (0..ZEROED_SAMPLES).map(|index| run.start + index * stride);
    2 * stretches.filter(|&start| test(start + start.scatter() % stride)).count() >= ZEROED_SAMPLES
}

impl<O: Os> Pool<O> {
    /// Whether a zeroed block of `pages` is to be taken for a sparse table.
    pub fn may_be_sparse(&self, pages: usize) -> bool {
        let zeroed = &self.zeroed;
        let is_dense = || pages <= 2 * zeroed.written.load(Relaxed);
        if pages <= ZEROED_DENSE_MAX || is_dense() {
            return false;
        }
        // Blocks such as a model's weights are never freed, but their small pages tell just as well.
        let latest =
            Run::new(Page(zeroed.latest_start.load(Relaxed)), zeroed.latest_len.load(Relaxed));
        let mut is_written = self.os.written_pages();
        if !latest.is_empty() && mostly(latest, |page| is_written(page.addr()) == Some(true)) {
            zeroed.written.fetch_max(latest.len(), Relaxed);
            zeroed.note_sparse(Run::EMPTY);
        }
        !is_dense()
    }

    /// Looks at a big zeroed block that is being freed, and purges it if it was hardly written.
    ///
    /// This reads its bytes, since a block that the heap itself cleared is resident either way.
    pub fn judge_zeroed(&self, block: &Claim) {
        let (zeroed, run) = (&self.zeroed, block.run());
        if zeroed.latest_start.load(Relaxed) == run.start.0 {
            zeroed.note_sparse(Run::EMPTY);
        }
        let is_written = |page: Page| {
            // SAFETY: the bytes lie in `block`, which has more pages than there are samples.
            !unsafe {
                self.os.is_zero(Extent { addr: page.addr() + PAGE / 2, len: ZEROED_SAMPLE_BYTES })
            }
        };
        let known = zeroed.written.load(Relaxed);
        let mut now = known.max(run.len());
        if !mostly(run, is_written) {
            self.cool(block);
            // A larger block that is sparse says nothing against the smaller ones that are not.
            now = if run.len() > 2 * known { known } else { 0 };
        }
        if now != known {
            zeroed.written.store(now, Relaxed);
        }
    }
}
