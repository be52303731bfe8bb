//! The file or pipe that a command reads, with progress shown on a terminal.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub enum Input {
    /// A regular file, which can be read more than once.
    File(File),
    /// A pipe or a device.
    Stream(File),
    Stdin,
}

impl Input {
    /// Opens `path`; `-` is standard input.
    pub fn open(path: &Path) -> io::Result<Self> {
        if path == Path::new("-") {
            return Ok(Self::Stdin);
        }
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        Ok(if metadata.is_file() {
            Self::File(file)
        } else {
            Self::Stream(file)
        })
    }

    /// What messages call the input at `path`.
    pub fn name(path: &Path) -> String {
        if path == Path::new("-") {
            "standard input".into()
        } else {
            path.display().to_string()
        }
    }

    /// Reads a file from its start, or a stream from where it is. `activity` labels the progress
    /// bar, which goes when the reader is dropped.
    pub fn read(&mut self, activity: &'static str) -> io::Result<Box<dyn BufRead + '_>> {
        let (source, length): (Box<dyn io::Read>, _) = match self {
            Self::File(file) => {
                file.rewind()?;
                let length = file.metadata()?.len();
                (Box::new(file), Some(length))
            }
            Self::Stream(file) => (Box::new(file), None),
            Self::Stdin => (Box::new(io::stdin()), None),
        };
        let bar = progress_bar(length).with_message(activity);
        Ok(Box::new(BufReader::new(bar.wrap_read(source))))
    }
}

/// Draws on standard error, and only if that is a terminal.
fn progress_bar(length: Option<u64>) -> ProgressBar {
    let (bar, template) = match length {
        Some(length) => (
            ProgressBar::new(length),
            "{msg} {wide_bar} {percent}%, {eta} left",
        ),
        None => (ProgressBar::no_length(), "{msg}: {bytes} read in {elapsed}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are well formed");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}
