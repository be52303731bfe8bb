//! Traces: the heap's recorder for the host, and the profiler for GPUs.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process;
use std::sync::Mutex;

use pyo3::prelude::*;
use tensalloc::profile::{self, Profiler, trace};

/// A recording under way.
#[pyclass(frozen, module = "tensalloc._native")]
pub struct Recording(Mutex<Option<Source>>);

enum Source {
    Heap,
    Pools { profiler: Box<Profiler>, file: File, process: u32 },
}

#[pymethods]
impl Recording {
    #[new]
    fn start(path: PathBuf, cuda: bool) -> io::Result<Self> {
        let source = if cuda {
            let profiler = Profiler::start()
                .map_err(|error| io::Error::new(io::ErrorKind::ResourceBusy, error))?;
            let file = File::create(&path).map_err(|error| {
                let message = format!("cannot record to {}: {error}", path.display());
                io::Error::new(error.kind(), message)
            })?;
            Source::Pools { profiler: Box::new(profiler), file, process: process::id() }
        } else {
            profile::start_recording(path)?;
            Source::Heap
        };
        Ok(Self(Mutex::new(Some(source))))
    }

    fn stop(&self) -> io::Result<()> {
        match self.0.lock().ok().and_then(|mut source| source.take()) {
            Some(Source::Heap) => profile::stop_recording().map(drop),
            // A forked child shares the file, and leaves it to its parent.
            Some(Source::Pools { profiler, file, process }) if process == process::id() => {
                let profile = profiler.stop();
                let mut writer = trace::Writer::new(file)?;
                profile.events.iter().try_for_each(|event| writer.write(event))?;
                writer.finish()?;
                match profile.lost {
                    0 => Ok(()),
                    lost => Err(io::Error::other(format!(
                        "the trace lacks {lost} events, for which there was no memory"
                    ))),
                }
            }
            _ => Ok(()),
        }
    }
}

/// Mark the start of a step, such as a batch, in the trace that is being recorded.
#[pyfunction]
pub fn step() {
    profile::step();
}
