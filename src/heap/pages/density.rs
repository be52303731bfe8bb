//! Learns whether the program writes what it allocates.
//!
//! If it does, huge pages and moved pages save it faults. If it does not, they would cost it memory,
//! while a generous stash costs none. Everything here is a guess that orders nothing: all Relaxed.

use super::Pool;
use super::furnish::Fill;
use super::map::Zone;
use super::run::{Claim, Page, Run};
use crate::heap::geometry::{FRAME, PAGE};
use crate::heap::tuning::{
    DENSITY_SAMPLES, HUGE_CREDIT, VOTES_FOR_SPARSE, VOTES_TO_DISTRUST, VOTES_TO_TRUST,
    ZEROED_DENSE_MAX, ZEROED_SAMPLE_BYTES, ZEROED_SAMPLES,
};
use crate::os::{Extent, Os, blank};
use crate::sync::{AtomicU8, AtomicUsize, Relaxed};

/// What has become of the runs that were handed out cold most recently.
#[derive(Default)]
struct Votes {
    sampled: usize,
    /// Touched at a page picked at random.
    written: usize,
    /// Touched at the start, but not there.
    grazed: usize,
}

/// What the heap concludes, as flags. With none, it has seen too little to say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict(u8);

impl Verdict {
    const TRUSTED: u8 = 1;
    const DISTRUSTED: u8 = 2;
    const SPARSE: u8 = 4;

    /// `on_credit` says that little has been handed out since the program last proved itself.
    fn of(votes: &Votes, on_credit: bool) -> Self {
        // Untouched runs may only be waiting their turn, and until then huge pages cost nothing.
        // It is the grazed ones that they would blow up.
        let trusted = votes.are_dense() || on_credit && 4 * votes.grazed < votes.sampled;
        let trust = match votes.sampled {
            VOTES_TO_TRUST.. if trusted => Self::TRUSTED,
            VOTES_TO_DISTRUST.. => Self::DISTRUSTED,
            _ => 0,
        };
        let sparse = votes.sampled >= VOTES_FOR_SPARSE && 8 * votes.written <= votes.sampled;
        Self(trust | if sparse { Self::SPARSE } else { 0 })
    }

    /// Huge pages will be filled.
    pub fn is_trusted(self) -> bool {
        self.0 & Self::TRUSTED != 0
    }

    /// Huge pages would be wasted.
    pub fn is_distrusted(self) -> bool {
        self.0 & Self::DISTRUSTED != 0
    }

    /// Few warm pages are really in memory.
    #[inline]
    pub fn is_sparse(self) -> bool {
        self.0 & Self::SPARSE != 0
    }
}

impl Votes {
    fn are_dense(&self) -> bool {
        2 * self.written >= self.sampled
    }
}

/// The first page of a run and another of its pages, as addresses.
struct Sample {
    /// Zero if the sample is unused.
    first: AtomicUsize,
    /// Zero once it has been seen touched.
    other: AtomicUsize,
}
blank!(Sample { first, other });

#[repr(C, align(64))]
pub struct Density {
    samples: [Sample; DENSITY_SAMPLES],
    next: AtomicUsize,
    /// Pages handed out cold since the samples last showed the program writing.
    unproven: AtomicUsize,
    learned: Learned,
}
blank!(Density {
    samples,
    next,
    unproven,
    learned
});

/// What every large call reads, on a line that is seldom written.
#[repr(align(64))]
struct Learned {
    verdict: AtomicU8,
    /// The pages in the largest big zeroed block seen written, since one was last seen unwritten.
    zeroed_written: AtomicUsize,
}
blank!(Learned {
    verdict,
    zeroed_written
});

impl Density {
    #[inline]
    pub fn verdict(&self) -> Verdict {
        Verdict(self.learned.verdict.load(Relaxed))
    }

    /// Counts `cold` pages as handed out.
    pub(super) fn extend_credit(&self, cold: usize) {
        self.unproven.fetch_add(cold, Relaxed);
    }

    /// Remembers `run`, which is being handed out cold.
    pub(super) fn sample(&self, run: Run) {
        // If it can be, the other page is in a frame that no block's start will make resident.
        let inner = run.skip(1).inner(FRAME);
        let among = if inner.is_empty() { run } else { inner };
        let sample = &self.samples[self.next.fetch_add(1, Relaxed) % DENSITY_SAMPLES];
        sample.first.store(run.start.addr(), Relaxed);
        sample.other.store(
            (among.start + run.start.scatter() % among.len()).addr(),
            Relaxed,
        );
    }

    /// How to provide a zeroed block of `pages`.
    #[inline]
    pub fn zeros_for(&self, pages: usize) -> Fill {
        let dense =
            pages <= ZEROED_DENSE_MAX || pages <= 2 * self.learned.zeroed_written.load(Relaxed);
        if dense {
            Fill::Zeros
        } else {
            Fill::SparseZeros
        }
    }
}

impl<O: Os> Pool<O> {
    /// Asks the kernel which of the sampled pages have been touched, and updates the verdict.
    pub fn judge_density(&self, zone: Zone) {
        let (density, mut votes) = (self.density(zone), Votes::default());
        let is_warm = |addr| {
            self.map
                .count(Run::new(Page::containing(addr), 1), |word| word.warm())
                > 0
        };
        for sample in &density.samples {
            let (first, other) = (sample.first.load(Relaxed), sample.other.load(Relaxed));
            // A page that has since been purged or moved says nothing.
            if first == 0 || other != 0 && !is_warm(other) {
                continue;
            }
            votes.sampled += 1;
            if other == 0 || self.os.is_resident(other) {
                sample.other.store(0, Relaxed);
                votes.written += 1;
            } else if self.os.is_resident(first) {
                votes.grazed += 1;
            }
        }
        if votes.sampled == 0 {
            return;
        }
        if votes.are_dense() {
            density.unproven.store(0, Relaxed);
        }
        let verdict = Verdict::of(
            &votes,
            density.unproven.load(Relaxed) <= HUGE_CREDIT.of(self.budget.resident()),
        );
        if verdict != density.verdict() {
            density.learned.verdict.store(verdict.0, Relaxed);
        }
    }

    /// Looks at a big zeroed block that is being freed, and purges it if it was hardly written.
    ///
    /// This reads its bytes, since a block that the heap itself cleared is resident either way.
    pub fn judge_zeroed(&self, block: &Claim) {
        let run = block.run();
        let stride = run.len() / ZEROED_SAMPLES;
        let is_written = |index: &usize| {
            let stretch = run.start + index * stride;
            let addr = (stretch + stretch.scatter() % stride).addr() + PAGE / 2;
            // SAFETY: the bytes lie in `block`.
            !unsafe {
                self.os.is_zero(Extent {
                    addr,
                    len: ZEROED_SAMPLE_BYTES,
                })
            }
        };
        let written = &self.density(Zone::Large).learned.zeroed_written;
        let known = written.load(Relaxed);
        let mut now = known.max(run.len());
        if 2 * (0..ZEROED_SAMPLES).filter(is_written).count() < ZEROED_SAMPLES {
            self.cool(block);
            // A larger block that is sparse says nothing against the smaller ones that are not.
            now = if run.len() > 2 * known { known } else { 0 };
        }
        if now != known {
            written.store(now, Relaxed);
        }
    }
}
