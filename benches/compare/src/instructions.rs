//! Instructions in a pair of calls, counted by callgrind.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use workloads::pairs::PATTERNS;

use crate::allocators::{self, Role};
use crate::programs::Programs;

const PAIRS: usize = 100_000;

/// Valgrind refuses the 256 GiB of addresses that this one reserves as it starts.
const UNCOUNTABLE: &str = "snmalloc";

/// A header, and a row for each pattern.
pub fn count(programs: &Programs) -> Result<Vec<Vec<String>>> {
    let allocators: Vec<_> = allocators::select(&[], programs)?
        .into_iter()
        .map(|(allocator, _)| allocator)
        .filter(|a| a.name != UNCOUNTABLE && !matches!(a.role, Role::NoPurge(_) | Role::Limit))
        .collect();
    let names = allocators.iter().map(|allocator| allocator.name);
    let mut rows = vec![std::iter::once("").chain(names).map(String::from).collect()];
    for &(pattern, _) in PATTERNS {
        let mut row = vec![pattern.to_owned()];
        for allocator in &allocators {
            let run = |pairs| executed(&allocator.command(programs, pattern, pairs));
            // The difference of two runs leaves out the start and the end.
            row.push(format!("{:.0}", (run(2 * PAIRS)? - run(PAIRS)?) / PAIRS as f64));
        }
        rows.push(row);
    }
    Ok(rows)
}

fn executed(program: &Command) -> Result<f64> {
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--tool=callgrind", "--callgrind-out-file=/dev/null"]);
    valgrind.arg(program.get_program()).args(program.get_args());
    for (name, value) in program.get_envs() {
        match value {
            Some(value) => valgrind.env(name, value),
            None => valgrind.env_remove(name),
        };
    }
    let output = valgrind.output().context("running valgrind")?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program:?} failed under callgrind:\n{log}");
    let total = log.lines().find_map(|line| line.split_once("Collected :"));
    Ok(total.context("callgrind gave no total")?.1.trim().parse()?)
}
