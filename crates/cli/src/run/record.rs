//! Clears the way for a recording, since the recorder itself replaces no file.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, ensure};

/// Removes the files of the last recording to `trace`, and returns a path that holds in any folder.
pub fn prepare(trace: &Path) -> anyhow::Result<PathBuf> {
    clear(trace).with_context(|| format!("cannot record to {}", trace.display()))
}

fn clear(trace: &Path) -> anyhow::Result<PathBuf> {
    let trace = fs::canonicalize(trace).or_else(|_| path::absolute(trace))?;
    if let Ok(metadata) = trace.metadata() {
        ensure!(metadata.is_file(), "it is not a regular file");
        ensure!(
            metadata.len() == 0 || writer(&trace).is_some(),
            "it exists and is not a heap recording; remove it, or choose another name"
        );
        fs::remove_file(&trace)?;
    }
    // Otherwise the program would run to its end unrecorded.
    File::create_new(&trace)?;
    fs::remove_file(&trace)?;

    let (folder, name) = trace.parent().zip(trace.file_name()).context("it names no file")?;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        // The process has to match: `TRACE.1` may be a recording that the user has named so.
        if let Some(process) = process_in(&entry.file_name(), name)
            && entry.file_type()?.is_file()
            && writer(&entry.path()) == Some(process)
        {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(trace)
}

/// The `PID` of a `name` that is `TRACE.PID` or `TRACE.PID.N`.
fn process_in(name: &OsStr, trace: &OsStr) -> Option<u32> {
    let suffix = name.as_bytes().strip_prefix(trace.as_bytes())?.strip_prefix(b".")?;
    let suffix = str::from_utf8(suffix).ok()?;
    let (process, count) = suffix.split_once('.').unwrap_or((suffix, "0"));
    count.parse::<u32>().and(process.parse()).ok()
}

/// The process whose heap recording `file` is, if it is one.
fn writer(file: &Path) -> Option<u32> {
    let mut start = Vec::new();
    File::open(file).ok()?.take(64).read_to_end(&mut start).ok()?;
    let rest = start.strip_prefix(b"v 2 heap\n# process ")?;
    str::from_utf8(rest.split(|byte| !byte.is_ascii_digit()).next()?).ok()?.parse().ok()
}
