//! `cargo mutate` measures the suites: it runs them against each mutant that cargo-mutants lists.
//!
//! cargo-mutants alone would build once for each of thousands of mutants. This builds once, with all of
//! them behind a run-time switch, and runs only the tests that reach each.

#[path = "../../runner/src/checkout.rs"]
mod checkout;
mod mutant;
mod sandbox;
mod schema;
#[path = "../../runner/src/seeds.rs"]
mod seeds;
mod test;
mod trial;
mod weave;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use self::mutant::Mutant;
use self::schema::Schema;
use self::trial::{Baseline, Trials, Verdict};

const USAGE: &str = "usage: cargo mutate [OPTION]... [TEXT]...
  TEXT             only the mutants with this in their names, such as a path or a function
  --resume FILE    keep the catches in FILE, which is an earlier run's output, and try the rest
  --tests PREFIX   only these tests, such as `heap`, `loom` or `shared::named`; may be repeated
  --seconds N      the time for each mutant; 5 by default";

const CAUGHT: &str = "caught   ";
const SURVIVED: &str = "SURVIVED ";

fn main() -> Result<()> {
    let mut arguments = pico_args::Arguments::from_env();
    if arguments.contains(["-h", "--help"]) {
        println!("{USAGE}");
        return Ok(());
    }
    let resumed: Option<PathBuf> = arguments.opt_value_from_str("--resume")?;
    let prefixes: Vec<String> = arguments.values_from_str("--tests")?;
    let budget = Duration::from_secs(arguments.opt_value_from_str("--seconds")?.unwrap_or(5));
    let texts: Vec<_> = arguments.finish().iter().map(|it| it.display().to_string()).collect();
    let earlier = resumed.map(|it| fs::read_to_string(&it).context(it.display().to_string()));
    let earlier = earlier.transpose()?.unwrap_or_default();
    let catches: HashMap<_, _> =
        earlier.lines().filter_map(|line| line.strip_prefix(CAUGHT)?.split_once('\t')).collect();

    let mutants = mutant::list(checkout::root())?;
    let is_chosen =
        |it: &Mutant| texts.is_empty() || texts.iter().any(|text| it.name.contains(text));
    let mut chosen: Vec<_> = mutants.iter().enumerate().filter(|it| is_chosen(it.1)).collect();
    ensure!(!chosen.is_empty(), "no mutant is chosen\n{USAGE}");

    let mut schema = Schema::new(&mutants)?;
    let tests = test::build(&mut schema, &prefixes)?;
    let listed = chosen.len();
    chosen.retain(|(_, mutant)| schema.has(mutant));

    eprintln!("Running {} tests with no mutant", tests.len());
    let baselines = in_parallel(&tests, |test| Baseline::measure(test, mutants.len()))?;
    let baselines: Vec<_> = baselines.into_iter().flatten().collect();
    ensure!(!baselines.is_empty(), "no test passes; this needs bubblewrap");
    let trials = Trials::new(baselines, &mutants, budget);
    eprintln!("Trying {} mutants; {} more do not compile", chosen.len(), listed - chosen.len());
    let outcomes = in_parallel(&chosen, |&(index, mutant)| {
        if let Some(verdict) = catches.get(&*mutant.name) {
            println!("{CAUGHT}{}\t{verdict}", mutant.name);
            return Ok((mutant, true));
        }
        let verdict = trials.judge(index, mutant)?;
        let is_caught = matches!(verdict, Verdict::Caught(_));
        println!("{}{}\t{verdict}", if is_caught { CAUGHT } else { SURVIVED }, mutant.name);
        Ok((mutant, is_caught))
    })?;

    let mut scores = BTreeMap::<_, [usize; 2]>::new();
    for (mutant, is_caught) in outcomes {
        scores.entry(Path::new(&mutant.file).parent()).or_default()[usize::from(is_caught)] += 1;
    }
    for (folder, [survived, caught]) in scores {
        println!("{caught:>5} of {:>5} caught in {}", caught + survived, folder.unwrap().display());
    }
    Ok(())
}

/// Does `job` for each item, on every core. The results are in no order.
fn in_parallel<'a, T: Sync, R: Send>(
    items: &'a [T],
    job: impl Fn(&'a T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let queue = Mutex::new(items.iter());
    let work = || -> Result<Vec<R>> {
        std::iter::from_fn(|| queue.lock().unwrap().next()).map(&job).collect()
    };
    // Many tests sleep.
    let count = 2 * thread::available_parallelism()?.get();
    thread::scope(|scope| {
        let workers: Vec<_> = (0..count).map(|_| scope.spawn(work)).collect();
        let results = workers.into_iter().map(|worker| worker.join().unwrap());
        Ok(results.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    })
}
