//! The meaning of "lock-free": stop a thread anywhere in the heap, and the others still finish.
//!
//! A timer interrupts the victim at a random point. Its handler wakes the workers, and does not
//! return until each has done a fixed amount of work, partly on blocks that the victim allocated.
//! The semaphores order everything, so the counters are relaxed.

use std::cell::UnsafeCell;
use std::mem::{self, MaybeUninit};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{ptr, thread};

use crate::support::block::{self, Block, Touch};
use crate::support::churn::Churn;
use crate::support::process::{check, idle_until};

/// How many freezes must land inside a call to the heap.
const FREEZES: usize = 3000;
const WORKERS: u64 = 2;
const STEPS_PER_FREEZE: usize = 40;
/// Work of microseconds that is not done after this many seconds is waiting for the victim.
const STALL: u32 = 30;

static WORK: [Semaphore; WORKERS as usize] = [const { Semaphore::new() }; WORKERS as usize];
static DONE: Semaphore = Semaphore::new();
static TIMER_SET: AtomicBool = AtomicBool::new(false);
static SURVIVED: AtomicUsize = AtomicUsize::new(0);
/// Blocks on their way between threads. Nobody waits for a slot, so the victim may hold one.
static EXCHANGE: [Mutex<Option<Block>>; 64] = [const { Mutex::new(None) }; 64];

pub fn run() {
    drop(block::large_heap());
    WORK.iter().chain([&DONE]).for_each(Semaphore::init);
    // Threads inherit the mask, so only the victim will take the timer's signal.
    mask_timer(libc::SIG_BLOCK);
    // SAFETY: the handler uses only semaphores, atomics and a constant thread-local.
    unsafe { libc::signal(libc::SIGALRM, freeze as *const () as libc::sighandler_t) };
    for index in 0..WORKERS {
        thread::spawn(move || worker(index));
        // libc and std take locks while a thread starts.
        DONE.wait();
    }
    thread::spawn(victim);

    while let survived @ ..FREEZES = SURVIVED.load(Relaxed) {
        let progress = idle_until(STALL, || SURVIVED.load(Relaxed) > survived);
        assert!(progress, "a frozen thread stalled the others");
    }
}

fn victim() {
    let mut rng = fastrand::Rng::with_seed(WORKERS);
    let mut churn = Churn::new(WORKERS, Touch::Ends);
    mask_timer(libc::SIG_UNBLOCK);
    while SURVIVED.load(Relaxed) < FREEZES {
        if !TIMER_SET.swap(true, Relaxed) {
            // SAFETY: a zeroed `itimerval` is valid, and the old value is not asked for.
            unsafe {
                let mut timer: libc::itimerval = mem::zeroed();
                timer.it_value.tv_usec = rng.i64(5..150);
                let which = libc::c_long::from(libc::ITIMER_REAL);
                check(libc::syscall(libc::SYS_setitimer, which, &raw const timer, 0_usize) as _);
            }
        }
        step(&mut churn, &mut rng);
    }
}

extern "C" fn freeze(_signal: libc::c_int) {
    WORK.iter().for_each(Semaphore::post);
    WORK.iter().for_each(|_| DONE.wait());
    SURVIVED.fetch_add(block::in_heap().into(), Relaxed);
    TIMER_SET.store(false, Relaxed);
}

fn worker(index: u64) {
    let mut rng = fastrand::Rng::with_seed(index);
    let mut churn = Churn::new(index, Touch::Ends);
    loop {
        DONE.post();
        WORK[index as usize].wait();
        (0..STEPS_PER_FREEZE).for_each(|_| step(&mut churn, &mut rng));
    }
}

fn step(churn: &mut Churn, rng: &mut fastrand::Rng) {
    churn.run(1);
    match rng.u32(..10_000) {
        0 => _ = tensalloc::trim(),
        // A burst overflows the thread's cache, and so reaches the shared lists.
        1..100 => {
            let size = rng.usize(1..2048);
            drop([(); 200].map(|()| Block::new(size, Touch::Ends)));
        }
        100..3000 => {
            if let Ok(mut slot) = EXCHANGE[rng.usize(..EXCHANGE.len())].try_lock() {
                mem::swap(&mut *slot, churn.any_slot());
            }
        }
        _ => {}
    }
}

fn mask_timer(how: libc::c_int) {
    // SAFETY: the set is initialised before it is read.
    unsafe {
        let mut signals = mem::zeroed();
        libc::sigemptyset(&mut signals);
        libc::sigaddset(&mut signals, libc::SIGALRM);
        check(libc::pthread_sigmask(how, &signals, ptr::null_mut()));
    }
}

/// A POSIX semaphore, which a signal handler can use.
struct Semaphore(UnsafeCell<MaybeUninit<libc::sem_t>>);

// SAFETY: semaphores are made to be shared between threads.
unsafe impl Sync for Semaphore {}

impl Semaphore {
    const fn new() -> Self {
        Self(UnsafeCell::new(MaybeUninit::zeroed()))
    }

    fn init(&self) {
        // SAFETY: `run` calls this once, before any thread starts.
        check(unsafe { libc::sem_init(self.0.get().cast(), 0, 0) });
    }

    fn post(&self) {
        // SAFETY: `run` initialised the semaphore.
        check(unsafe { libc::sem_post(self.0.get().cast()) });
    }

    fn wait(&self) {
        // SAFETY: `run` initialised the semaphore.
        while unsafe { libc::sem_wait(self.0.get().cast()) } != 0 {}
    }
}
