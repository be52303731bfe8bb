//! `libcuda_sim.so`, loaded in place of the driver.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use libloading::Library;

const FILE: &str = "libcuda_sim.so";

/// What `cudasim_stat` answers to a name that it does not know.
const UNKNOWN: u64 = u64::MAX;

pub struct Simulator {
    tick: extern "C" fn(),
    complete: extern "C" fn(),
    stat: unsafe extern "C" fn(*const c_char) -> u64,
    take_violations: unsafe extern "C" fn(*mut u8, usize) -> usize,
}

impl Simulator {
    /// Loads the simulator from beside this program, and gives it `settings`. Call this before
    /// anything looks for the driver.
    pub fn load(settings: &str) -> Result<Self> {
        let path = find()?;
        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        let link = folder.path().join("libcuda.so");
        symlink(&path, &link).context("cannot link to the simulator")?;
        let unusable = || format!("{} is not a usable simulator: build it again", path.display());
        // SAFETY: the simulator runs no code when it is loaded, and `configure` has this signature.
        unsafe {
            // It stays for good. The loader then answers cudarc's request for `libcuda.so` with it.
            let library = Box::leak(Box::new(Library::new(&link).with_context(unusable)?));
            let configure = library
                .get::<unsafe extern "C" fn(*const c_char) -> c_int>("cudasim_configure")
                .with_context(unusable)?;
            let refused = configure(CString::new(settings)?.as_ptr()) != 0;
            ensure!(
                !refused,
                "the simulator refuses its settings: check CUDA_SIM and CUDA_SIM_FAIL"
            );
        }
        tensalloc::internal::cuda::device_count()?;
        Self::in_use().context("another libcuda.so was loaded before the simulator")
    }

    /// The simulator, if that is what the driver is. The driver has been loaded.
    pub fn in_use() -> Option<Self> {
        // SAFETY: these are the signatures of the simulator's symbols, and cudarc never unloads it.
        unsafe {
            let library = cudarc::driver::sys::culib();
            Some(Self {
                tick: *library.get("cudasim_tick").ok()?,
                complete: *library.get("cudasim_complete").ok()?,
                stat: *library.get("cudasim_stat").ok()?,
                take_violations: *library.get("cudasim_take_violations").ok()?,
            })
        }
    }

    /// Moves its clock on by one event.
    pub fn tick(&self) {
        (self.tick)();
    }

    /// Runs all queued work.
    pub fn complete(&self) {
        (self.complete)();
    }

    pub fn stat(&self, name: &CStr) -> Result<u64> {
        // SAFETY: the name ends in NUL.
        let value = unsafe { (self.stat)(name.as_ptr()) };
        ensure!(value != UNKNOWN, "the simulator does not count {name:?}: build it again");
        Ok(value)
    }

    /// Fails if a call has broken one of the driver's rules.
    pub fn check(&self) -> Result<()> {
        let mut text = Vec::new();
        loop {
            // SAFETY: it writes no more than it is told there is room for.
            let len = unsafe { (self.take_violations)(text.as_mut_ptr(), text.len()) };
            let taken = len <= text.len();
            text.resize(len, 0);
            if taken {
                break;
            }
        }
        let text = String::from_utf8_lossy(&text);
        let (count, first) = (text.lines().count(), text.lines().next().unwrap_or_default());
        ensure!(count == 0, "the driver's rules were broken {count} times, first by: {first}");
        Ok(())
    }
}

/// Cargo leaves the library in `deps` when it builds it only for a test.
fn find() -> Result<PathBuf> {
    let program = env::current_exe().context("cannot find this program's folder")?;
    let beside = program.with_file_name(FILE);
    let paths = [beside.clone(), program.with_file_name("deps").join(FILE)];
    paths.into_iter().find(|path| path.is_file()).with_context(|| {
        format!(
            "the simulator is not at {}: build it with `cargo build -p cuda-sim`, and put it there",
            beside.display()
        )
    })
}

#[cfg(unix)]
fn symlink(path: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(path, link)
}

#[cfg(not(unix))]
fn symlink(_: &Path, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
