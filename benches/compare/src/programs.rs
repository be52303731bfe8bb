//! Builds the allocators' binaries and the traces that they read.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tensalloc::profile::Action;
use tensalloc::profile::trace::Reader;
use workloads::trace;

pub const TENSALLOC_LIBRARY: &str = "libtensalloc_preload.so";
pub const MIMALLOC_LIBRARY: &str = "libmimalloc.so";

/// A directory of binaries that are up to date.
pub struct Programs {
    directory: PathBuf,
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn succeed(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("starting {command:?}"))?;
    ensure!(status.success(), "the build failed");
    Ok(())
}

impl Programs {
    /// Builds into the target directory that holds this driver.
    pub fn build() -> Result<Self> {
        let driver = env::current_exe()?;
        let target = driver.ancestors().nth(2).context("no target directory")?;
        let build = |manifest: &str, packages: &[&str]| {
            let mut cargo = Command::new(env!("CARGO"));
            cargo.args(["build", "--release", "--manifest-path", manifest]).args(packages);
            succeed(cargo.arg("--target-dir").arg(target).current_dir(workspace()))
        };
        build("Cargo.toml", &[]).context("the peers need a C and C++ compiler, make and CMake")?;
        build("../Cargo.toml", &["--package", "tensalloc-preload"])?;
        let programs = Self { directory: target.join("release") };
        programs.build_mimalloc().context("building mimalloc as a library")?;
        Ok(programs)
    }

    /// Builds the library from the sources that `on-mimalloc` has, with the flags of mimalloc's own release build.
    fn build_mimalloc(&self) -> Result<()> {
        const FLAGS: &str = "-O3 -DNDEBUG -DMI_BUILD_RELEASE -DMI_MALLOC_OVERRIDE -DMI_SHARED_LIB \
            -DMI_SHARED_LIB_EXPORT -shared -fPIC -pthread -fvisibility=hidden -fno-builtin-malloc \
            -ftls-model=initial-exec -Iinclude src/static.c";
        let modified = |file| fs::metadata(self.path(file)).and_then(|file| file.modified()).ok();
        if modified(MIMALLOC_LIBRARY) > modified("on-mimalloc") {
            return Ok(());
        }
        let mut cargo = Command::new(env!("CARGO"));
        let listing =
            cargo.args(["metadata", "--format-version=1"]).current_dir(workspace()).output()?;
        let listing: Value = serde_json::from_slice(&listing.stdout)?;
        let mut packages = listing["packages"].as_array().into_iter().flatten();
        let package = packages.find(|package| package["name"] == "libmimalloc-sys");
        let manifest = package.and_then(|package| package["manifest_path"].as_str());
        let sources = Path::new(manifest.context("no sources")?).with_file_name("mimalloc");
        let mut cc = Command::new("cc");
        cc.args(FLAGS.split_whitespace()).arg("-o").arg(self.path(MIMALLOC_LIBRARY));
        succeed(cc.current_dir(sources))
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
