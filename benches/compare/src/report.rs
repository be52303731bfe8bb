//! The comparison's tables.

use workloads::Suite;

use crate::allocators::{BASELINE, LIMIT, MALLOC_BASELINE, SUBJECT, baseline_of};
use crate::results::{CPU_MS, FAULTS, MIB, Metric, RSS_MIB, Results, WALL_MS};
use crate::table::{self, Style};

pub const SUITES: [(Suite, &str); 3] =
    [(Suite::Small, "Small objects"), (Suite::Tensor, "Tensors"), (Suite::HeldOut, "Held out")];

/// The most peak RSS that tensalloc aims to need for a trace, in MiB.
fn rss_budget(peak_live_mib: f64) -> f64 {
    1.05 * peak_live_mib + 16.0
}

pub fn render(results: &Results, style: Style) -> String {
    let report = Report { results, style };
    let mut text = report.setting();
    for (suite, title) in SUITES {
        let workloads = results.measured_workloads(suite);
        if workloads.is_empty() {
            continue;
        }
        for (metric, name) in [
            (FAULTS, "page faults"),
            (CPU_MS, "CPU time in ms"),
            (RSS_MIB, "peak RSS in MiB"),
            (WALL_MS, "wall time in ms"),
        ] {
            let title = format!("{title}: {name} (over {BASELINE})");
            text += &report.medians(&title, metric, &workloads);
        }
        text += &report.distances(title, &workloads);
    }
    text + &report.traces() + &report.summary()
}

struct Report<'a> {
    results: &'a Results,
    style: Style,
}

impl Report<'_> {
    /// A label, and a cell for each allocator.
    fn row(&self, label: &str, cell: impl Fn(&str) -> Option<String>) -> Vec<String> {
        let allocators = self.results.measured_allocators();
        let cells = allocators.map(|allocator| cell(allocator.name).unwrap_or("-".into()));
        [label.into()].into_iter().chain(cells).collect()
    }

    fn table(&self, title: &str, mut rows: Vec<Vec<String>>) -> String {
        if rows.is_empty() {
            return String::new();
        }
        rows.insert(0, self.row("", |allocator| Some(allocator.into())));
        table::render(title, &rows, self.style)
    }

    fn setting(&self) -> String {
        let threads = self.results.threads;
        let mut text = format!(
            "Medians on {threads} threads. Ratios are taken round by round, to {BASELINE} or, under \
            `malloc`, to {MALLOC_BASELINE}.\n\n"
        );
        for allocator in self.results.measured_allocators() {
            let description = &self.results.allocators[allocator.name];
            text += &format!("- {}: {description}\n", allocator.name);
        }
        text
    }

    fn medians(&self, title: &str, metric: Metric, workloads: &[&str]) -> String {
        let row = |&workload: &&str| {
            self.row(workload, |allocator| {
                let median = self.results.median(metric, workload, allocator)?;
                Some(match self.results.ratio(metric, workload, allocator) {
                    Some(ratio) if allocator != baseline_of(allocator) => {
                        format!("{median:.0} ({ratio:.2})")
                    }
                    _ => format!("{median:.0}"),
                })
            })
        };
        self.table(title, workloads.iter().map(row).collect())
    }

    /// How far each allocator is from the limit.
    fn distances(&self, title: &str, workloads: &[&str]) -> String {
        let row = |&workload: &&str| {
            self.results.median(WALL_MS, workload, LIMIT)?;
            Some(self.row(workload, |allocator| {
                let ratio = self.results.ratio_to(WALL_MS, workload, allocator, LIMIT)?;
                Some(format!("{ratio:.2}"))
            }))
        };
        let title = format!("{title}: wall time over the {LIMIT}");
        self.table(&title, workloads.iter().filter_map(row).collect())
    }

    fn traces(&self) -> String {
        let row = |(trace, &live): (&String, &u64)| {
            let live = live as f64 / MIB;
            self.row(&format!("{trace}, {live:.0} MiB live"), |allocator| {
                let rss = self.results.median(RSS_MIB, trace, allocator)?;
                Some(format!("{:.3}", rss / rss_budget(live)))
            })
        };
        let title = "Traces: peak RSS over (1.05 x peak live + 16 MiB)";
        self.table(title, self.results.peak_live.iter().map(row).collect())
    }

    fn summary(&self) -> String {
        let mut text = String::new();
        for (suite, title) in SUITES {
            let workloads = self.results.averaged_workloads(suite);
            if workloads.is_empty() {
                continue;
            }
            let title = format!("{title}: summary (workloads: {})", workloads.len());
            let mut rows = vec![
                self.mean_row("wall time", WALL_MS, &workloads),
                self.mean_row("CPU time", CPU_MS, &workloads),
                self.mean_row("peak RSS", RSS_MIB, &workloads),
            ];
            let worst = self.row("worst time over the fastest default peer", |allocator| {
                let (.., ratio) = self.worst(&workloads, allocator)?;
                Some(format!("{ratio:.2}"))
            });
            let notes = self.notes(&workloads);
            rows.push(worst);
            text += &(self.table(&title, rows) + &notes.unwrap_or_default());
        }
        text
    }

    fn mean_row(&self, name: &str, metric: Metric, workloads: &[&str]) -> Vec<String> {
        self.row(&format!("{name}, geometric mean"), |allocator| {
            let mean = self.results.mean_ratio(metric, workloads, allocator)?;
            Some(format!("{mean:.2}"))
        })
    }

    /// The workload where an allocator is furthest behind, the peer that leads there, and the ratio.
    fn worst<'a>(&self, workloads: &[&'a str], allocator: &str) -> Option<(&'a str, &str, f64)> {
        let against_fastest = |&workload: &&'a str| {
            let (peer, ratio) = self.results.against_fastest(workload, allocator)?;
            Some((workload, peer, ratio))
        };
        let ratios = workloads.iter().filter_map(against_fastest);
        ratios.max_by(|a, b| a.2.total_cmp(&b.2))
    }

    /// Where tensalloc does worst, and how its runs there are spread.
    fn notes(&self, workloads: &[&str]) -> Option<String> {
        let (worst, peer, ratio) = self.worst(workloads, SUBJECT)?;
        let times = self.results.values(WALL_MS, worst, SUBJECT);
        Some(format!(
            "\n{SUBJECT} does worst on {worst}, at {ratio:.2} x {peer} (runs: {}, {:.0} to {:.0} ms).\n",
            times.len(),
            times.first()?,
            times.last()?,
        ))
    }
}
