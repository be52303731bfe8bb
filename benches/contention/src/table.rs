//! Runs each pattern in a process of its own, under strace, and prints the table.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::env;
use std::error::Error;
use std::process::Command;

use crate::patterns;

#[global_allocator]
static ALLOC: tensalloc::Tensalloc = tensalloc::Tensalloc;

const THREADS: [usize; 3] = [2, 16, 64];
const SITES_SHOWN: usize = 8;
/// Every kind of system call that the heap makes. Starting a thread makes a few of them too.
const TRACED: &str = "trace=%memory,openat,read,sysinfo,tgkill";

pub fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<_> = env::args().skip(1).collect();
    let chosen = |(name, _): &(&str, _)| args.first().is_none_or(|wanted| wanted == name);
    let chosen: Vec<_> = patterns::ALL.into_iter().filter(chosen).collect();
    let &(_, first) = chosen.first().ok_or("no pattern has that name")?;
    if let Some(threads) = args.get(1) {
        print_counts(patterns::run(first, threads.parse()?));
        return Ok(());
    }
    println!("For each thousand calls, at {THREADS:?} threads:\n");
    println!("| | Locked instructions | Shared writes | Failed swaps | System calls |");
    println!("|---|---|---|---|---|");
    for (name, _) in chosen {
        let runs = THREADS.iter().map(|&threads| measure(name, threads));
        let runs = runs.collect::<Result<Vec<_>, _>>()?;
        let cell = |column: usize| {
            let rate = |run: &Vec<f64>| format!("{:.2}", 1000.0 * run[column] / run[0]);
            runs.iter().map(rate).collect::<Vec<_>>().join(" / ")
        };
        println!("| `{name}` | {} |", [1, 2, 3, 4].map(cell).join(" | "));
    }
    Ok(())
}

/// Prints the calls and the sum of each count on one line, then the places that share most.
fn print_counts(calls: u64) {
    let mut sites = BTreeMap::<_, [u64; 3]>::new();
    for (site, counts) in tensalloc::internal::counts() {
        sites.entry(site).or_default().iter_mut().zip(counts).for_each(|(sum, n)| *sum += n);
    }
    let [locked, shared, failed] = [0, 1, 2].map(|nth| sites.values().map(|c| c[nth]).sum::<u64>());
    println!("{calls} {locked} {shared} {failed}");
    let mut sites = Vec::from_iter(sites);
    sites.sort_by_key(|&(_, [_, shared, _])| Reverse(shared));
    for (site, [locked, shared, failed]) in sites.iter().take(SITES_SHOWN) {
        println!("{locked:>9} locked {shared:>9} shared {failed:>9} failed  {site}");
    }
}

/// The first line of [`print_counts`], and then the system calls.
fn measure(pattern: &str, threads: usize) -> Result<Vec<f64>, Box<dyn Error>> {
    let output = Command::new("strace")
        .args(["-f", "--seccomp-bpf", "-c", "-U", "calls", "-e", TRACED])
        .arg(env::current_exe()?)
        .args([pattern, &threads.to_string()])
        .output()
        .map_err(|error| format!("cannot run strace: {error}"))?;
    let (counts, summary) = (str::from_utf8(&output.stdout)?, str::from_utf8(&output.stderr)?);
    let total = summary.lines().find_map(|line| line.strip_suffix("total"));
    let total = total.filter(|_| output.status.success()).ok_or(summary)?;
    let counts = counts.lines().next().ok_or("the run printed nothing")?;
    Ok(counts.split(' ').chain([total.trim()]).map(str::parse).collect::<Result<_, _>>()?)
}
