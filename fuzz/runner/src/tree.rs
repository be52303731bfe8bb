//! A source tree, and the fuzz targets that are built from it.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::checkout;
use crate::target::Target;

/// A counter on each edge of the control flow, which stable Rust can add. Comparisons are not traced:
/// that is slow, and the targets make or are seeded with the magic numbers that it would find.
const RUSTFLAGS: &str = "--cfg fuzzing -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=3 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table";

/// Naming the platform keeps those flags from build scripts, which have no libFuzzer to link with.
const PLATFORM: &str = env!("PLATFORM");

/// An input that takes this many seconds counts as a hang.
const TIMEOUT: u32 = 20;

#[derive(Clone, Copy)]
pub enum Build {
    /// Optimised, and with coverage.
    Fuzzing,
    /// With neither. It compiles in a fraction of the time, and is enough to run given inputs.
    Plain,
}

pub struct Tree(PathBuf);

impl Tree {
    /// The tree that this program was built from.
    pub fn checkout() -> Self {
        Self(checkout::root().into())
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.0.join(relative)
    }

    /// An empty folder for temporary files.
    pub fn scratch(&self, name: &str) -> Result<PathBuf> {
        let folder = self.path("target/fuzz/scratch").join(name);
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir_all(&folder)?;
        Ok(folder)
    }

    /// A copy of the files that git does not ignore.
    pub fn copy(&self) -> Result<Self> {
        let copy = Self(self.path("target/fuzz/copy"));
        for file in checkout::files(&self.0)? {
            checkout::update(&copy.path(&file), &fs::read(self.path(&file))?)?;
        }
        Ok(copy)
    }

    pub fn apply(&self, patch: &Path) -> Result<()> {
        let mut git = Command::new("git");
        // Inside another checkout, git would take the patch's paths as that one's.
        git.env("GIT_CEILING_DIRECTORIES", self.0.parent().unwrap_or(&self.0));
        let status = git.arg("apply").arg(patch).current_dir(&self.0).status()?;
        ensure!(status.success(), "{} no longer applies", patch.display());
        Ok(())
    }

    /// Builds `targets`, and only the code that they use.
    pub fn build(&self, targets: &[Target], build: Build) -> Result<()> {
        let features: HashSet<_> = targets.iter().flat_map(|target| &target.features).collect();
        let mut cargo = Command::new(env!("CARGO"));
        cargo
            .args(["build", "--manifest-path", "fuzz/Cargo.toml", "--no-default-features"])
            .args(["--target-dir", "target/fuzz", "--target", PLATFORM])
            .args(features.iter().flat_map(|feature| ["--features", feature]))
            .args(targets.iter().flat_map(|target| ["--bin", &target.name]));
        if let Build::Fuzzing = build {
            cargo.arg("--release").env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS.replace(' ', "\x1f"));
        }
        let status = cargo.current_dir(&self.0).status()?;
        ensure!(status.success(), "the fuzz targets did not build; libFuzzer needs a C++ compiler");
        Ok(())
    }

    /// Runs a target that has been built.
    pub fn command(&self, target: &Target, build: Build) -> Command {
        let profile = match build {
            Build::Fuzzing => "release",
            Build::Plain => "debug",
        };
        let folder = self.path("target/fuzz").join(PLATFORM).join(profile);
        let mut command = Command::new(folder.join(&target.name));
        command.arg(format!("-timeout={TIMEOUT}"));
        command
    }
}
