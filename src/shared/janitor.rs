//! Gives back what the pools and the receivers of this process no longer use, within the heap's decay
//! time, and settles the ledgers of processes that are gone.
//!
//! Only a thread can do that while the program makes no calls. So a process has one while its segments
//! are large enough to matter, unless the heap's reclaimer is turned off. Without it, calls do the work.

use core::mem::MaybeUninit;
use core::ptr;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use tensalloc_heap::global;

use super::process::{Moment, Process};
use super::{kept, outbox, table};
use crate::storage::lock::Mutex;

/// Memory goes once this many rounds in a row have found it unused, which is after half of the decay
/// time, and well within all of it.
pub const IDLE_ROUNDS: u8 = 6;
const ROUNDS_PER_DECAY_TIME: u32 = 10;

/// The thread does not spin under a decay time of zero, and soon heeds a change from a long one.
const SHORTEST_NAP: Duration = Duration::from_millis(10);
const LONGEST_NAP: Duration = Duration::from_secs(1);

/// With no more than this in segments there is no thread, as there is none for a heap that is no larger.
const NEGLIGIBLE: u64 = 8 << 20;

/// A pool, to the janitor.
pub trait Tend: Send + Sync {
    /// Counts a round, and gives back what has been unused for [`IDLE_ROUNDS`].
    fn tend(&self);
}

struct Janitor {
    pools: Vec<Weak<dyn Tend>>,
    last_sweep: Option<Instant>,
    last_round: Option<Instant>,
    /// The process that has the thread. A forked child does not.
    running_in: Option<Process>,
}

crate::sync::shared_static! {
    static JANITOR: Mutex<Janitor> =
        Mutex::new(Janitor { pools: Vec::new(), last_sweep: None, last_round: None, running_in: None });
}

pub fn enlist(pool: &Arc<impl Tend + 'static>) {
    let pool: Weak<dyn Tend> = Arc::downgrade(pool) as _;
    JANITOR.with(|janitor| {
        janitor.pools.retain(|pool| pool.strong_count() > 0);
        janitor.pools.push(pool);
    });
}

/// Call this after making or receiving a storage.
pub fn attend() {
    let here = Some(Moment::now().process);
    if JANITOR.with(|janitor| janitor.running_in == here) {
        return;
    }
    if is_needed() && mark_running() && spawn().is_err() {
        JANITOR.with(|janitor| janitor.running_in = None);
    }
    round_if_due();
}

fn is_needed() -> bool {
    global::settings().has_thread && table::recycled_bytes() > NEGLIGIBLE
}

/// Says whether this call was the one to do so.
fn mark_running() -> bool {
    let here = Moment::now().process;
    JANITOR.with(|janitor| janitor.running_in.replace(here) != Some(here))
}

/// The thread starts with all signals blocked, so that it takes none of the program's.
fn spawn() -> std::io::Result<()> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the calls fill in the two sets before they read them.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = thread::Builder::new().name("tensalloc-shm".into()).spawn(run);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        spawned.map(drop)
    }
}

fn run() {
    loop {
        while is_needed() {
            thread::sleep(period().clamp(SHORTEST_NAP, LONGEST_NAP));
            round_if_due();
        }
        JANITOR.with(|janitor| janitor.running_in = None);
        // A segment may have come just now, to a caller that saw the thread still running.
        if !(is_needed() && mark_running()) {
            return;
        }
    }
}

fn period() -> Duration {
    Duration::from_nanos(global::settings().decay_nanos) / ROUNDS_PER_DECAY_TIME
}

fn round_if_due() {
    let (now, period) = (Instant::now(), period().max(SHORTEST_NAP));
    let is_due = |last: &mut Option<Instant>, period| {
        let is_due = now.duration_since(*last.get_or_insert(now)) >= period;
        is_due.then(|| *last = Some(now)).is_some()
    };
    // What the dead have left is sought every second, however long the decay time.
    if JANITOR.with(|janitor| is_due(&mut janitor.last_sweep, period.min(LONGEST_NAP))) {
        sweep();
    }
    if JANITOR.with(|janitor| is_due(&mut janitor.last_round, period)) {
        kept::age(IDLE_ROUNDS);
        let pools = JANITOR.with(|janitor| janitor.pools.clone());
        pools.iter().filter_map(Weak::upgrade).for_each(|pool| pool.tend());
    }
}

/// Settles the ledgers of processes that are gone, and lets go of segments that only they needed.
pub fn sweep() {
    outbox::tidy();
    for segment in table::all().iter().filter_map(Weak::upgrade) {
        segment.sweep();
        kept::forget_if_closed(&segment);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shared::Pool;

    #[test]
    fn pools_that_are_gone_are_forgotten() {
        (0..100).for_each(|_| drop(Pool::anonymous().zeroed(1)));
        assert!(JANITOR.with(|janitor| janitor.pools.len()) < 20);
    }
}
