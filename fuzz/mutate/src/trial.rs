//! Tries the tests that reach a mutant, the likeliest first, until one fails or the time is up.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use anyhow::Result;

use crate::mutant::Mutant;
use crate::sandbox::{self, End};
use crate::schema;
use crate::test::Test;

/// A test that takes longer than this with no mutant is of no use.
const BASELINE_LIMIT: Duration = Duration::from_secs(60);

/// Added to each test's time when tests are ranked, so that hundreds of trivial ones do not come first.
const OVERHEAD: Duration = Duration::from_millis(50);

/// What a test does with no mutant.
pub struct Baseline<'a> {
    test: &'a Test,
    time: Duration,
    /// Not zero for each site that it reaches.
    reached: Vec<u8>,
}

impl<'a> Baseline<'a> {
    /// There is none if the test fails, as those do that count the process's mappings.
    pub fn measure(test: &'a Test, mutants: usize) -> Result<Option<Self>> {
        let file = schema::folder().join(format!("target/reached-{:?}", thread::current().id()));
        fs::write(&file, vec![0; mutants])?;
        let start = Instant::now();
        if sandbox::run(test, ("REACHED", file.as_ref()), Some(&file), BASELINE_LIMIT)?
            != End::Passed
        {
            eprintln!("{} is left out: it fails or is too slow in this build", test.name);
            return Ok(None);
        }
        Ok(Some(Self { test, time: start.elapsed(), reached: fs::read(file)? }))
    }

    /// A run that takes longer than this has hung, even on a busy machine.
    fn patience(&self) -> Duration {
        self.time * 10 + Duration::from_secs(2)
    }
}

pub enum Verdict<'a> {
    Caught(&'a Test),
    Survived { passed: usize, of: usize },
}

impl fmt::Display for Verdict<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Caught(test) => write!(out, "by {}", test.name),
            Self::Survived { of: 0, .. } => write!(out, "no test reaches it"),
            Self::Survived { passed, of } => {
                write!(out, "{passed} of its {of} tests ran and passed")
            }
        }
    }
}

/// How a test has done against the mutants of one file.
#[derive(Clone, Copy, Default)]
struct Record {
    caught: u32,
    missed: u32,
}

pub struct Trials<'a> {
    baselines: Vec<Baseline<'a>>,
    /// The time for each mutant.
    budget: Duration,
    /// For each file, the affinity of each of `baselines`.
    affinities: HashMap<&'a str, Vec<f64>>,
    records: Mutex<HashMap<(&'a str, &'a str), Record>>,
}

impl<'a> Trials<'a> {
    /// A test's affinity with a file is its share of that file's sites, each of which is divided among
    /// the tests that reach it. Every test runs some of the heap's code, but only those that are about a
    /// file reach its rare sites.
    pub fn new(baselines: Vec<Baseline<'a>>, mutants: &'a [Mutant], budget: Duration) -> Self {
        let mut affinities = HashMap::new();
        for (site, mutant) in mutants.iter().enumerate() {
            let shares = affinities.entry(&*mutant.file).or_insert(vec![0.0; baselines.len()]);
            let tests = (0..baselines.len()).filter(|&test| baselines[test].reached[site] != 0);
            let share = 1.0 / tests.clone().count() as f64;
            tests.for_each(|test| shares[test] += share);
        }
        Self { baselines, budget, affinities, records: Mutex::default() }
    }

    pub fn judge(&self, index: usize, mutant: &'a Mutant) -> Result<Verdict<'a>> {
        let setting = format!("{} {}", mutant.first, index - mutant.first + 1);
        let run = |test, limit| sandbox::run(test, ("MUTANT", setting.as_ref()), None, limit);
        let (start, candidates, mut passed) = (Instant::now(), self.candidates(mutant), 0);
        for baseline @ Baseline { test, time, .. } in &candidates {
            if start.elapsed() > self.budget {
                break;
            }
            let is_long = *time > self.share();
            let limit = if is_long { self.share() } else { baseline.patience() };
            let is_caught = match run(test, limit)? {
                End::Passed => {
                    passed += 1;
                    false
                }
                // A test that fails by chance must not count.
                End::Failed => run(test, baseline.patience())? != End::Passed,
                End::TimedOut => !is_long,
            };
            let mut records = self.records.lock().unwrap();
            let record = records.entry((&mutant.file, &test.name)).or_default();
            if is_caught {
                record.caught += 1;
                return Ok(Verdict::Caught(test));
            }
            record.missed += 1;
        }
        Ok(Verdict::Survived { passed, of: candidates.len() })
    }

    /// The tests that reach `mutant`. Those of a suite are in order of the time that each is expected
    /// to spend on a catch. The suites take turns, because the tests of one tend to miss the same faults.
    fn candidates(&self, mutant: &Mutant) -> Vec<&Baseline<'a>> {
        let records = self.records.lock().unwrap();
        let tests = self.baselines.iter().zip(&self.affinities[&*mutant.file]);
        let mut reaching: Vec<_> = tests.filter(|it| it.0.reached[mutant.first] != 0).collect();
        let cost = |baseline: &Baseline<'_>| baseline.time.min(self.share());
        reaching.sort_by_cached_key(|&(baseline, affinity)| {
            let record = records.get(&(&*mutant.file, &*baseline.test.name));
            let Record { caught, missed } = record.copied().unwrap_or_default();
            let chance = (affinity + f64::from(caught)) / f64::from(8 + caught + missed);
            (cost(baseline) + OVERHEAD).div_f64(chance)
        });
        let mut spent = HashMap::<_, Duration>::new();
        let mut turns = Vec::new();
        for (baseline, _) in reaching {
            let spent = spent.entry(baseline.test.suite()).or_default();
            turns.push((*spent + cost(baseline) / 2, baseline));
            *spent += cost(baseline);
        }
        turns.sort_by_key(|turn| turn.0);
        turns.into_iter().map(|turn| turn.1).collect()
    }

    /// The time that a long test gets, since most that fail do so early.
    fn share(&self) -> Duration {
        self.budget / 3
    }
}
