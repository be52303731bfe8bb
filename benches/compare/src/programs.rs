//! Builds the allocators' binaries and the traces that they read.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use tensalloc::profile::Action;
use tensalloc::profile::trace::Reader;
use workloads::trace;

/// A directory of binaries that are up to date.
pub struct Programs {
    directory: PathBuf,
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

impl Programs {
    /// Builds into the target directory that holds this driver.
    pub fn build() -> Result<Self> {
        let driver = env::current_exe()?;
        let target = driver.ancestors().nth(2).context("no target directory")?;
        let status = Command::new(env!("CARGO"))
            .args(["build", "--release", "--target-dir"])
            .arg(target)
            .current_dir(workspace())
            .status()
            .context("starting cargo")?;
        ensure!(
            status.success(),
            "the build failed; the peers need a C and C++ compiler, make and CMake"
        );
        let directory = target.join("release");
        Ok(Self { directory })
    }

    pub fn path(&self, binary: &str) -> PathBuf {
        self.directory.join(binary)
    }

    /// Puts a trace where the binaries look for it, and returns its peak live bytes.
    pub fn pack_trace(&self, name: &str) -> Result<u64> {
        let source = workspace().join(format!("traces/{name}.trace"));
        let reading = || format!("reading {}", source.display());
        let mut packed = Vec::new();
        let mut peak = 0;
        for event in Reader::open(&source).with_context(reading)? {
            let event = event.with_context(reading)?;
            peak = peak.max(event.live);
            match event.action {
                Action::Alloc(block) => trace::pack(block.id, Some(block.bytes), &mut packed),
                Action::Free(block) => trace::pack(block.id, None, &mut packed),
                _ => {}
            }
        }
        fs::write(trace::packed_path(&self.directory, name), packed)?;
        Ok(peak)
    }
}
