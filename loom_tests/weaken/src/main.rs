//! `cargo weaken [PATH]...` weakens each ordering and fence in every crate, or under each `PATH`, and
//! shows which loom model catches it.
//!
//! It fails if none does, unless the comment on the statement says why. That takes the form
//! `Unmodelled Acquire: reason`, and names the guarantee: `Acquire`, `Release` or `SeqCst`.
//!
//! No comment excuses an ordering that no model runs. Only the atomics of `sync` report that they ran, so
//! an ordering on any other atomic always fails.

mod models;
mod source;

use std::collections::HashSet;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Mutex;
use std::{env, thread};

use models::{Baseline, Model};
use source::Mutant;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Caught,
    Explained,
    Unsettled,
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Result<()> {
    env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."))?;
    let mut all = source::scan(Path::new("crates"))?;
    all.extend(source::scan(Path::new("src"))?);
    let paths: Vec<String> = env::args().skip(1).collect();
    let is_under = |mutant: &Mutant, path: &String| mutant.site.starts_with(path);
    if let Some(path) = paths.iter().find(|path| !all.iter().any(|m| is_under(m, path))) {
        let usage = "usage: cargo weaken [PATH]..., such as crates/heap";
        return Err(format!("no ordering is under `{path}`\n{usage}").into());
    }
    let chosen: Vec<&Mutant> = all
        .iter()
        .filter(|mutant| paths.is_empty() || paths.iter().any(|path| is_under(mutant, path)))
        .collect();

    let models = models::build()?;
    eprintln!("Running {} models as they are", models.len());
    let mut baselines = in_parallel(&models, Model::baseline)?;
    baselines.sort_by_key(|baseline| baseline.time);
    let scanned: HashSet<&String> = all.iter().map(|mutant| &mutant.site).collect();
    let mut reached = baselines.iter().flat_map(|baseline| &baseline.sites);
    if let Some(site) = reached.find(|site| !scanned.contains(site)) {
        return Err(format!("a model reaches {site}, which the scan did not find").into());
    }

    eprintln!("Weakening in {} ways", chosen.len());
    let verdicts = in_parallel(&chosen, |mutant| judge(mutant, &baselines))?;
    let [caught, explained, unsettled] = [Verdict::Caught, Verdict::Explained, Verdict::Unsettled]
        .map(|kind| verdicts.iter().filter(|&&verdict| verdict == kind).count());
    println!("{caught} caught, {explained} explained, {unsettled} unsettled");
    if unsettled > 0 {
        let ways = "relax it, add a model, or comment it `Unmodelled ORDERING: reason`";
        return Err(format!("for each survivor, {ways}").into());
    }
    Ok(())
}

/// Tries the models that reach `mutant`, in the order given, and prints the outcome.
fn judge(mutant: &Mutant, baselines: &[Baseline<'_>]) -> Result<Verdict> {
    let reaches = |baseline: &&Baseline<'_>| baseline.sites.contains(&mutant.site);
    let mut tried = 0;
    for Baseline { model, .. } in baselines.iter().filter(reaches) {
        if model.catches(mutant)? {
            if mutant.reason.is_some() {
                println!("STALE      {mutant}: {model} catches it, so delete the stated reason");
                return Ok(Verdict::Unsettled);
            }
            println!("caught     {mutant}: {model}");
            return Ok(Verdict::Caught);
        }
        tried += 1;
    }
    match (tried, &mutant.reason) {
        (0, _) => println!("UNREACHED  {mutant}: no model runs it on an atomic from `sync`"),
        (_, None) => println!("SURVIVED   {mutant}: all {tried} models that run it pass"),
        (_, Some(reason)) => {
            println!("explained  {mutant}: {reason}");
            return Ok(Verdict::Explained);
        }
    }
    Ok(Verdict::Unsettled)
}

/// Does `job` for each item, on every core. The results are in no order.
fn in_parallel<'a, T: Sync, R: Send>(
    items: &'a [T],
    job: impl Fn(&'a T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let (queue, results) = (Mutex::new(items.iter()), Mutex::new(Vec::new()));
    let next = || queue.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                for result in std::iter::from_fn(next).map(&job) {
                    results.lock().unwrap().push(result);
                }
            });
        }
    });
    results.into_inner().unwrap().into_iter().collect()
}
