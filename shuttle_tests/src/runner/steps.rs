//! What happens at each atomic operation: threads may switch, and a replay writes the step down.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::fs::File;
use std::io::{LineWriter, Write};
use std::panic::Location;
use std::path::PathBuf;
use std::time::Duration;

use fastrand::Rng;
use shuttle::thread;
use tensalloc::internal::{Scheduler, set_scheduler};

use crate::heap_model::fake::name_thread;

/// Many times the steps of any schedule, unless a thread loops for ever. A replay writes them all down.
const MOST_STEPS: u64 = 2_000_000;

struct Steps {
    rng: RefCell<Rng>,
    /// The mean number of pauses in a thread's turn, and how many the present turn has left.
    turn: Cell<u32>,
    left: Cell<u32>,
    /// The steps of this schedule, and of all the earlier ones.
    taken: Cell<u64>,
    earlier: Cell<u64>,
    /// The name of the thread that is running, and the last name given.
    running: Cell<u64>,
    last_name: Cell<u64>,
    log: RefCell<Option<LineWriter<File>>>,
}

thread_local! {
    static STEPS: &'static Steps = Box::leak(Box::new(Steps {
        rng: RefCell::new(Rng::with_seed(0)),
        turn: Cell::new(1),
        left: Cell::new(0),
        taken: Cell::new(0),
        earlier: Cell::new(0),
        running: Cell::new(0),
        last_name: Cell::new(0),
        log: RefCell::new(None),
    }));
}

fn steps() -> &'static Steps {
    STEPS.with(|steps| *steps)
}

impl Steps {
    /// The fake kernel tells threads apart by a thread-local name, which shuttle's threads all share.
    fn resume(&self, name: u64) {
        self.running.set(name);
        name_thread(name);
    }
}

impl Scheduler for Steps {
    fn pause(&self) {
        match self.left.get().checked_sub(1) {
            Some(left) => self.left.set(left),
            None => {
                self.left.set(self.rng.borrow_mut().u32(..2 * self.turn.get() - 1));
                // Unlike a yield, it does not make PCT demote the thread.
                blocking(|| thread::sleep(Duration::ZERO));
            }
        }
    }

    fn note(&self, site: &'static Location<'static>, step: fmt::Arguments<'_>) {
        self.taken.set(self.taken.get() + 1);
        assert!(self.taken.get() < MOST_STEPS, "the schedule does not end");
        if let Some(log) = &mut *self.log.borrow_mut() {
            writeln!(log, "thread {} {site}: {step}", self.running.get()).unwrap();
        }
    }
}

/// Starts a schedule, whose steps go to `log` if there is one.
pub fn begin(rng: Rng, turn: u32, log: Option<&PathBuf>) {
    let steps = steps();
    steps.rng.replace(rng);
    steps.turn.set(turn);
    steps.left.set(0);
    steps.earlier.set(total());
    steps.taken.set(0);
    steps.last_name.set(0);
    steps.log.replace(log.map(|path| LineWriter::new(File::create(path).unwrap())));
}

/// The steps of all schedules so far.
pub fn total() -> u64 {
    steps().earlier.get() + steps().taken.get()
}

/// May run other threads, as an atomic operation does. Call it only inside a [`race`].
pub fn pause() {
    steps().pause();
}

/// Makes a call of shuttle's in which other threads may run.
pub fn blocking<R>(call: impl FnOnce() -> R) -> R {
    let name = steps().running.get();
    let result = call();
    steps().resume(name);
    result
}

/// Runs `work` on 8 to 16 new threads, and waits for them. Each gets a name that no other thread of the
/// schedule has, counted from 1.
pub fn race(rng: &mut Rng, work: impl Fn(u64, &mut Rng)) {
    struct Shared<T>(T);
    // SAFETY: shuttle's threads take turns on one real thread.
    unsafe impl<T> Sync for Shared<T> {}

    let work = &Shared((work, steps()));
    set_scheduler(Some(steps()));
    thread::scope(|scope| {
        for _ in 0..rng.u8(8..=16) {
            let (name, mut rng) = (steps().last_name.get() + 1, rng.fork());
            steps().last_name.set(name);
            scope.spawn(move || {
                let Shared((work, steps)) = work;
                steps.resume(name);
                work(name, &mut rng);
            });
        }
    });
    set_scheduler(None);
}
