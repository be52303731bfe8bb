//! Builds the command and the two libraries for the wheel, since maturin builds only one crate.
//! pyproject.toml takes them from `bin/`, `lib/` and `include/` in `OUT_DIR`.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Names a directory that holds the files already, such as `target/release`.
const PREBUILT: &str = "TENSALLOC_PREBUILT";

/// Each package, the file that it makes, and where that goes.
const BUNDLE: [(&str, &str, &str); 3] = [
    ("tensalloc-cli", "tensalloc", "bin"),
    ("tensalloc-capi", "libtensalloc.so", "lib"),
    ("tensalloc-preload", "libtensalloc_preload.so", "lib"),
];

/// What those packages are built from.
const SOURCES: [&str; 7] = [
    "Cargo.toml",
    "Cargo.lock",
    "src",
    "crates/capi",
    "crates/cli",
    "crates/heap",
    "crates/preload",
];

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    println!("cargo::rerun-if-env-changed={PREBUILT}");
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" || env::var("CARGO_CFG_TARGET_ENV")? != "gnu" {
        println!("cargo::error=the Python package needs Linux with glibc");
        return Ok(());
    }
    if env::var_os("CARGO_FEATURE_BUNDLE").is_none() {
        return Ok(());
    }
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../..");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let built = match env::var_os(PREBUILT).filter(|directory| !directory.is_empty()) {
        Some(directory) => watch(root.join(directory)),
        None => build(&root, &out.join("target"))?,
    };
    for (_, file, place) in BUNDLE {
        copy(&built, file, &out.join(place))?;
    }
    copy(&watch(root.join("crates/capi/include")), "tensalloc.h", &out.join("include"))
}

/// Builds in a directory of its own, because the cargo that runs this script holds the usual one.
fn build(root: &Path, target_dir: &Path) -> Result<PathBuf> {
    for source in SOURCES {
        watch(root.join(source));
    }
    let (target, profile) = (env::var("TARGET")?, env::var("PROFILE")?);
    let status = Command::new(env::var("CARGO")?)
        .current_dir(root)
        .args(["build", "--locked", "--target", &target])
        .args((profile == "release").then_some("--release"))
        .args(BUNDLE.iter().flat_map(|(package, ..)| ["--package", package]))
        .arg("--target-dir")
        .arg(target_dir)
        .env("CARGO_BUILD_BUILD_DIR", target_dir)
        .status()?;
    if !status.success() {
        return Err(format!("cannot build the command and the libraries: cargo {status}").into());
    }
    Ok(target_dir.join(target).join(profile))
}

fn watch(path: PathBuf) -> PathBuf {
    println!("cargo::rerun-if-changed={}", path.display());
    path
}

fn copy(from: &Path, file: &str, to: &Path) -> Result<()> {
    let source = from.join(file);
    fs::create_dir_all(to)?;
    fs::copy(&source, to.join(file))
        .map_err(|error| format!("cannot copy {}: {error}", source.display()))?;
    Ok(())
}
