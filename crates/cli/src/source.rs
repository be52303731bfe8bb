//! The file that a subcommand reads, where `-` stands for standard input.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, ensure};

pub fn is_standard_stream(path: &Path) -> bool {
    path == Path::new("-")
}

/// What messages call the input.
pub fn name(path: &Path) -> &Path {
    if is_standard_stream(path) { Path::new("standard input") } else { path }
}

/// The input, and its length if that is known. `wanted` says what to give in place of a folder.
pub fn open(path: &Path, wanted: &str) -> Result<(Box<dyn Read>, Option<u64>)> {
    if is_standard_stream(path) {
        return Ok((Box::new(io::stdin()), None));
    }
    let (file, length) = open_file(path, wanted)?;
    Ok((Box::new(file), length))
}

/// [`open`] for a path that is not `-`. Only a file that has a length can be read twice.
pub fn open_file(path: &Path, wanted: &str) -> Result<(File, Option<u64>)> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    ensure!(!metadata.is_dir(), "this is a folder: give {wanted}");
    Ok((file, metadata.is_file().then_some(metadata.len())))
}
