//! Measures the fuzzers by bugs that are known: `fuzz/planted/TARGET/BUG.patch`.
//!
//! A patch's first line describes its bug. This copies the tree, and checks that the target passes
//! there. It then applies one patch at a time, and gives the target a minute to fail, starting from the
//! committed corpus alone. That corpus comes from fuzzing code with no bug planted.

use std::fs;
use std::num::NonZero;
use std::path::PathBuf;
use std::slice;

use anyhow::{Result, bail};

use crate::run::{Job, Outcome, run};
use crate::target::Target;
use crate::tree::{Build, Tree};

const PATIENCE: NonZero<u32> = NonZero::new(60).unwrap();

struct Bug {
    name: String,
    patch: PathBuf,
    /// The target that must find it.
    target: Target,
}

/// Plants each named bug, or each of all, in a copy of `tree`. Says whether all were found.
pub fn hunt(tree: &Tree, names: &[&str]) -> Result<bool> {
    let bugs = bugs(tree, names)?;
    let mut outcomes = Vec::new();
    for group in bugs.chunk_by(|a, b| a.target.name == b.target.name) {
        // The control: a target that fails anyway would seem to find every bug.
        let target = &group[0].target;
        if let Some(failure) = attempt(&tree.copy()?, target, Job::Replay(Build::Fuzzing))?.failure
        {
            bail!("{} fails with no bug planted: {}", target.name, failure.report);
        }
        for bug in group {
            eprintln!("{:>12} {}", "Planting", bug.name);
            let copy = tree.copy()?;
            copy.apply(&bug.patch)?;
            let outcome = attempt(&copy, target, Job::Trial(PATIENCE))?;
            eprintln!("{}", outcome.failure.as_ref().map_or("missed", |failure| &failure.report));
            outcomes.push(outcome);
        }
    }
    println!("\n{:<28} {:<15} {:>8} {:>6}  verdict", "bug", "target", "runs", "CPU s");
    for (Bug { name, target, .. }, Outcome { runs, cpu, failure, .. }) in bugs.iter().zip(&outcomes)
    {
        let (cpu, verdict) =
            (cpu.as_secs_f64(), if failure.is_some() { "found" } else { "MISSED" });
        println!("{name:<28} {:<15} {runs:>8} {cpu:>6.1}  {verdict}", target.name);
    }
    Ok(outcomes.iter().all(|outcome| outcome.failure.is_some()))
}

fn attempt(tree: &Tree, target: &Target, job: Job) -> Result<Outcome> {
    tree.build(slice::from_ref(target), job.build())?;
    run(tree, target, job)
}

fn bugs(tree: &Tree, names: &[&str]) -> Result<Vec<Bug>> {
    let mut bugs = Vec::new();
    for folder in fs::read_dir(tree.path("fuzz/planted"))? {
        let folder = folder?;
        let target = folder.file_name().to_string_lossy().into_owned();
        let target = Target::named(&tree.path("fuzz/Cargo.toml"), &[&target])?.remove(0);
        for patch in fs::read_dir(folder.path())? {
            let patch = patch?.path();
            let name = patch.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            bugs.push(Bug { name, patch, target: target.clone() });
        }
    }
    bugs.sort_by(|a, b| a.patch.cmp(&b.patch));
    if let Some(name) = names.iter().find(|&name| !bugs.iter().any(|bug| bug.name == *name)) {
        let known: Vec<_> = bugs.iter().map(|bug| &*bug.name).collect();
        bail!("there is no planted bug `{name}`; choose from {}", known.join(", "));
    }
    bugs.retain(|bug| names.is_empty() || names.contains(&&*bug.name));
    Ok(bugs)
}
