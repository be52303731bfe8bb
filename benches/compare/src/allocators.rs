//! The allocators, how each is started, and the proof that it is what it claims.

use std::env;
use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use workloads::program::{PROBE_BYTES, PURGE_PROBE};

use crate::process;
use crate::programs::{MIMALLOC_LIBRARY, Programs, TENSALLOC_LIBRARY};

pub const SUBJECT: &str = "tensalloc";
/// Ratios are over this allocator.
pub const BASELINE: &str = "mimalloc";
/// Those of a [`Role::Preloaded`] allocator are over this one.
pub const MALLOC_BASELINE: &str = "mimalloc-malloc";
pub const LIMIT: &str = "limit";

const TCMALLOC: &str = "tcmalloc";
const TCMALLOC_ADVICE: &str = "tcmalloc is not active: install gperftools (on Debian, \
    libtcmalloc-minimal4), or put its directory in LD_LIBRARY_PATH";

/// Variables that would tune a peer behind the comparison's back.
const TUNING_PREFIXES: [&str; 6] =
    ["LD_PRELOAD", "GLIBC_TUNABLES", "MALLOC_", "MIMALLOC_", "_RJEM_", "TCMALLOC_"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Subject,
    /// A peer as it comes.
    Default,
    /// The named peer, set never to purge.
    NoPurge(&'static str),
    /// Serves `malloc` from this library, which lies beside the binaries.
    Preloaded(&'static str),
    /// No allocator, but the time that the workload itself takes.
    Limit,
}

impl Role {
    /// Whether it is tensalloc as the global allocator, or a peer of that.
    pub fn is_charted(self) -> bool {
        matches!(self, Self::Subject | Self::Default | Self::NoPurge(_))
    }
}

/// The allocator that the ratios of `allocator` are over.
pub fn baseline_of(allocator: &str) -> &'static str {
    let is_preloaded = |a: &Allocator| a.name == allocator && matches!(a.role, Role::Preloaded(_));
    if ALL.iter().any(is_preloaded) { MALLOC_BASELINE } else { BASELINE }
}

pub struct Allocator {
    pub name: &'static str,
    pub role: Role,
    binary: &'static str,
    variable: Option<(&'static str, &'static str)>,
    /// Parts of the description that the running allocator must give.
    expected: &'static [&'static str],
}

pub const ALL: &[Allocator] = &[
    Allocator {
        name: SUBJECT,
        role: Role::Subject,
        binary: "on-tensalloc",
        variable: None,
        expected: &["tensalloc"],
    },
    Allocator {
        name: BASELINE,
        role: Role::Default,
        binary: "on-mimalloc",
        variable: None,
        expected: &["mimalloc 3."],
    },
    Allocator {
        name: "jemalloc",
        role: Role::Default,
        binary: "on-jemalloc",
        variable: None,
        expected: &["jemalloc"],
    },
    Allocator {
        name: "snmalloc",
        role: Role::Default,
        binary: "on-snmalloc",
        variable: None,
        expected: &["snmalloc"],
    },
    Allocator {
        name: TCMALLOC,
        role: Role::Default,
        binary: "on-system",
        variable: Some(("LD_PRELOAD", "libtcmalloc_minimal.so.4")),
        expected: &["tcmalloc"],
    },
    Allocator {
        name: "system",
        role: Role::Default,
        binary: "on-system",
        variable: None,
        expected: &["libc.so"],
    },
    Allocator {
        name: "mimalloc-no-purge",
        role: Role::NoPurge(BASELINE),
        binary: "on-mimalloc",
        variable: Some(("MIMALLOC_PURGE_DELAY", "-1")),
        expected: &["mimalloc 3.", "purge_delay -1"],
    },
    Allocator {
        name: "jemalloc-no-purge",
        role: Role::NoPurge("jemalloc"),
        binary: "on-jemalloc",
        variable: Some(("_RJEM_MALLOC_CONF", "dirty_decay_ms:-1,muzzy_decay_ms:-1")),
        expected: &["dirty_decay_ms -1", "muzzy_decay_ms -1"],
    },
    Allocator {
        name: "tensalloc-malloc",
        role: Role::Preloaded(TENSALLOC_LIBRARY),
        binary: "on-system",
        variable: None,
        expected: &[TENSALLOC_LIBRARY],
    },
    Allocator {
        name: MALLOC_BASELINE,
        role: Role::Preloaded(MIMALLOC_LIBRARY),
        binary: "on-system",
        variable: None,
        expected: &[MIMALLOC_LIBRARY, "mimalloc 3."],
    },
    Allocator {
        name: LIMIT,
        role: Role::Limit,
        binary: "on-limit",
        variable: None,
        expected: &["faulted in"],
    },
];

/// The named allocators, each verified, with its description. No names means all that are installed.
pub fn select(names: &[String], programs: &Programs) -> Result<Vec<(&'static Allocator, String)>> {
    let named = |a: &&Allocator| names.is_empty() || names.iter().any(|name| name == a.name);
    let mut selected = Vec::new();
    for allocator in ALL.iter().filter(named) {
        match (allocator.verify(programs), allocator.name) {
            (Ok(description), _) => selected.push((allocator, description)),
            (Err(_), TCMALLOC) if names.is_empty() => eprintln!("left out: {TCMALLOC_ADVICE}"),
            (Err(error), TCMALLOC) => return Err(error.context(TCMALLOC_ADVICE)),
            (Err(error), name) => return Err(error.context(format!("checking {name}"))),
        }
    }
    Ok(selected)
}

impl Allocator {
    fn variable(&self, programs: &Programs) -> Option<(&str, OsString)> {
        match self.role {
            Role::Preloaded(library) => Some(("LD_PRELOAD", programs.path(library).into())),
            _ => self.variable.map(|(name, to)| (name, to.into())),
        }
    }

    pub fn command(&self, programs: &Programs, workload: &str, threads: usize) -> Command {
        let mut command = Command::new(programs.path(self.binary));
        for (name, _) in env::vars_os() {
            // mimalloc ignores case.
            let upper = name.to_string_lossy().to_uppercase();
            if TUNING_PREFIXES.iter().any(|p| upper.starts_with(p)) {
                command.env_remove(name);
            }
        }
        command.envs(self.variable(programs));
        command.arg(workload).arg(threads.to_string());
        command
    }

    /// How to start this allocator's binary from a shell.
    pub fn shell(&self, programs: &Programs) -> String {
        let variable =
            self.variable(programs).map(|(name, to)| format!("{name}={} ", to.display()));
        let binary = programs.path(self.binary);
        format!("{}{}", variable.unwrap_or_default(), binary.display())
    }

    fn verify(&self, programs: &Programs) -> Result<String> {
        let (description, kept) = self.probe(programs)?;
        ensure!(
            self.expected.iter().all(|part| description.contains(part)),
            "expected {:?}, but the binary runs on {description:?}",
            self.expected
        );
        if let Role::NoPurge(default) = self.role {
            ensure!(kept, "it purged, although it reports {description:?}");
            let default = ALL.iter().find(|allocator| allocator.name == default);
            let (_, kept) = default.context("no such peer")?.probe(programs)?;
            ensure!(!kept, "the probe proves nothing: the default passes it too");
        }
        Ok(description)
    }

    /// The description, and whether a freed block stayed resident.
    fn probe(&self, programs: &Programs) -> Result<(String, bool)> {
        let outcome = process::measure(self.command(programs, PURGE_PROBE, 1))?.outcome;
        Ok((outcome.allocator, outcome.final_rss >= PROBE_BYTES as u64))
    }
}
