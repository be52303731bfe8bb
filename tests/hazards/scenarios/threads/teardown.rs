//! Allocation while a thread is being torn down.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tensalloc::internal::heap::IS_POSIX_ONLY;

use crate::support::block::{Block, Touch};
use crate::support::process::{BareThread, check};
use crate::support::runner::emulated;
use crate::support::{KIB, MIB, assert_under, measure};

/// `PTHREAD_DESTRUCTOR_ITERATIONS`: libc drops what a destructor sets in this round.
const LAST_ROUND: usize = 4;

static EVERY_ROUND: OnceLock<libc::pthread_key_t> = OnceLock::new();
static LAST_ROUND_ONLY: OnceLock<libc::pthread_key_t> = OnceLock::new();
/// Relaxed, because it is read after the threads are joined.
static FINISHED: AtomicUsize = AtomicUsize::new(0);

/// The ways in which a thread meets its end.
const LIVES: [fn(); 4] = [
    || {
        work();
        arm(&EVERY_ROUND, 1);
    },
    || arm(&EVERY_ROUND, 1),
    // POSIX cannot tell that the owner of a cache has died, so there this life would leak one.
    || arm(if IS_POSIX_ONLY { &EVERY_ROUND } else { &LAST_ROUND_ONLY }, 1),
    || FAREWELL.with_borrow_mut(|farewell| farewell.0 = Some(Block::written(300))),
];

pub fn run() {
    // The heap's key comes first, so in each round these destructors run after the heap's.
    work();
    for (key, destructor) in
        [(&EVERY_ROUND, every_round as Destructor), (&LAST_ROUND_ONLY, last_round_only)]
    {
        let mut created = 0;
        // SAFETY: `created` is writable.
        check(unsafe { libc::pthread_key_create(&mut created, Some(destructor)) });
        key.set(created).unwrap();
    }
    let live_and_die = |threads: usize| {
        for _ in 0..threads / LIVES.len() {
            LIVES.map(BareThread::spawn).into_iter().for_each(BareThread::join);
        }
        assert_eq!(FINISHED.swap(0, Relaxed), threads, "destructors were skipped");
        tensalloc::trim();
        (tensalloc::stats().resident, measure::resident())
    };
    let (held_before, resident_before) = live_and_die(400);
    let (held, resident) = live_and_die(if emulated() { 2000 } else { 20_000 });
    assert_under("the heap's own count", held, held_before + MIB);
    // An emulator keeps memory of its own for each thread.
    if !emulated() {
        assert_under("resident", resident, resident_before + 2 * MIB);
    }
}

/// Enough calls that the thread earns a cache, and leaves small and large blocks in it.
fn work() {
    for size in [16, 200, 3000] {
        drop([(); 24].map(|()| Block::new(size, Touch::Ends)));
    }
    drop(Block::new(100 * KIB, Touch::Ends));
}

type Destructor = unsafe extern "C" fn(*mut c_void);

/// Asks for the key's destructor to run in the given round, if there is one.
fn arm(key: &OnceLock<libc::pthread_key_t>, round: usize) {
    if round > LAST_ROUND {
        FINISHED.fetch_add(1, Relaxed);
        return;
    }
    // SAFETY: the key exists, and its value is never used as a pointer.
    check(unsafe { libc::pthread_setspecific(*key.wait(), ptr::without_provenance(round)) });
}

extern "C" fn every_round(round: *mut c_void) {
    work();
    arm(&EVERY_ROUND, round.addr() + 1);
}

/// The thread's first calls come when no destructor can run after them.
extern "C" fn last_round_only(round: *mut c_void) {
    if round.addr() == LAST_ROUND {
        drop([48, 100 * KIB].map(|size| Block::new(size, Touch::Ends)));
    }
    arm(&LAST_ROUND_ONLY, round.addr() + 1);
}

struct Farewell(Option<Block>);

impl Drop for Farewell {
    fn drop(&mut self) {
        work();
        FINISHED.fetch_add(1, Relaxed);
    }
}

thread_local! {
    static FAREWELL: RefCell<Farewell> = const { RefCell::new(Farewell(None)) };
}
