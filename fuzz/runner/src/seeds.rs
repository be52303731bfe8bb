//! The committed corpus: `fuzz/seeds/TARGET.hex`, with one input on each line.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub fn path(root: &Path, target: &str) -> PathBuf {
    root.join(format!("fuzz/seeds/{target}.hex"))
}

/// Writes the committed inputs to `folder`, a file each. A new target has none.
pub fn unpack(root: &Path, target: &str, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let path = path(root, target);
    let text = if path.exists() { fs::read_to_string(&path)? } else { String::new() };
    for (line, number) in text.lines().zip(1..) {
        let input = hex::decode(line).with_context(|| format!("{}:{number}", path.display()))?;
        fs::write(folder.join(format!("seed-{number}")), input)?;
    }
    Ok(())
}
