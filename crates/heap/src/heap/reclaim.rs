//! Gives memory back: on request, when the program goes idle, and slowly while it is busy.

use core::time::Duration;

use super::Heap;
use super::cache::Local;
use super::geometry::{PAGE, SMALL_MAX};
use super::pages::{Claim, Headroom, Page, Run, coalesce};
use super::slab::Id;
use super::span::Span;
use super::tuning::{
    DECAY_PERIOD, DECAY_SPAN_ONE_IN, FASTEST_GROWTH, IDLE_AFTER, IDLE_CALLS, IDLE_CPU,
    RECLAIM_FROM, SHORTEST_TICK, START_AFTER, TICK,
};
use crate::os::{Os, blank};
use crate::sync::{Acquire, AtomicU8, AtomicU64, AtomicUsize, Relaxed, Release};

/// Sees to it that a large heap has one reclaimer thread, and a small one none.
pub struct Reclaimer {
    state: AtomicU8,
    watch: Watch,
}
blank!(Reclaimer { state, watch });

impl Reclaimer {
    /// The heap has grown while large, since the thread last looked.
    const WANTED: u8 = 1;
    const RUNNING: u8 = 2;

    /// Asks for the thread if the heap, which has just grown, is large at `resident` pages.
    pub(super) fn note_growth(&self, resident: usize) {
        if resident >= RECLAIM_FROM {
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

/// A reading of a clock.
struct Instant {
    nanos: AtomicU64,
}
blank!(Instant { nanos });

impl Instant {
    fn set(&self, time: Duration) {
        self.nanos.store(time.as_nanos() as u64, Relaxed);
    }

    fn elapsed(&self, now: Duration) -> Duration {
        now.saturating_sub(Duration::from_nanos(self.nanos.load(Relaxed)))
    }

    /// Whether `period` has passed, in which case the next one starts now. One caller is told so.
    fn take_period(&self, now: Duration, period: Duration) -> bool {
        let (now, period) = (now.as_nanos() as u64, period.as_nanos() as u64);
        let restart = |then| (now.saturating_sub(then) >= period).then_some(now);
        self.nanos.fetch_update(Relaxed, Relaxed, restart).is_ok()
    }
}

/// What is remembered between ticks. It outlasts the thread, which every fork ends. It only decides
/// when pages go back, so it is Relaxed.
struct Watch {
    /// The clocks and the count of calls when the program was last seen busy, or last trimmed.
    quiet_since: Instant,
    cpu_then: Instant,
    calls_then: AtomicUsize,
    /// The count of calls at the last trim.
    trimmed_at: AtomicUsize,
    last_decay: Instant,
    /// When a cgroup's limit last forced a trim.
    last_squeeze: Instant,
    /// When one of the program's threads last did the reclaimer's work.
    last_stand_in: Instant,
}
blank!(Watch {
    quiet_since,
    cpu_then,
    calls_then,
    trimmed_at,
    last_decay,
    last_squeeze,
    last_stand_in
});

impl<O: Os> Heap<O> {
    /// Records that the thread has ended early, or could not be started.
    /// It is due again at once if the heap is large.
    pub fn note_interruption(&self) {
        self.reclaimer.reset();
        self.note_growth();
    }

    /// Counts a slow call for `bytes` that has found the reclaimer due, and says whether there have
    /// been enough of those for the caller to start it.
    pub fn is_reclaimer_overdue(&self, local: Option<Local<'_>>, bytes: usize) -> bool {
        let overdue = &self.tally_of(local).overdue;
        let total = overdue.load(Relaxed).saturating_add(bytes.max(SMALL_MAX));
        overdue.store(if total < START_AFTER { total } else { 0 }, Relaxed);
        total >= START_AFTER
    }

    /// Makes the caller's count start again.
    pub fn postpone_reclaimer(&self, local: Option<Local<'_>>) {
        self.tally_of(local).overdue.store(0, Relaxed);
    }

    /// One tick of the reclaimer. Returns the time to the next, or `None` if the thread is to exit.
    pub fn tick(&self, clocks: Clocks, may_open_files: bool) -> Option<Duration> {
        let pause = self.tend(clocks, may_open_files);
        let is_small = || self.pool.budget.resident() < RECLAIM_FROM;
        (!self.reclaimer.should_stop(is_small)).then_some(pause)
    }

    /// Does a tick's work on one of the program's threads, if none has lately.
    pub fn stand_in_for_reclaimer(&self, now: Duration, cpu: impl FnOnce() -> Duration) {
        if self.reclaimer.watch.last_stand_in.take_period(now, TICK) {
            self.tend(Clocks { now, cpu: cpu() }, true);
        }
    }

    /// Gives back what is due, and says when to look again.
    fn tend(&self, Clocks { now, cpu }: Clocks, may_open_files: bool) -> Duration {
        let (watch, calls) = (&self.reclaimer.watch, self.calls());
        let busy = calls.wrapping_sub(watch.calls_then.load(Relaxed)) > IDLE_CALLS
            || watch.cpu_then.elapsed(cpu) > IDLE_CPU;
        let idle = !busy && watch.quiet_since.elapsed(now) >= IDLE_AFTER;
        if busy || idle {
            watch.quiet_since.set(now);
            watch.cpu_then.set(cpu);
            watch.calls_then.store(calls, Relaxed);
        }
        self.heed_address_limit();
        let headroom = may_open_files.then(|| self.yield_to_cgroup()).flatten();
        let is_critical = || {
            headroom.is_some_and(Headroom::is_critical) && watch.last_squeeze.take_period(now, TICK)
        };
        if watch.trimmed_at.load(Relaxed) != calls && (idle || is_critical()) {
            self.trim(None);
            watch.trimmed_at.store(calls, Relaxed);
        }
        if watch.last_decay.take_period(now, DECAY_PERIOD) {
            self.decay();
        }
        let seconds = |headroom: Headroom| headroom.safe_growth() as f64 / FASTEST_GROWTH as f64;
        headroom.map_or(TICK, |headroom| {
            Duration::from_secs_f64(seconds(headroom)).clamp(SHORTEST_TICK, TICK)
        })
    }

    /// Gives back every free page that can be reached, and says how many bytes that was.
    pub fn trim(&self, local: Option<Local<'_>>) -> usize {
        let before = self.pool.budget.resident();
        self.empty_caches(local);
        self.hollow_spans(|_| true);
        if self.pool.look_at_addresses().is_some() {
            self.pool.surrender(usize::MAX);
        }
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
