//! The machine's lock, waiting under it, and the threads that run host functions.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::{calls, thread};
use crate::config::{Config, Schedule, Setup};
use crate::model::{Job, Machine, Point};
use crate::status::{Result, Status};

/// How long a call waits for the jobs that it started. Those that end in time end at a point that
/// the seed decides; one that blocks only delays the call.
const GRACE: Duration = Duration::from_millis(20);

/// How long the host may make no call before a random schedule goes on without it.
const PATIENCE: Duration = Duration::from_millis(2);

static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(|| {
    let setup = Setup::from_environment("").unwrap_or_else(|error| {
        eprintln!("cuda-sim: {error}, so there is no device");
        Config { devices: 0, ..Config::default() }.into()
    });
    Mutex::new(Machine::new(setup, 0))
});

/// Signalled when a job ends.
static JOB_ENDED: Condvar = Condvar::new();

/// Whether the thread of `run_unattended` exists. It is used under the lock.
static UNATTENDED: AtomicBool = AtomicBool::new(false);

/// The machine, locked. The guard is absent only during a wait.
pub struct Locked(Option<MutexGuard<'static, Machine>>);

impl Deref for Locked {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        self.0.as_ref().expect("it is locked")
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut Machine {
        self.0.as_mut().expect("it is locked")
    }
}

impl Locked {
    pub fn new(call: &'static str) -> Self {
        let mut machine = MACHINE.lock().unwrap_or_else(PoisonError::into_inner);
        machine.caller = thread::caller(call);
        Self(Some(machine))
    }

    /// Blocks the host until `points` are complete, which it then knows.
    pub fn wait(&mut self, points: &[Point]) -> Result {
        self.totals.host_waits += 1;
        self.run_to(points)?;
        self.query(points)?;
        self.shrink_pools()
    }

    /// Runs the work that `points` need.
    pub fn run_to(&mut self, points: &[Point]) -> Result {
        let epoch = self.epoch;
        for point in points {
            while !self.queues.is_done(point.stamp) {
                if !self.step_towards(point.stamp) {
                    self.sleep(GRACE);
                }
                if self.epoch != epoch {
                    return Err(Status::CONTEXT_IS_DESTROYED.into());
                }
            }
        }
        Ok(())
    }

    /// Waits until no job is running, or for `limit`.
    pub fn wait_for_jobs(&mut self, limit: Duration) {
        let start = Instant::now();
        while self.queues.running_jobs + self.queues.jobs.len() > 0 && start.elapsed() < limit {
            self.sleep(GRACE);
        }
    }

    /// Unlocks until a job ends, or for `limit`.
    fn sleep(&mut self, limit: Duration) {
        self.start_jobs();
        let (caller, guard) = (self.caller, self.0.take().expect("it is locked"));
        self.0 =
            Some(JOB_ENDED.wait_timeout(guard, limit).unwrap_or_else(PoisonError::into_inner).0);
        self.caller = caller;
    }

    fn start_jobs(&mut self) {
        let epoch = self.epoch;
        for job in std::mem::take(&mut self.queues.jobs) {
            self.queues.running_jobs += 1;
            std::thread::spawn(move || run_job(job, epoch));
        }
    }

    /// Unlocks, after starting the jobs that are due.
    pub fn leave(mut self) {
        if !self.queues.jobs.is_empty() {
            self.wait_for_jobs(GRACE);
            self.start_jobs();
        }
        if self.awaits_jobs() && !UNATTENDED.swap(true, Relaxed) {
            std::thread::spawn(run_unattended);
        }
    }

    fn awaits_jobs(&self) -> bool {
        self.config.schedule == Schedule::Random && self.queues.queued_jobs > 0
    }
}

fn run_job(Job { function, queue }: Job, epoch: u64) {
    thread::enter_callback();
    // SAFETY: the program gave this function and its argument to the driver, to be called once.
    unsafe { (function.function)(std::ptr::with_exposed_provenance_mut(function.argument)) };
    let mut machine = Locked::new("a host function");
    if machine.epoch == epoch {
        machine.queues.running_jobs -= 1;
        queue.into_iter().for_each(|queue| machine.queues.finish(queue));
        if machine.config.schedule != Schedule::Random {
            machine.progress();
        }
        machine.start_jobs();
    }
    JOB_ENDED.notify_all();
}

/// A host may wait for a host function without calling the driver, so work must go on by itself.
fn run_unattended() {
    loop {
        let before = calls::total("*");
        std::thread::sleep(PATIENCE);
        let mut machine = Locked::new("queued work");
        if !machine.awaits_jobs() {
            return UNATTENDED.store(false, Relaxed);
        } else if calls::total("*") == before {
            machine.advance(u64::MAX);
            machine.start_jobs();
        }
    }
}
