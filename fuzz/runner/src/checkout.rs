//! The checkout's files, for the commands that build a changed copy of it.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// The checkout that this program was built from.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("the crate is in fuzz/")
}

/// The files that git does not ignore, relative to `root`.
pub fn files(root: &Path) -> Result<Vec<String>> {
    let mut git = Command::new("git");
    git.args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"]);
    let listing = git.current_dir(root).output().context("cannot run git")?;
    ensure!(listing.status.success(), "{} is not a git checkout", root.display());
    let listing = String::from_utf8(listing.stdout)?;
    Ok(listing.split('\0').filter(|file| root.join(file).is_file()).map(String::from).collect())
}

/// Writes a file only if it differs, so that cargo compiles only what has changed.
pub fn update(path: &Path, bytes: &[u8]) -> Result<()> {
    if fs::read(path).ok().as_deref() != Some(bytes) {
        fs::create_dir_all(path.parent().expect("a file is in a folder"))?;
        fs::write(path, bytes)?;
    }
    Ok(())
}
