//! Every run of a comparison, and the statistics over them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use workloads::Suite;

use crate::allocators::{self, Allocator, Role};
use crate::process::Run;

pub const MIB: f64 = (1 << 20) as f64;

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub threads: usize,
    /// How each allocator described itself.
    pub allocators: BTreeMap<String, String>,
    /// The peak live bytes of each trace.
    pub peak_live: BTreeMap<String, u64>,
    samples: Vec<Sample>,
}

#[derive(Serialize, Deserialize)]
pub struct Sample {
    workload: String,
    allocator: String,
    checksum: u64,
    wall_seconds: f64,
    /// The limit has none, since its process runs the workload twice.
    #[serde(flatten)]
    usage: Option<Usage>,
}

#[derive(Serialize, Deserialize)]
struct Usage {
    cpu_seconds: f64,
    peak_rss: u64,
    faults: u64,
}

/// One of a sample's figures, in the unit that reports use.
pub type Metric = fn(&Sample) -> Option<f64>;
pub const WALL_MS: Metric = |sample| Some(sample.wall_seconds * 1e3);
pub const CPU_MS: Metric = |sample| Some(sample.usage.as_ref()?.cpu_seconds * 1e3);
pub const RSS_MIB: Metric = |sample| Some(sample.usage.as_ref()?.peak_rss as f64 / MIB);
pub const FAULTS: Metric = |sample| Some(sample.usage.as_ref()?.faults as f64);

impl Results {
    pub fn new(threads: usize) -> Self {
        Self {
            threads,
            allocators: BTreeMap::new(),
            peak_live: BTreeMap::new(),
            samples: Vec::new(),
        }
    }

    pub fn load(path: &Path) -> Result<Self> {
        let load = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
        load().with_context(|| format!("reading results from {}", path.display()))
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        fs::write(path, serde_json::to_vec(self)?)
            .with_context(|| format!("saving results to {}", path.display()))
    }

    /// Adds a run, unless its checksum differs from that of the workload's earlier runs.
    pub fn record(&mut self, workload: &str, allocator: &str, run: &Run) -> Result<()> {
        let checksum = run.outcome.checksum;
        if let Some(first) = self.samples.iter().find(|s| s.workload == workload) {
            ensure!(
                checksum == first.checksum,
                "the checksum is {checksum}, but was {} on {}",
                first.checksum,
                first.allocator
            );
        }
        self.samples.push(Sample {
            workload: workload.into(),
            allocator: allocator.into(),
            checksum,
            wall_seconds: run.wall_seconds,
            usage: run.outcome.seconds.is_none().then_some(Usage {
                cpu_seconds: run.cpu_seconds,
                peak_rss: run.outcome.peak_rss,
                faults: run.faults,
            }),
        });
        Ok(())
    }

    /// The highest peak RSS, in bytes, of a workload's runs so far.
    pub fn highest_peak(&self, workload: &str) -> u64 {
        let runs = self.samples.iter().filter(|sample| sample.workload == workload);
        runs.filter_map(|sample| Some(sample.usage.as_ref()?.peak_rss)).max().unwrap_or(0)
    }

    /// The allocators that ran, in the order of the report.
    pub fn measured_allocators(&self) -> impl Iterator<Item = &'static Allocator> {
        let ran = |allocator: &&Allocator| self.allocators.contains_key(allocator.name);
        allocators::ALL.iter().filter(ran)
    }

    /// The workloads of `suite` that ran, in the order of the report.
    pub fn measured_workloads(&self, suite: Suite) -> Vec<&'static str> {
        let members = workloads::ALL.iter().filter(|w| w.suite == suite);
        let ran = |name: &&str| self.samples.iter().any(|s| s.workload == *name);
        members.map(|workload| workload.name).filter(ran).collect()
    }

    /// The figure from each run, in the order of the rounds.
    fn rounds(&self, metric: Metric, workload: &str, allocator: &str) -> impl Iterator<Item = f64> {
        let wanted = move |s: &&Sample| s.workload == workload && s.allocator == allocator;
        self.samples.iter().filter(wanted).filter_map(metric)
    }

    /// The figure from each run, in ascending order.
    pub fn values(&self, metric: Metric, workload: &str, allocator: &str) -> Vec<f64> {
        sorted(self.rounds(metric, workload, allocator))
    }

    pub fn median(&self, metric: Metric, workload: &str, allocator: &str) -> Option<f64> {
        median(self.rounds(metric, workload, allocator))
    }

    /// The median of the rounds' ratios. A machine's speed drifts less within a round than between
    /// rounds, so this is steadier than the ratio of two medians.
    pub fn ratio_to(
        &self,
        metric: Metric,
        workload: &str,
        allocator: &str,
        peer: &str,
    ) -> Option<f64> {
        let [ours, theirs] = [allocator, peer].map(|name| self.rounds(metric, workload, name));
        median(ours.zip(theirs).map(|(ours, theirs)| ours / theirs))
    }

    /// The ratio to the baseline.
    pub fn ratio(&self, metric: Metric, workload: &str, allocator: &str) -> Option<f64> {
        self.ratio_to(metric, workload, allocator, allocators::baseline_of(allocator))
    }

    /// Those that count in a suite's summary. Calls alone never write their blocks, so their ratios are
    /// extreme, and say nothing about a real program.
    pub fn averaged_workloads(&self, suite: Suite) -> Vec<&'static str> {
        let mut workloads = self.measured_workloads(suite);
        workloads.retain(|&workload| workload != workloads::CALLS_ALONE);
        workloads
    }

    /// The geometric mean of the ratios, if there is one for every workload.
    pub fn mean_ratio(&self, metric: Metric, workloads: &[&str], allocator: &str) -> Option<f64> {
        let log = |workload: &&str| self.ratio(metric, workload, allocator).map(f64::ln);
        let sum: f64 = workloads.iter().map(log).sum::<Option<_>>()?;
        (!workloads.is_empty()).then(|| (sum / workloads.len() as f64).exp())
    }

    /// The fastest of the other default peers, and the allocator's time over that peer's.
    pub fn against_fastest(&self, workload: &str, allocator: &str) -> Option<(&'static str, f64)> {
        self.measured_allocators()
            .filter(|peer| peer.role == Role::Default && peer.name != allocator)
            .filter_map(|peer| {
                Some((peer.name, self.ratio_to(WALL_MS, workload, allocator, peer.name)?))
            })
            .max_by(|a, b| a.1.total_cmp(&b.1))
    }
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let values = sorted(values);
    let last = values.len().checked_sub(1)?;
    Some(values[last / 2].midpoint(values[last.div_ceil(2)]))
}

#[cfg(test)]
mod tests {
    use workloads::program::Outcome;

    use super::*;

    fn run(wall_seconds: f64, checksum: u64) -> Run {
        let outcome = Outcome {
            allocator: String::new(),
            checksum,
            peak_rss: 1,
            final_rss: 1,
            seconds: None,
        };
        Run { outcome, wall_seconds, cpu_seconds: 0.0, faults: 0 }
    }

    fn results(runs: &[(&str, &str, f64)]) -> Results {
        let mut results = Results::new(2);
        for &(workload, allocator, time) in runs {
            results.allocators.insert(allocator.into(), String::new());
            results.record(workload, allocator, &run(time, 7)).unwrap();
        }
        results
    }

    #[test]
    fn medians_of_odd_and_even_counts() {
        let median = |times: &[f64]| {
            let runs: Vec<_> = times.iter().map(|&t| ("json", "system", t)).collect();
            results(&runs).median(WALL_MS, "json", "system")
        };
        assert_eq!(median(&[]), None);
        assert_eq!(median(&[9.0, 1.0, 2.0]), Some(2000.0));
        assert_eq!(median(&[9.0, 1.0, 2.0, 4.0]), Some(3000.0));
    }

    #[test]
    fn a_ratio_compares_runs_of_one_round() {
        let rounds = [(1.0, 2.0), (2.0, 8.0), (4.0, 8.0)];
        let runs = rounds
            .map(|(baseline, other)| [("json", "mimalloc", baseline), ("json", "system", other)]);
        assert_eq!(results(runs.as_flattened()).ratio(WALL_MS, "json", "system"), Some(2.0));
    }

    #[test]
    fn a_saved_sample_loads_with_its_usage_or_without() {
        let times =
            r#""workload": "json", "allocator": "system", "checksum": 1, "wall_seconds": 2"#;
        let usage = r#", "cpu_seconds": 3, "peak_rss": 4, "faults": 5"#;
        let load = |rest| serde_json::from_str(&format!("{{{times}{rest}}}")).unwrap();
        assert_eq!([usage, ""].map(|rest| FAULTS(&load(rest))), [Some(5.0), None]);
    }

    #[test]
    fn a_preloaded_allocator_is_compared_with_preloaded_mimalloc() {
        let times = [("mimalloc", 1.0), ("mimalloc-malloc", 4.0), ("tensalloc-malloc", 2.0)];
        let results = results(&times.map(|(allocator, time)| ("json", allocator, time)));
        assert_eq!(results.ratio(WALL_MS, "json", "tensalloc-malloc"), Some(0.5));
    }

    #[test]
    fn the_mean_is_geometric_and_needs_every_workload() {
        let results = results(&[
            ("json", "mimalloc", 1.0),
            ("json", "system", 8.0),
            ("aged", "mimalloc", 2.0),
            ("aged", "system", 1.0),
            ("btree", "mimalloc", 1.0),
        ]);
        let mean = |workloads| results.mean_ratio(WALL_MS, workloads, "system");
        assert!((mean(&["json", "aged"]).unwrap() - 2.0).abs() < 1e-9);
        assert_eq!(mean(&["json", "btree"]), None);
    }

    #[test]
    fn the_fastest_peer_is_a_default_one() {
        let results = results(&[
            ("json", "tensalloc", 2.0),
            ("json", "mimalloc", 8.0),
            ("json", "jemalloc", 4.0),
            ("json", "jemalloc-no-purge", 1.0),
        ]);
        let fastest = results.against_fastest("json", "tensalloc");
        assert_eq!(fastest, Some(("jemalloc", 0.5)));
    }

    #[test]
    fn a_different_checksum_is_refused() {
        let mut results = results(&[("json", "mimalloc", 1.0)]);
        assert!(results.record("json", "system", &run(1.0, 8)).is_err());
        assert!(results.record("aged", "system", &run(1.0, 8)).is_ok());
    }
}
