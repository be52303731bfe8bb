//! One run of a step, and the threads that are in it.

use core::cell::RefCell;
use core::{fmt, mem, ptr};
use std::sync::Arc;

use super::cursor::Cursor;
use crate::storage::{Allocator, Scope};

/// A sequence of requests that comes in the same order in every run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// The thread that started the run.
    Main,
    Worker(usize),
}

/// A thread's stay in a run.
pub struct Visit {
    /// The address of the run's allocator, which the stay keeps alive.
    run: usize,
    pub lane: Lane,
    pub cursor: Cursor,
}

thread_local! {
    /// Innermost last.
    static VISITS: RefCell<Vec<Visit>> = const { RefCell::new(Vec::new()) };
}

impl Visit {
    /// Lends `look` this thread's innermost stay in the run of `runner`, if it has one.
    pub fn with<R>(runner: &impl Runner, look: impl FnOnce(&mut Self) -> R) -> Option<R> {
        let run = ptr::from_ref(runner).addr();
        let find = |visits: &RefCell<Vec<Self>>| {
            visits.borrow_mut().iter_mut().rfind(|visit| visit.run == run).map(look)
        };
        VISITS.try_with(find).ok()?
    }

    /// Trades cursors with this thread's innermost stay in the same lane, and says if there is one.
    fn trade_with_outer(&mut self) -> bool {
        let trade = |visits: &RefCell<Vec<Self>>| {
            let mut visits = visits.borrow_mut();
            let outer = visits.iter_mut().rfind(|it| (it.run, it.lane) == (self.run, self.lane));
            outer.map(|outer| mem::swap(&mut outer.cursor, &mut self.cursor)).is_some()
        };
        VISITS.try_with(trade).unwrap_or(false)
    }
}

/// The allocator of one run.
pub trait Runner: Allocator {
    /// Says where the lane goes on from.
    fn enter(&self, lane: Lane) -> Cursor;

    fn leave(&self, _visit: Visit) {}
}

/// A step that is being recorded or replayed. Other threads join it through [`enter`](Self::enter).
#[derive(Clone)]
pub struct Run(Arc<dyn Runner>);

impl Run {
    pub(super) fn start<T>(runner: Arc<dyn Runner>, step: impl FnOnce(&Self) -> T) -> T {
        let run = Self(runner);
        run.visit(Lane::Main, || step(&run))
    }

    /// Calls `work` as the worker with this number, so that the run covers the storages that it makes.
    ///
    /// Each number has its own sequence of requests and its own part of the block. So workers may
    /// interleave differently in every run, and be on any thread. Give a number the same work each time,
    /// and use no more numbers than there are workers at once.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use std::time::Duration;
    /// use rayon::prelude::*;
    /// use tensalloc::plan::{Arena, Run};
    /// use tensalloc::{Storage, Tensalloc};
    ///
    /// let step = |run: &Run| {
    ///     let head = |index| run.enter(index, || Storage::zeroed(1024 << index).map(drop));
    ///     (0..4).into_par_iter().try_for_each(head)
    /// };
    ///
    /// let mut arena = Arena::new(Arc::new(Tensalloc));
    /// let replay = arena.record(step).0.plan(Duration::ZERO)?;
    /// arena.replay(&replay, step)??;
    /// assert_eq!(replay.stats().served, 4);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn enter<T>(&self, worker: usize, work: impl FnOnce() -> T) -> T {
        self.visit(Lane::Worker(worker), work)
    }

    fn visit<T>(&self, lane: Lane, work: impl FnOnce() -> T) -> T {
        struct Leave<'a>(&'a dyn Runner);

        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                if let Ok(Some(mut visit)) = VISITS.try_with(|visits| visits.borrow_mut().pop())
                    && !visit.trade_with_outer()
                {
                    self.0.leave(visit);
                }
            }
        }

        let mut visit =
            Visit { run: Arc::as_ptr(&self.0).addr(), lane, cursor: self.0.enter(lane) };
        // A lane that is entered inside itself goes on from where it is, and hands its place back.
        visit.trade_with_outer();
        // Late in a thread's exit there is no list, and no scope either.
        _ = VISITS.try_with(|visits| visits.borrow_mut().push(visit));
        let _leave = Leave(&*self.0);
        let _scope = Scope::enter(self.0.clone());
        work()
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("device", &self.0.device()).finish_non_exhaustive()
    }
}
