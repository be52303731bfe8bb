//! Learns whether the program writes what it allocates.
//!
//! If it does, huge pages and moved pages save it faults. If it does not, they would cost it memory,
//! while a generous stash costs none. Everything here is a guess that orders nothing: all Relaxed.

use super::Pool;
use super::furnish::Fill;
use super::run::{Claim, Page, Run};
use crate::heap::geometry::PAGE;
use crate::heap::tuning::{DENSITY_SAMPLES, ZEROED_DENSE_MAX, ZEROED_SAMPLE_BYTES, ZEROED_SAMPLES};
use crate::os::{Extent, Os, blank};
use crate::sync::{AtomicU8, AtomicUsize, Relaxed};

/// How much of what it was recently given the program has touched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Too few samples to say.
    Unproven,
    /// Half or more.
    Dense,
    Mixed,
    /// An eighth or less.
    Sparse,
}

impl Verdict {
    const ALL: [Self; 4] = [Self::Unproven, Self::Dense, Self::Mixed, Self::Sparse];

    /// A few samples can show that a program writes. It takes more to show that it does not, since
    /// it may only not have got there yet.
    fn of(touched: usize, sampled: usize) -> Option<Self> {
        if 2 * touched >= sampled {
            (8 * sampled >= DENSITY_SAMPLES).then_some(Self::Dense)
        } else if 2 * sampled < DENSITY_SAMPLES {
            None
        } else if 8 * touched <= sampled {
            Some(Self::Sparse)
        } else {
            Some(Self::Mixed)
        }
    }
}

#[repr(C, align(64))]
pub struct Density {
    /// Each is zero, or a page's address, plus [`TOUCHED`](Self::TOUCHED) once it has been seen so.
    samples: [AtomicUsize; DENSITY_SAMPLES],
    next: AtomicUsize,
    /// The pages in the largest big zeroed block seen written, since one was last seen unwritten.
    zeroed_written: AtomicUsize,
    verdict: AtomicU8,
}
blank!(Density {
    samples,
    next,
    zeroed_written,
    verdict
});

impl Density {
    const TOUCHED: usize = 1;

    #[inline]
    pub fn verdict(&self) -> Verdict {
        Verdict::ALL[usize::from(self.verdict.load(Relaxed)) % Verdict::ALL.len()]
    }

    /// Remembers `count` pages of `run`, which is being handed out cold.
    pub(super) fn sample(&self, run: Run, count: usize) {
        for _ in 0..count {
            let turn = self.next.fetch_add(1, Relaxed);
            let page = run.start + (run.start + turn).scatter() % run.len();
            self.samples[turn % DENSITY_SAMPLES].store(page.addr(), Relaxed);
        }
    }

    /// How to provide a zeroed block of `pages`.
    #[inline]
    pub fn zeros_for(&self, pages: usize) -> Fill {
        let dense = pages <= ZEROED_DENSE_MAX || pages <= 2 * self.zeroed_written.load(Relaxed);
        if dense {
            Fill::Zeros
        } else {
            Fill::SparseZeros
        }
    }
}

impl<O: Os> Pool<O> {
    /// Asks the kernel which of the sampled pages have been touched, and updates the verdict.
    pub fn judge_density(&self) {
        let (mut touched, mut sampled) = (0, 0);
        for slot in &self.density.samples {
            let mut sample = slot.load(Relaxed);
            if sample == 0 {
                continue;
            }
            if sample & Density::TOUCHED == 0 {
                // A page that has since been purged or moved says nothing.
                if self
                    .map
                    .count(Run::new(Page::containing(sample), 1), |word| word.warm())
                    == 0
                {
                    continue;
                }
                if self.os.is_resident(sample) {
                    sample |= Density::TOUCHED;
                    slot.store(sample, Relaxed);
                }
            }
            touched += sample & Density::TOUCHED;
            sampled += 1;
        }
        if let Some(verdict) =
            Verdict::of(touched, sampled).filter(|&new| new != self.density.verdict())
        {
            self.density.verdict.store(verdict as u8, Relaxed);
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
        let known = self.density.zeroed_written.load(Relaxed);
        let mut now = known.max(run.len());
        if 2 * (0..ZEROED_SAMPLES).filter(is_written).count() < ZEROED_SAMPLES {
            self.cool(block);
            // A larger block that is sparse says nothing against the smaller ones that are not.
            now = if run.len() > 2 * known { known } else { 0 };
        }
        if now != known {
            self.density.zeroed_written.store(now, Relaxed);
        }
    }
}
