//! Files that are written whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

pub struct Output {
    /// As the user gave it.
    name: PathBuf,
    /// With links followed. `None` for a pipe or a device, which is written to and not replaced.
    file: Option<PathBuf>,
}

impl Output {
    /// Finds out whether `name` can be written, and leaves it as it is.
    pub fn probe(name: &Path) -> Result<Self> {
        let file = resolve(name).with_context(|| format!("cannot write {}", name.display()))?;
        Ok(Self { name: name.into(), file })
    }

    pub fn write(&self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let fill = |file: &File| {
            let mut writer = BufWriter::new(file);
            fill(&mut writer).and_then(|()| writer.flush())
        };
        let outcome = match &self.file {
            None => File::create(&self.name).and_then(|file| fill(&file)),
            Some(file) => draft(file).and_then(|draft| {
                fill(draft.as_file())?;
                draft.persist(file).map(drop).map_err(|failure| failure.error)
            }),
        };
        outcome.with_context(|| format!("cannot write {}", self.name.display()))
    }
}

/// Refuses names under which one file would replace another.
pub fn ensure_distinct(input: &Path, csv: Option<&Output>, svg: Option<&Output>) -> Result<()> {
    let input = input.canonicalize().ok();
    let [csv, svg] = [csv, svg].map(|output| output.and_then(|output| output.file.as_ref()));
    ensure!(csv.is_none() || csv != svg, "--output and --svg name the same file");
    ensure!(
        input.is_none() || ![csv, svg].contains(&input.as_ref()),
        "the input would be replaced: give --output and --svg other names"
    );
    Ok(())
}

fn resolve(name: &Path) -> Result<Option<PathBuf>> {
    let file = match fs::metadata(name) {
        Ok(metadata) if metadata.is_file() => {
            // Replacing would get round a file that is read-only.
            File::options().append(true).open(name)?;
            name.canonicalize()?
        }
        Ok(metadata) => {
            ensure!(!metadata.is_dir(), "this is a folder: give a file's name");
            return Ok(None);
        }
        Err(_) => {
            let whole = path::absolute(name)?;
            let parts = whole.parent().zip(whole.file_name());
            let (folder, file) = parts.context("give a file's name")?;
            folder.canonicalize()?.join(file)
        }
    };
    draft(&file)?;
    Ok(Some(file))
}

/// A temporary file beside `file`, with its permissions, or else those of any new file.
fn draft(file: &Path) -> io::Result<NamedTempFile> {
    let folder = file.parent().unwrap_or(file);
    let create = |path: &Path| File::create_new(path);
    let draft = tempfile::Builder::new().prefix(".tensalloc").make_in(folder, create)?;
    if let Ok(old) = fs::metadata(file) {
        draft.as_file().set_permissions(old.permissions())?;
    }
    Ok(draft)
}
