//! Looks for a smaller plan than the greedy one.
//!
//! `parts` cuts the problem up, and the highest part gets the next round of `effort`. Two methods
//! run in a round: `reorder` suits any size, and `restarts` runs an exact `descent` many times.

mod conflict;
mod descent;
mod effort;
mod outlook;
mod parts;
mod reorder;
mod restarts;

use std::collections::BinaryHeap;
use std::error::Error;
use std::io;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use rayon::ThreadPoolBuilder;

use super::PlanError;
use super::shapes::{Packing, Shapes};
use effort::Effort;

/// How far a search has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The [total](super::Plan::total) of the best plan so far, to within its alignment.
    pub total: u64,
    /// How much of the budget is spent.
    pub elapsed: Duration,
}

/// How often the caller's `watch` runs.
const WATCH_INTERVAL: Duration = Duration::from_millis(50);

/// It runs sooner at first, so that a small budget is not overrun many times.
const FIRST_WATCH_INTERVAL: Duration = Duration::from_millis(1);

/// A descent takes a few frames for each piece that it places.
const STACK_BYTES: usize = 16 << 20;

pub struct Outcome {
    pub packing: Packing,
    pub optimal: bool,
}

/// Sets the flag that stops the search, even if `watch` panics.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Lowers `packing` towards `peak`. `watch` gets the best height so far, and may end the search.
pub fn run(
    shapes: &Shapes,
    peak: u64,
    packing: Packing,
    mut watch: impl FnMut(u64) -> ControlFlow<()>,
) -> Result<Outcome, PlanError> {
    let builder = ThreadPoolBuilder::new().thread_name(|_| "tensalloc-plan".into());
    let pool = builder.stack_size(STACK_BYTES).build().map_err(|error| {
        let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
        PlanError::NoThreads(cause.map_or(io::ErrorKind::Other, io::Error::kind))
    })?;
    // Relaxed throughout: neither publishes other data.
    let (stop, height) = (&AtomicBool::new(false), &AtomicU64::new(packing.height));
    let (sender, receiver) = mpsc::channel();
    let outcome = pool.in_place_scope(|scope| {
        scope.spawn(move |_| {
            // The receiver outlives the scope.
            let _ = sender.send(lower(shapes, peak, packing, stop, height));
        });
        let _stop = StopOnDrop(stop);
        let mut interval = FIRST_WATCH_INTERVAL;
        loop {
            match receiver.recv_timeout(interval) {
                Err(RecvTimeoutError::Timeout) => interval = WATCH_INTERVAL.min(2 * interval),
                outcome => return outcome.ok(),
            }
            if watch(height.load(Ordering::Relaxed)).is_break() {
                return None;
            }
        }
    });
    Ok(outcome.or_else(|| receiver.recv().ok()).expect("the scope passes on a panic"))
}

/// Works on whichever part is highest, a round at a time.
fn lower(
    shapes: &Shapes,
    peak: u64,
    mut packing: Packing,
    stop: &AtomicBool,
    height: &AtomicU64,
) -> Outcome {
    let parts = parts::split(shapes, peak, &mut packing.offsets);
    let mut efforts: Vec<_> = parts.into_iter().map(Effort::new).collect();
    let mut queue: BinaryHeap<_> =
        efforts.iter().map(|effort| effort.part.top()).zip(0..).collect();
    // No packing is lower than this.
    let mut bound = peak;
    while let Some((top, index)) = queue.pop().filter(|&(top, _)| top > bound) {
        height.store(top, Ordering::Relaxed);
        if stop.load(Ordering::Relaxed) {
            break;
        }
        let effort: &mut Effort = &mut efforts[index];
        effort.round(&mut bound, stop);
        queue.push((effort.part.top(), index));
    }
    for effort in &efforts {
        effort.part.write(&mut packing.offsets);
    }
    let packing = shapes.packing(packing.offsets);
    Outcome { optimal: packing.height <= bound, packing }
}
