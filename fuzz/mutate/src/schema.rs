//! A copy of the checkout with every mutant woven in, which is known as a mutant schema.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::checkout;
use crate::mutant::Mutant;
use crate::weave::{Blame, Woven};

/// The crate root that gets the run-time switch.
const HEAP: &str = "crates/heap/src/lib.rs";

pub fn folder() -> PathBuf {
    checkout::root().join("target/mutate")
}

pub struct Schema<'a> {
    mutants: &'a [Mutant],
    /// The names of the mutants that the compiler has refused. They are saved between runs, because
    /// finding them again would mean compiling everything again.
    refused: BTreeSet<String>,
    woven: BTreeMap<&'a str, Woven>,
}

impl<'a> Schema<'a> {
    pub fn new(mutants: &'a [Mutant]) -> Result<Self> {
        fs::create_dir_all(folder().join("target/tmp"))?;
        let refused = fs::read_to_string(folder().join("refused.txt")).unwrap_or_default();
        let refused = refused.lines().map(String::from).collect();
        let mut schema = Self { mutants, refused, woven: BTreeMap::new() };
        schema.write()?;
        Ok(schema)
    }

    pub fn has(&self, mutant: &Mutant) -> bool {
        !self.refused.contains(&mutant.name)
    }

    /// Runs a cargo command that builds, and takes out mutants until it succeeds. Returns cargo's
    /// messages.
    pub fn build(&mut self, arguments: &[&str]) -> Result<Vec<Value>> {
        loop {
            let output = self.cargo(arguments).arg("--message-format=json").output()?;
            let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
            let messages = messages.collect::<Result<Vec<Value>, _>>()?;
            if output.status.success() {
                return Ok(messages);
            }
            let errors =
                messages.iter().map(|it| &it["message"]).filter(|it| it["level"] == "error");
            let blamed: Vec<_> = errors.clone().filter_map(|error| self.blame(error)).collect();
            let names: Vec<_> = (blamed.iter())
                .flat_map(|blame| match blame {
                    Blame::Mutant(index) => std::slice::from_ref(index),
                    Blame::Site(indices) => indices,
                })
                .map(|&index| self.mutants[index].name.clone())
                .collect();
            let report: String = errors.filter_map(|error| error["rendered"].as_str()).collect();
            ensure!(!names.is_empty(), "{report}the build failed, and not for a mutant");
            self.refused.extend(names);
            self.write()?;
        }
    }

    pub fn cargo(&self, arguments: &[&str]) -> Command {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(arguments).current_dir(folder()).stderr(Stdio::inherit());
        cargo.envs([("CARGO_PROFILE_DEV_DEBUG", "false"), ("CARGO_PROFILE_DEV_OPT_LEVEL", "1")]);
        cargo
    }

    /// Prefers a mutant's own arm, wherever in the error it is named.
    fn blame(&self, error: &Value) -> Option<Blame<'_>> {
        let mut spans: Vec<_> = error["spans"].as_array()?.iter().collect();
        spans.sort_by_key(|span| span["is_primary"] != true);
        let blames = spans.into_iter().filter_map(|mut span| {
            while let call @ Value::Object(_) = &span["expansion"]["span"] {
                span = call;
            }
            let path = Path::new(span["file_name"].as_str()?);
            let (_, woven) = self.woven.iter().find(|(file, _)| path.ends_with(file))?;
            woven.blame(span["byte_start"].as_u64()? as usize)
        });
        blames.min_by_key(|blame| matches!(blame, Blame::Site(_)))
    }

    fn write(&mut self) -> Result<()> {
        let mut by_file = BTreeMap::<&str, Vec<usize>>::new();
        for (index, mutant) in self.mutants.iter().enumerate().filter(|it| self.has(it.1)) {
            by_file.entry(&mutant.file).or_default().push(index);
        }
        self.woven.clear();
        for (file, chosen) in by_file {
            let source = fs::read_to_string(checkout::root().join(file))?;
            self.woven.insert(file, Woven::new(&source, self.mutants, &chosen));
        }
        let mut files = checkout::files(checkout::root())?;
        // Cargo finds the checkout's own configuration, and would join a second one to it.
        files.retain(|file| !file.starts_with(".cargo/"));
        for file in files {
            let mut bytes = match self.woven.get(&*file) {
                Some(woven) => woven.text.clone().into_bytes(),
                None => fs::read(checkout::root().join(&file))?,
            };
            if file == HEAP {
                let count = self.mutants.len().to_string();
                bytes.extend(include_str!("../switch.rs").replace("{MUTANTS}", &count).bytes());
                bytes.extend(b"extern crate self as tensalloc_heap;\n");
            }
            checkout::update(&folder().join(file), &bytes)?;
        }
        let refused: String = self.refused.iter().flat_map(|name| [name, "\n"]).collect();
        Ok(fs::write(folder().join("refused.txt"), refused)?)
    }
}
