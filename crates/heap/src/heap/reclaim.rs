//! Gives memory back: on request, when the program goes idle, and slowly while it is busy.

use core::time::Duration;

use super::Heap;
use super::cache::Local;
use super::geometry::PAGE;
use super::pages::{Claim, Page, Run, coalesce};
use super::slab::Id;
use super::span::Span;
use super::tuning::{
    DECAY_PERIOD, DECAY_SPAN_ONE_IN, IDLE_AFTER, IDLE_CALLS, IDLE_CPU, RECLAIM_FROM, TICK,
    TICK_IN_CGROUP,
};
use crate::os::{Os, blank};
use crate::sync::{Acquire, AtomicU8, AtomicUsize, Relaxed, Release};

/// Sees to it that a large heap has one reclaimer thread, and a small one none.
pub struct Reclaimer {
    state: AtomicU8,
    /// After a failed start, the size in pages that the heap must reach before the next try.
    retry_from: AtomicUsize,
}
blank!(Reclaimer { state, retry_from });

impl Reclaimer {
    /// The heap has grown while large, since the thread last looked.
    const WANTED: u8 = 1;
    const RUNNING: u8 = 2;

    /// Asks for the thread if the heap, which has just grown, is large at `resident` pages.
    pub(super) fn note_growth(&self, resident: usize) {
        if resident >= RECLAIM_FROM.max(self.retry_from.load(Relaxed)) {
            // Release pairs with `should_stop` and `reset`, which then see the growth.
            self.state.fetch_or(Self::WANTED, Release);
        }
    }

    /// Whether a thread is wanted and none runs.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.state.load(Relaxed) == Self::WANTED
    }

    /// Whether the caller must start the thread now. One caller is told so.
    pub fn take_start(&self) -> bool {
        self.state
            .compare_exchange(Self::WANTED, Self::WANTED | Self::RUNNING, Relaxed, Relaxed)
            .is_ok()
    }

    /// Records that there is no thread.
    pub(super) fn reset(&self) {
        // Acquire pairs with `note_growth`: whoever erases a request sees the growth behind it.
        self.state.swap(0, Acquire);
    }

    /// Whether the thread must exit now. A request that races with this keeps it running.
    fn should_stop(&self, is_small: impl FnOnce() -> bool) -> bool {
        self.state.swap(Self::RUNNING, Acquire);
        is_small() && self.state.compare_exchange(Self::RUNNING, 0, Relaxed, Relaxed).is_ok()
    }
}

/// What the clocks say at one tick.
#[derive(Clone, Copy, Debug)]
pub struct Clocks {
    /// Monotonic time.
    pub now: Duration,
    /// The CPU time that the program has used.
    pub cpu: Duration,
}

/// What the reclaimer thread remembers between ticks.
pub struct Watch {
    /// The clocks and the count of calls when the program was last seen busy, or last trimmed.
    quiet_since: Clocks,
    calls_then: usize,
    /// The count of calls at the last trim.
    trimmed_at: Option<usize>,
    last_decay: Duration,
    /// Whether the thread may open the cgroup's files.
    pub sees_cgroup: bool,
}

impl<O: Os> Heap<O> {
    /// Records that the thread could not be started. It is asked for again once the heap has grown
    /// by a quarter.
    pub fn note_failed_start(&self) {
        let resident = self.pool.budget.resident();
        self.reclaimer.retry_from.store(resident + resident / 4, Relaxed);
        self.reclaimer.reset();
    }

    /// Records that the thread has ended early. It is due again at once if the heap is large.
    pub fn note_interruption(&self) {
        self.reclaimer.reset();
        self.note_growth();
    }

    /// Starts watching the program.
    pub fn watch(&self, clocks: Clocks) -> Watch {
        self.reclaimer.retry_from.store(0, Relaxed);
        Watch {
            quiet_since: clocks,
            calls_then: self.calls(),
            trimmed_at: None,
            last_decay: clocks.now,
            sees_cgroup: true,
        }
    }

    /// One tick of the reclaimer. Returns the time to the next, or `None` if the thread is to exit.
    pub fn tick(&self, watch: &mut Watch, clocks: Clocks) -> Option<Duration> {
        let calls = self.calls();
        let busy = calls.wrapping_sub(watch.calls_then) > IDLE_CALLS
            || clocks.cpu.saturating_sub(watch.quiet_since.cpu) > IDLE_CPU;
        let idle = !busy && clocks.now.saturating_sub(watch.quiet_since.now) >= IDLE_AFTER;
        if busy || idle {
            (watch.quiet_since, watch.calls_then) = (clocks, calls);
        }
        let shortfall = if watch.sees_cgroup { self.pool.cgroup_shortfall(0) } else { 0 };
        let tight = self.pool.purge_idle(shortfall) < shortfall;
        if (idle || tight) && watch.trimmed_at != Some(calls) {
            self.trim(None);
            watch.trimmed_at = Some(calls);
        }
        if clocks.now.saturating_sub(watch.last_decay) >= DECAY_PERIOD {
            self.decay();
            watch.last_decay = clocks.now;
        }
        if self.reclaimer.should_stop(|| self.pool.budget.resident() < RECLAIM_FROM) {
            return None;
        }
        Some(if watch.sees_cgroup && self.pool.cgroup.is_confined() {
            TICK_IN_CGROUP
        } else {
            TICK
        })
    }

    /// Gives back every free page that can be reached, and says how many bytes that was.
    pub fn trim(&self, local: Option<Local<'_>>) -> usize {
        let before = self.pool.budget.resident();
        self.empty_caches(local);
        self.hollow_spans(|_| true);
        self.pool.purge_idle(usize::MAX);
        self.pool.mend();
        self.free_list.collect_retired();
        before.saturating_sub(self.pool.budget.resident()) * PAGE
    }

    /// Gives back the pages that nothing has used since the last call.
    pub fn decay(&self) {
        self.empty_caches(None);
        self.hollow_spans(|span| {
            !span.take_used()
                && span.free_blocks() * DECAY_SPAN_ONE_IN >= span.class().span_blocks()
        });
        self.pool.decay();
        self.pool.mend();
    }

    /// Purges the free pages inside the spans that `pick` chooses.
    pub(super) fn hollow_spans(&self, pick: impl Fn(&Span) -> bool) {
        for (id, span) in self.free_list.spans.iter() {
            // Both are guesses, since nothing stops the descriptor from changing yet.
            if pick(span) && span.free_blocks() * span.class().size() >= PAGE {
                self.hollow(id, span);
            }
        }
    }

    /// Purges the pages that a span's free blocks cover.
    fn hollow(&self, id: Id, span: &Span) {
        let Some(mut hold) = span.hold_in_place() else { return };
        let (class, run, free) = (span.class(), span.run(), hold.free_bits());
        let is_free = |block: usize| {
            block >= class.span_blocks() || free[block / 64] >> (block % 64) & 1 != 0
        };
        let is_unused = |page: &usize| {
            (class.block_at(page * PAGE)..=class.block_at((page + 1) * PAGE - 1)).all(is_free)
        };
        let unused =
            (0..run.len()).filter(is_unused).map(|page| Run::new(Page(run.start.0 + page), 1));
        for pages in coalesce(unused) {
            // SAFETY: every block that has a byte in these pages is free, and only a holder takes one.
            if self.pool.cool(&unsafe { Claim::assume(pages) }) > 0 {
                hold.set_hollow(true);
            }
        }
        self.discharge(None, id, hold.end());
    }
}
