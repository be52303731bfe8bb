//! `cargo fuzzer` builds the fuzz targets with coverage, runs them, and ends with a line for each.
//!
//! The line has the target's runs, its runs for each second of processor time, the edges of the control
//! flow that it reached, and a verdict. Only what the chosen targets use is built. With cargo-fuzz
//! installed, `cargo fuzz run -s none TARGET` runs the same targets from the same corpus.

mod checkout;
mod corpus;
mod planted;
mod run;
mod seeds;
mod target;
mod tree;

use std::path::Path;
use std::process::ExitCode;
use std::{env, path};

use anyhow::{Result, bail};

use self::run::{Job, Outcome};
use self::target::Target;
use self::tree::{Build, Tree};

const USAGE: &str = "usage:
  cargo fuzzer SECONDS [TARGET]...   fuzz each target for that long; all of them by default
  cargo fuzzer replay [TARGET]...    run the committed corpus once
  cargo fuzzer replay TARGET FILE    run one input, and show how it fails
  cargo fuzzer keep [TARGET]...      rewrite the committed corpus from all that has been found
  cargo fuzzer planted [BUG]...      require that each planted bug is found within a minute";

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match dispatch(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

/// Says whether everything passed.
fn dispatch(arguments: &[&str]) -> Result<bool> {
    let tree = Tree::checkout();
    match *arguments {
        ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(true)
        }
        ["replay", name, file] if file.contains('/') || Path::new(file).is_file() => {
            let targets = built(&tree, &[name], Build::Fuzzing)?;
            let mut command = tree.command(&targets[0], Build::Fuzzing);
            Ok(command.arg(path::absolute(file)?).status()?.success())
        }
        ["replay", ref names @ ..] => run_each(&tree, names, Job::Replay(Build::Plain)),
        ["keep", ref names @ ..] => {
            let targets = built(&tree, names, Build::Fuzzing)?;
            targets.iter().try_for_each(|target| corpus::keep(&tree, target))?;
            Ok(true)
        }
        ["planted", ref names @ ..] => planted::hunt(&tree, names),
        [seconds, ref names @ ..] => match seconds.parse() {
            Ok(seconds) => run_each(&tree, names, Job::Explore(seconds)),
            Err(_) => {
                bail!("`{seconds}` is not a command, nor a number of seconds above 0\n{USAGE}")
            }
        },
        [] => bail!("say for how long to fuzz\n{USAGE}"),
    }
}

fn built(tree: &Tree, names: &[&str], build: Build) -> Result<Vec<Target>> {
    let targets = Target::named(&tree.path("fuzz/Cargo.toml"), names)?;
    tree.build(&targets, build)?;
    Ok(targets)
}

fn run_each(tree: &Tree, names: &[&str], job: Job) -> Result<bool> {
    let targets = built(tree, names, job.build())?;
    let mut outcomes = Vec::new();
    for target in &targets {
        eprintln!("{:>12} {}", "Running", target.name);
        let outcome = run::run(tree, target, job)?;
        outcome.failure.iter().for_each(|failure| eprintln!("{}", failure.report));
        outcomes.push(outcome);
    }
    println!("\n{:<15} {:>10} {:>10} {:>14}  verdict", "target", "runs", "runs/CPU s", "edges");
    for (Target { name, .. }, outcome) in targets.iter().zip(&outcomes) {
        let Outcome { runs, cpu, covered, edges, failure } = outcome;
        let verdict = failure.as_ref().map_or("ok".into(), |failure| {
            format!("FAILED: cargo fuzzer replay {name} {}", failure.input.display())
        });
        let rate = *runs as f64 / cpu.as_secs_f64();
        let coverage = if *edges == 0 { "-".into() } else { format!("{covered}/{edges}") };
        println!("{name:<15} {runs:>10} {rate:>10.0} {coverage:>14}  {verdict}");
    }
    Ok(outcomes.iter().all(|outcome| outcome.failure.is_none()))
}
