//! Learns whether the program writes what it allocates.
//!
//! If it does, huge pages and moved pages save it faults. If it does not, they would cost it memory,
//! while a generous stash costs none. Everything here is a guess that orders nothing: all Relaxed.

use super::Pool;
use super::map::Zone;
use super::run::{Page, Run};
use crate::heap::geometry::FRAME;
use crate::heap::tuning::{
    BLIND_CREDIT, DENSITY_SAMPLES, HUGE_CREDIT, VOTES_FOR_SPARSE, VOTES_TO_DISTRUST, VOTES_TO_TRUST,
};
use crate::os::{Backing, Os, blank};
use crate::sync::{AtomicBool, AtomicU8, AtomicUsize, Relaxed};

/// What has become of the runs that were handed out cold most recently.
#[derive(Default)]
struct Votes {
    sampled: usize,
    /// Touched at a page picked at random.
    written: usize,
    /// Touched at the start, but not there.
    grazed: usize,
    /// Not among the sampled, because the kernel would not tell.
    unknown: usize,
}

impl Votes {
    fn are_dense(&self) -> bool {
        self.sampled > 0 && 2 * self.written >= self.sampled
    }
}

/// What the heap concludes, as flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict(u8);

impl Verdict {
    const UNDECIDED: Self = Self(0);
    const TRUSTED: u8 = 1;
    const DISTRUSTED: u8 = 2;
    const SPARSE: u8 = 4;

    /// The verdict after `votes`. `on_credit` says that little has been handed out since the
    /// program last proved itself.
    fn revise(self, votes: &Votes, on_credit: bool) -> Self {
        // Untouched runs may only be waiting their turn, and until then huge pages cost nothing.
        // It is the grazed ones that they would blow up.
        let trusted = votes.are_dense() || on_credit && 4 * votes.grazed < votes.sampled;
        let trust = match votes.sampled {
            VOTES_TO_TRUST.. if trusted => Self::TRUSTED,
            VOTES_TO_DISTRUST.. => Self::DISTRUSTED,
            // Huge pages are a bet that only evidence can settle.
            0 if votes.unknown >= VOTES_TO_DISTRUST => Self::DISTRUSTED,
            _ => self.0 & !Self::SPARSE,
        };
        let sparse = (votes.sampled >= VOTES_FOR_SPARSE || self.is_sparse() && votes.unknown == 0)
            && 8 * votes.written <= votes.sampled;
        Self(trust | if sparse { Self::SPARSE } else { 0 })
    }

    /// The heap has seen too little to say.
    pub fn is_undecided(self) -> bool {
        self == Self::UNDECIDED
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

/// The first page of a run and another of its pages, as addresses.
struct Sample {
    /// Zero if the sample is unused.
    first: AtomicUsize,
    /// Zero once it has been seen touched.
    other: AtomicUsize,
    /// `other` shares a huge page with the start of some block, so its being resident proves nothing.
    blind: AtomicBool,
}
blank!(Sample { first, other, blind });

#[repr(C, align(64))]
pub struct Density {
    samples: [Sample; DENSITY_SAMPLES],
    next: AtomicUsize,
    /// Pages handed out cold since the samples last showed the program writing.
    unproven: AtomicUsize,
    /// Pages handed out where samples are blind, since the verdict last lapsed.
    unseen: AtomicUsize,
    verdict: Published,
}
blank!(Density { samples, next, unproven, unseen, verdict });

/// What every large call reads, on a line that is seldom written.
#[repr(align(64))]
struct Published {
    flags: AtomicU8,
}
blank!(Published { flags });

impl Density {
    #[inline]
    pub fn verdict(&self) -> Verdict {
        Verdict(self.verdict.flags.load(Relaxed))
    }

    fn publish(&self, verdict: Verdict) {
        if verdict != self.verdict() {
            self.verdict.flags.store(verdict.0, Relaxed);
        }
    }

    /// Forgets everything, so that the next runs get small pages and show what the program does now.
    fn lapse(&self) {
        self.samples.iter().for_each(|sample| sample.first.store(0, Relaxed));
        self.unseen.store(0, Relaxed);
        self.publish(Verdict::UNDECIDED);
    }
}

impl<O: Os> Pool<O> {
    /// Notes that `run` is being handed out at the cost of `cold` pages. With `sample`, it is one of
    /// those to be looked at later.
    pub(super) fn note_run(&self, zone: Zone, run: Run, cold: usize, sample: bool) {
        let density = self.density(zone);
        // If it can be, the other page is in a frame that no block's start will make resident, or
        // at least at neither end, where a header or a terminator goes.
        let inner = run.skip(1).inner(FRAME);
        let middle = if run.len() > 2 { run.first(run.len() - 1).skip(1) } else { run };
        let among = if inner.is_empty() { middle } else { inner };
        let other = among.start + run.start.scatter() % among.len();
        // Spans are not doubted again: small blocks leave few pages untouched, even if only grazed.
        let blind = zone == Zone::Large
            && inner.is_empty()
            && self.map.frame(other).backing() == Backing::Huge;

        density.unproven.fetch_add(cold, Relaxed);
        // Runs that stay untouched show that under huge pages too.
        if blind
            && !density.verdict().is_sparse()
            && density.unseen.fetch_add(cold, Relaxed) > BLIND_CREDIT.of(self.budget.resident())
        {
            density.lapse();
        } else if sample {
            let sample = &density.samples[density.next.fetch_add(1, Relaxed) % DENSITY_SAMPLES];
            sample.first.store(run.start.addr(), Relaxed);
            sample.other.store(other.addr(), Relaxed);
            sample.blind.store(blind, Relaxed);
        }
    }

    /// Notes that `run` serves a thread's `nth` request that its stash could not.
    ///
    /// A heap that has stopped growing takes no samples, yet a thread that keeps missing may be one
    /// for which a looser stash would cost nothing. So it is sampled too, ever more seldom.
    pub fn note_miss(&self, run: Run, nth: usize) {
        let to_go = nth.checked_next_power_of_two().map_or(usize::MAX, |due| due - nth);
        if nth > DENSITY_SAMPLES && to_go <= VOTES_FOR_SPARSE {
            if to_go == 0 {
                self.judge_density(Zone::Large);
            } else {
                self.note_run(Zone::Large, run, 0, true);
            }
        }
    }

    /// Asks the kernel which of the sampled pages have been touched, and updates the verdict.
    pub fn judge_density(&self, zone: Zone) {
        let (density, mut votes) = (self.density(zone), Votes::default());
        let is_warm =
            |addr| self.map.count(Run::new(Page::containing(addr), 1), |word| word.warm()) > 0;
        let mut is_written = self.os.written_pages();
        for sample in &density.samples {
            let (first, other) = (sample.first.load(Relaxed), sample.other.load(Relaxed));
            // A page that has since been purged or moved says nothing.
            if first == 0 || other != 0 && !is_warm(other) {
                continue;
            }
            let Some(written) = (other == 0).then_some(true).or_else(|| is_written(other)) else {
                votes.unknown += 1;
                continue;
            };
            if written {
                sample.other.store(0, Relaxed);
                if sample.blind.load(Relaxed) {
                    continue;
                }
                votes.written += 1;
            } else if is_written(first) != Some(false) {
                votes.grazed += 1;
            }
            votes.sampled += 1;
        }
        if votes.are_dense() {
            density.unproven.store(0, Relaxed);
        }
        let on_credit = density.unproven.load(Relaxed) <= HUGE_CREDIT.of(self.budget.resident());
        density.publish(density.verdict().revise(&votes, on_credit));
    }
}
