//! `tensalloc doctor`: what this machine offers, and what to change.

#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod linux;

use std::{env, fmt};

use crate::gpu;

#[derive(clap::Args)]
pub struct Args {
    /// Test the device pool on this machine's GPU instead
    ///
    /// It tests cuda:0, which needs 2 GiB free and only the driver; CUDA_VISIBLE_DEVICES picks
    /// another GPU. Its kernels write blocks and count wrong words, across streams, graphs, pinned
    /// memory, a limit, a pause and a peer. It also checks what the PyTorch layer assumes of the
    /// driver, and then times the pool beside the driver's own. On the simulator it reports no
    /// times, and exits with status 1.
    #[arg(long)]
    gpu: bool,
}

/// One line of the report.
struct Finding {
    subject: &'static str,
    state: String,
    advice: Option<String>,
}

impl Finding {
    fn new(subject: &'static str, state: impl Into<String>) -> Self {
        Self { subject, state: state.into(), advice: None }
    }

    #[allow(dead_code, reason = "only Linux has anything to change")]
    fn advise(self, advice: impl Into<String>) -> Self {
        Self { advice: Some(advice.into()), ..self }
    }
}

struct Report(Vec<Finding>);

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Finding { subject, state, .. } in &self.0 {
            writeln!(f, "{subject:<15}{state}")?;
        }
        if self.0.iter().all(|finding| finding.advice.is_none()) {
            return write!(f, "\nNothing to change.");
        }
        write!(f, "\nTo change:")?;
        self.0.iter().try_for_each(|Finding { subject, advice, .. }| {
            advice.iter().try_for_each(|advice| write!(f, "\n- {subject}: {advice}"))
        })
    }
}

pub fn run(args: &Args) -> anyhow::Result<String> {
    if args.gpu {
        return gpu::check();
    }
    #[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
    let mut findings = linux::findings();
    #[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
    let mut findings =
        vec![Finding::new("system", "no huge pages, page moving or preloading here")];
    findings.extend([variables(), Finding::new("GPU", gpu::describe())]);
    Ok(Report(findings).to_string())
}

fn variables() -> Finding {
    let mut set: Vec<_> = env::vars_os()
        .filter(|(name, _)| name.as_encoded_bytes().starts_with(b"TENSALLOC_"))
        .map(|(name, value)| format!("{}={}", name.display(), value.display()))
        .collect();
    set.sort();
    Finding::new("variables", if set.is_empty() { "none set".into() } else { set.join(" ") })
}
