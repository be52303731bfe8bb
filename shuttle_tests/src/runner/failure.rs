//! Turns a model's failure into an ordinary failure of its test.
//!
//! A race can end in an abort or a signal as well as a panic. So each test runs in a process of its own,
//! which announces each schedule before it starts. That also gives the fake kernel the same addresses in a
//! replay.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{self, Command};
use std::{env, panic, thread};

use super::REPLAY;

/// Set for a process that runs one test.
const ALONE: &str = "SHUTTLE_ALONE";
/// Comes before a schedule's number in that process's output, and before nothing once all have passed.
const NOW_IN: &str = "now in schedule:";

/// Call this as each schedule begins.
pub fn begin(number: u64) {
    println!("{NOW_IN}{number}");
    // It replaces shuttle's hook. Unwinding would drop values whose atomics switch threads.
    panic::set_hook(Box::new(|failure| {
        eprintln!("{failure}");
        process::exit(101);
    }));
}

/// Call this after the last schedule.
pub fn end() {
    println!("{NOW_IN}");
}

/// Runs `search` if this process is the test's own, and otherwise runs the test in a new process.
/// `search` gets the file for a replay's steps.
pub fn isolate(is_replay: bool, search: impl FnOnce(&Path)) {
    let name = thread::current().name().expect("a test's thread has its name").to_owned();
    let program = env::current_exe().unwrap();
    let steps = program.with_file_name(name.replace("::", "-") + ".steps");
    if env::var_os(ALONE).is_some() {
        return search(&steps);
    }
    let mut test = Command::new(program);
    test.args(["--exact", &name, "--nocapture", "--include-ignored"]).env(ALONE, "1");
    // Shuttle would prefer this seed to the one that a schedule's number gives.
    let run = test.env_remove("SHUTTLE_RANDOM_SEED").output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&run.stderr));
    if is_replay {
        eprintln!("The schedule's steps are in {}", steps.display());
    }
    let output = String::from_utf8_lossy(&run.stdout);
    let (_, last) = output.rsplit_once(NOW_IN).expect("no schedule ran");
    let signal = run.status.signal().map(|signal| format!(", with signal {signal}"));
    match last.lines().next().and_then(|number| number.parse::<u64>().ok()) {
        Some(number) => panic!(
            "the model {name} failed in schedule {number}{}. To replay it:\n    \
             {REPLAY}={number} cargo shuttle -- --exact {name}",
            signal.unwrap_or_default()
        ),
        None => assert!(run.status.success(), "the model {name} failed after its last schedule"),
    }
}

mod tests {
    use std::cell::Cell;
    use std::process::{self, Command};
    use std::{env, fs};

    use fastrand::Rng;
    use tensalloc::internal::shared::{Count, Weight};

    use super::{ALONE, REPLAY};
    use crate::runner::{BATCH, explore, race};

    /// Whether a thread saw nearly all the others between their two steps, which few schedules allow.
    fn most_meet(rng: &mut Rng) -> bool {
        let (count, threads, most) = (Count::default(), Cell::new(0), Cell::new(0));
        race(rng, |_, _| {
            threads.set(threads.get() + 1);
            count.lend(1);
            most.set(count.load().0.max(most.get()));
            _ = count.release(Weight::HOLDER);
        });
        most.get() + 3 >= threads.get()
    }

    #[test]
    #[ignore = "it is meant to fail"]
    fn panics() {
        explore(64 * BATCH, |rng| assert!(!most_meet(rng), "the threads met"));
    }

    #[test]
    #[ignore = "it is meant to fail"]
    fn aborts() {
        explore(1, |_| process::abort());
    }

    #[test]
    #[ignore = "it is meant to run beside those that fail"]
    fn passes() {
        explore(BATCH, |rng| _ = most_meet(rng));
    }

    fn fail(replay: Option<&str>, arguments: &[&str]) -> String {
        let mut tests = Command::new(env::current_exe().unwrap());
        tests.arg("--ignored").args(arguments).env_remove(ALONE).env_remove(REPLAY);
        let run = tests.envs(replay.map(|number| (REPLAY, number))).output().unwrap();
        assert_eq!(run.status.code(), Some(101));
        String::from_utf8(run.stdout).unwrap()
    }

    fn number_after<'a>(text: &'a str, before: &str) -> &'a str {
        let (_, rest) =
            text.split_once(before).unwrap_or_else(|| panic!("no {before:?} in {text}"));
        rest.split(['.', '\n']).next().unwrap()
    }

    #[test]
    fn a_failed_model_names_itself_lets_the_others_finish_and_can_be_replayed() {
        let (report, name) = (fail(None, &[]), "runner::failure::tests::panics");
        let number = number_after(&report, "panics failed in schedule ");
        let command = format!("{REPLAY}={number} cargo shuttle -- --exact {name}");
        let abort = "aborts failed in schedule 0, with signal 6";
        for part in ["the threads met", &command, abort, "1 passed; 2 failed"] {
            assert!(report.contains(part), "{report}");
        }
        let [first, second] = [(); 2].map(|()| {
            let report = fail(Some(number), &["--exact", name]);
            assert!(report.contains(&command), "{report}");
            let mut lines = report.lines();
            let path =
                lines.find_map(|it| it.strip_prefix("The schedule's steps are in ")).unwrap();
            let steps = fs::read_to_string(path).unwrap();
            fs::remove_file(path).unwrap();
            steps
        });
        assert!(first.contains("thread 8 ") && first.contains("fetch_sub 1, was 1"), "{first}");
        assert_eq!(first, second);
    }
}
