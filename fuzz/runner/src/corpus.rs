//! All the inputs that are known. What fuzzing finds beyond the committed [seeds](crate::seeds) collects in
//! `fuzz/corpus/TARGET`, which git ignores and cargo-fuzz uses too.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::seeds;
use crate::target::Target;
use crate::tree::{Build, Tree};

/// The folder of all inputs that are known, committed or not.
pub fn known(tree: &Tree, target: &Target) -> Result<PathBuf> {
    let folder = tree.path("fuzz/corpus").join(&target.name);
    seeds::unpack(tree.root(), &target.name, &folder)?;
    Ok(folder)
}

/// Replaces the committed inputs by few that reach every edge that the known ones reach.
pub fn keep(tree: &Tree, target: &Target) -> Result<()> {
    let chosen = tree.scratch(&target.name)?;
    let mut merge = tree.command(target, Build::Fuzzing);
    merge.args(["-set_cover_merge=1", "-use_counters=0"]).arg(&chosen).arg(known(tree, target)?);
    let output = merge.current_dir(tree.scratch("merge")?).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let line = |entry: fs::DirEntry| Ok(hex::encode(fs::read(entry.path())?) + "\n");
    let mut lines = fs::read_dir(chosen)?.map(|entry| line(entry?)).collect::<Result<Vec<_>>>()?;
    lines.sort();
    fs::write(seeds::path(tree.root(), &target.name), lines.concat())?;
    println!("{:<15} {:>5} inputs", target.name, lines.len());
    Ok(())
}
