//! The path of a recording, and the names that other processes derive from it.

use std::ffi::{OsStr, c_int};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::FromRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{self, Path};
use std::{fs, process};

use super::text::Text;

/// How every recording starts. The id of its process follows.
const HEADER: &str = "v 2 heap\n# process ";

/// The start of a recording of `process`.
pub fn header(process: u32) -> Text<64> {
    Text::format(format_args!("{HEADER}{process}"))
}

/// The process whose recording `file` is, if it is one.
pub fn writer(file: &File) -> Option<u32> {
    let mut start = [0; HEADER.len() + 16];
    let len = file.read_at(&mut start, 0).ok()?;
    let rest = start[..len].strip_prefix(HEADER.as_bytes())?;
    str::from_utf8(rest.split(|byte| !byte.is_ascii_digit()).next()?).ok()?.parse().ok()
}

/// An absolute path, so that it survives a change of directory.
#[derive(Clone)]
pub struct Name {
    path: Text<{ libc::PATH_MAX as usize }>,
    /// How much of it the user gave. The rest tells processes apart.
    stem: usize,
}

impl Name {
    /// Refuses a device, pipe or folder. Unlike the other methods, this allocates.
    pub fn new(path: &Path) -> io::Result<Self> {
        if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
            let message = "a heap recording must be a regular file";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let path = fs::canonicalize(path).or_else(|_| path::absolute(path))?;
        Self::with_suffix(path.as_os_str().as_bytes(), b"")
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(self.path.as_bytes()))
    }

    /// Creates the file, which must not exist.
    pub fn create(&self) -> io::Result<File> {
        self.open(libc::O_CREAT | libc::O_EXCL)
    }

    /// Removes the file, if it can.
    pub fn remove(&self) {
        // SAFETY: the path is a C string.
        unsafe { libc::unlink(self.path.as_c_str().as_ptr()) };
    }

    /// Opens for reading and writing, and with `flags`. `File::open` would allocate for a long path.
    pub fn open(&self, flags: c_int) -> io::Result<File> {
        let flags = flags | libc::O_RDWR | libc::O_CLOEXEC;
        // SAFETY: the path is a C string.
        match unsafe { libc::open(self.path.as_c_str().as_ptr(), flags, 0o666) } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new, so nothing else owns it.
            descriptor => Ok(unsafe { File::from_raw_fd(descriptor) }),
        }
    }

    /// Swaps the names of two files in one step, where the file system can.
    pub fn exchange(&self, other: &Self) -> bool {
        let paths = (self.path.as_c_str(), other.path.as_c_str());
        #[cfg(target_os = "linux")]
        {
            use rustix::fs::{CWD, RenameFlags, renameat_with};
            renameat_with(CWD, paths.0, CWD, paths.1, RenameFlags::EXCHANGE).is_ok()
        }
        // SAFETY: both are C strings.
        #[cfg(target_os = "macos")]
        unsafe {
            libc::renamex_np(paths.0.as_ptr(), paths.1.as_ptr(), libc::RENAME_SWAP) == 0
        }
    }

    /// Creates `PATH.PID`, or if that exists (as after an `exec`) `PATH.PID.1`, and so on.
    pub fn create_for_this_process(&self) -> io::Result<(Self, File)> {
        let stem = &self.path.as_bytes()[..self.stem];
        let pid = process::id();
        let mut suffix = Text::<32>::format(format_args!(".{pid}"));
        for attempt in 1..u32::MAX {
            let name = Self::with_suffix(stem, suffix.as_bytes())?;
            match name.create() {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    suffix = Text::format(format_args!(".{pid}.{attempt}"));
                }
                created => return Ok((name, created?)),
            }
        }
        Err(io::ErrorKind::AlreadyExists.into())
    }

    fn with_suffix(stem: &[u8], suffix: &[u8]) -> io::Result<Self> {
        let mut path = Text::new();
        if stem.contains(&0) || path.write_all(stem).and_then(|()| path.write_all(suffix)).is_err()
        {
            return Err(io::ErrorKind::InvalidFilename.into());
        }
        Ok(Self { path, stem: stem.len() })
    }
}
