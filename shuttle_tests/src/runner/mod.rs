//! Runs a model under many schedules. A schedule's number decides all of it: the model's random choices,
//! the scheduler, and each switch between threads.

mod failure;
mod steps;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::env;

use fastrand::Rng;
use shuttle::scheduler::{PctScheduler, RandomScheduler, Scheduler};
use shuttle::{Config, FailurePersistence, MaxSteps, Runner};

pub use steps::{blocking, pause, race};

/// Multiplies the number of schedules.
const SCALE: &str = "SHUTTLE_SCALE";
/// The number of the one schedule to run.
const REPLAY: &str = "SHUTTLE_REPLAY";

/// Schedules in a row that share a scheduler. PCT learns a schedule's length from the earlier ones, so a
/// replay starts at the first of its batch.
const BATCH: u64 = 16;

thread_local! {
    static NEXT: Cell<u64> = const { Cell::new(0) };
    static SEEN: RefCell<BTreeMap<&'static str, usize>> = RefCell::default();
}

/// Counts an event that [`explore`] requires.
pub fn saw(event: &'static str, times: usize) {
    SEEN.with_borrow_mut(|seen| *seen.entry(event).or_default() += times);
}

/// A batch's scheduler, and the mean number of pauses for each one at which it is asked.
///
/// A scheduler that draws a thread at every pause never keeps one waiting for long, which an ABA problem
/// needs. So the random scheduler also runs with longer turns. PCT runs the thread of highest priority,
/// and demotes it at `depth - 1` random points.
fn scheduler(batch: u64, count: usize) -> (Box<dyn Scheduler + Send>, u32) {
    let kind = (batch / 2 % 4) as usize;
    if batch.is_multiple_of(2) {
        (Box::new(RandomScheduler::new_from_seed(batch, count)), [2, 8, 32, 256][kind])
    } else {
        let depth = [200, 50, 15, 4][kind];
        (Box::new(PctScheduler::new_from_seed(batch, depth, count)), 8)
    }
}

fn setting(name: &str) -> Option<u64> {
    let value = env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not {value:?}")))
}

/// Runs `model` under that many `schedules`. Each event that it counts with [`saw`] must happen in one of
/// them, or the model has stopped reaching what it is for.
pub fn explore(schedules: u64, model: fn(&mut Rng)) {
    let replay = setting(REPLAY);
    let numbers = match replay {
        Some(number) => number - number % BATCH..number + 1,
        None => 0..schedules * setting(SCALE).unwrap_or(1).max(1),
    };
    failure::isolate(replay.is_some(), |steps_file| {
        let mut config = Config::new();
        (config.max_steps, config.failure_persistence) = (MaxSteps::None, FailurePersistence::None);
        NEXT.set(numbers.start);
        for first in numbers.clone().step_by(BATCH as usize) {
            let count = BATCH.min(numbers.end - first) as usize;
            let ((scheduler, turn), steps_file) =
                (scheduler(first / BATCH, count), steps_file.to_owned());
            Runner::new(scheduler, config.clone()).run(move || {
                let number = NEXT.replace(NEXT.get() + 1);
                let mut rng = Rng::with_seed(number);
                failure::begin(number);
                steps::begin(rng.fork(), turn, (replay == Some(number)).then_some(&steps_file));
                model(&mut rng);
            });
        }
        failure::end();
        let (seen, count) = (SEEN.take(), numbers.end - numbers.start);
        eprintln!("{count} schedules of {} steps on average: {seen:?}", steps::total() / count);
        assert!(
            replay.is_some() || seen.values().all(|&times| times > 0),
            "an event never happened"
        );
    });
}
