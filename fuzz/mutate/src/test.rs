//! The tests that may catch a mutant: those of `cargo test`, the loom models and the fuzzers' corpus.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::schema::{self, Schema};

/// The test binaries that use the mutated code, by their names in cargo.
const SUITES: [&str; 11] = [
    "adapters",
    "cuda_interop",
    "cuda_pool",
    "hazards",
    "heap",
    "preload",
    "profile",
    "serve",
    "shared",
    "storage",
    "threads",
];
const PACKAGES: [&str; 3] = ["tensalloc", "tensalloc-heap", "tensalloc-preload"];
/// The sampler's tests look for their own lines. Nothing else needs debug information.
const SAMPLER_LINES: &str = "profile.dev.package.tensalloc.debug = 'line-tables-only'";
const LOOM_SUITES: [&str; 4] = ["cuda", "heap", "shared", "storage"];
/// The fuzz targets whose corpus does what no test does.
const FUZZ_TARGETS: [&str; 6] =
    ["heap", "heap_faults", "shared_message", "shared_pool", "shared_segment", "shared_ticket"];

pub struct Test {
    /// `SUITE::TEST`. A suite is one of [`SUITES`], `unit`, `loom` or `fuzz`.
    pub name: String,
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
}

impl Test {
    pub fn suite(&self) -> &str {
        self.name.split_once("::").map_or("", |it| it.0)
    }
}

/// Builds and lists the tests whose names start with one of `prefixes`, or all if there are none.
pub fn build(schema: &mut Schema<'_>, prefixes: &[String]) -> Result<Vec<Test>> {
    let wants = |suite: &str| {
        prefixes.is_empty() || prefixes.iter().any(|it| it.split("::").next() == Some(suite))
    };
    let mut tests = Vec::new();
    let mut targets = flags("--test", SUITES.into_iter().filter(|suite| wants(suite)));
    targets.extend(wants("unit").then_some("--lib"));
    if !targets.is_empty() {
        let command = vec!["test", "--no-run", "--config", SAMPLER_LINES];
        let command = [command, flags("--package", PACKAGES), targets].concat();
        for (target, program) in binaries(schema.build(&command)?) {
            let suite = SUITES.into_iter().find(|&suite| suite == target).unwrap_or("unit");
            tests.extend(list(suite, program)?);
        }
    }
    if wants("loom") {
        let command = [vec!["loom", "--no-run"], flags("--test", LOOM_SUITES)].concat();
        for (_, program) in binaries(schema.build(&command)?) {
            tests.extend(list("loom", program)?);
        }
    }
    if wants("fuzz") {
        tests.extend(corpora(schema)?);
    }
    tests.retain(|test| prefixes.is_empty() || prefixes.iter().any(|it| test.name.starts_with(it)));
    ensure!(!tests.is_empty(), "no test's name starts with any of {prefixes:?}");
    Ok(tests)
}

fn flags<'a>(flag: &'a str, values: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    values.into_iter().flat_map(|value| [flag, value]).collect()
}

/// The name and path of each program that cargo has built.
fn binaries(messages: Vec<Value>) -> impl Iterator<Item = (String, PathBuf)> {
    messages.into_iter().filter_map(|it| {
        Some((it["target"]["name"].as_str()?.into(), it["executable"].as_str()?.into()))
    })
}

fn list(suite: &str, program: PathBuf) -> Result<Vec<Test>> {
    let listing = Command::new(&program).arg("--list").stderr(Stdio::inherit()).output()?;
    let test = |name: &str| Test {
        name: format!("{suite}::{name}"),
        program: program.clone(),
        arguments: vec!["--exact".into(), name.into()],
    };
    let listing = String::from_utf8(listing.stdout)?;
    Ok(listing.lines().filter_map(|line| line.strip_suffix(": test")).map(test).collect())
}

fn corpora(schema: &mut Schema<'_>) -> Result<Vec<Test>> {
    let build = ["build", "--manifest-path", "fuzz/Cargo.toml", "--no-default-features"];
    let build =
        [&build[..], &["--features", "heap,shared"], &flags("--bin", FUZZ_TARGETS)].concat();
    let programs = binaries(schema.build(&build)?);
    (programs.map(|(target, program)| {
        let inputs = schema::folder().join("target/inputs").join(&target);
        crate::seeds::unpack(&schema::folder(), &target, &inputs)?;
        let arguments = vec!["-runs=0".into(), inputs.into()];
        Ok(Test { name: format!("fuzz::{target}"), program, arguments })
    }))
    .collect()
}
