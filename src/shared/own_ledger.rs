//! The ledger that this process writes in, which changes after each fork.
//!
//! A fork copies storages without counting them, and leaves parent and child with one lease. The
//! invariant: nobody writes in a ledger once its process has forked. Either side first takes a ledger of
//! its own, copies the old one to it, and lets the old lease go. The old ledger then counts for whoever
//! has not done so yet, and is settled once they are all gone.

use core::mem;
use std::thread;

use super::process::Moment;
use crate::storage::lock::Mutex;

/// A new lease is of no use if another thread forks while it is being taken. This many tries outlast
/// a loader that starts its workers one after another.
const TRIES: usize = if cfg!(tensalloc_loom) { 3 } else { 64 };

/// `fork` waits for this mutex, so a child never finds a ledger half written. `L` keeps the lease.
pub struct OwnLedger<L>(Mutex<State<L>>);

struct State<L> {
    /// The ledger's index, and when its lease was taken.
    ledger: Option<(usize, Moment)>,
    lease: L,
}

impl<L> State<L> {
    /// The ledger, if it is this process's alone.
    fn unshared(&self) -> Option<usize> {
        self.ledger.filter(|(_, since)| !since.forked_since()).map(|(index, _)| index)
    }
}

impl<L> OwnLedger<L> {
    /// It has no ledger yet, and keeps `placeholder` until it has.
    pub fn new(placeholder: L) -> Self {
        Self(Mutex::new(State { ledger: None, lease: placeholder }))
    }

    /// Runs `read` under the mutex.
    pub fn with_lease<R>(&self, read: impl FnOnce(&L) -> R) -> R {
        self.0.with(|state| read(&state.lease))
    }

    /// The ledger that it has a lease on.
    pub fn index(&self) -> Option<usize> {
        self.0.with(|state| state.ledger).map(|(index, _)| index)
    }

    /// Calls `change` with a ledger that is this process's alone, unless none can be had.
    ///
    /// `take` leases an empty ledger. `copy` is given that lease, its ledger and then the old one. It runs
    /// under the mutex, as `change` does.
    pub fn write<R>(
        &self,
        take: impl Fn() -> Option<(usize, L)>,
        copy: impl Fn(&L, usize, usize),
        change: impl Fn(usize) -> R,
    ) -> Option<R> {
        for attempt in 0..TRIES {
            if let Some(result) = self.0.with(|state| state.unshared().map(&change)) {
                return Some(result);
            }
            // Loom switches threads by itself, and a real yield would only stall its search.
            if attempt > 0 && !cfg!(tensalloc_loom) {
                thread::yield_now();
            }
            self.renew(&take, &copy)?;
        }
        None
    }

    /// Takes a ledger of this process's own, unless a fork or another thread comes between.
    fn renew(
        &self,
        take: impl Fn() -> Option<(usize, L)>,
        copy: impl Fn(&L, usize, usize),
    ) -> Option<()> {
        let since = Moment::now();
        let (index, mut lease) = take()?;
        self.0.with(|state| {
            if state.unshared().is_none() && !since.forked_since() {
                if let Some((old, _)) = state.ledger.replace((index, since)) {
                    copy(&lease, index, old);
                }
                // The old lease is dropped outside the mutex.
                mem::swap(&mut state.lease, &mut lease);
            }
        });
        Some(())
    }
}
