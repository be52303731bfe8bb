//! Recording the heap's calls as a trace.

use std::ffi::{CStr, OsStr, c_char};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::ptr::NonNull;

use tensalloc::profile;

use crate::boundary::{required, status};
use crate::error::{Failure, Status};

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::ResourceBusy => Status::NotPermitted,
            ErrorKind::OutOfMemory => Status::OutOfMemory,
            _ => Status::FileError,
        };
        Self::new(status, error)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_start_recording(path: *const c_char) -> Status {
    status(|| {
        let path = required(NonNull::new(path.cast_mut()), "the path")?;
        // SAFETY: by the header, it is a string.
        let path = unsafe { CStr::from_ptr(path.as_ptr()) };
        Ok(profile::start_recording(OsStr::from_bytes(path.to_bytes()))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensalloc_stop_recording() -> Status {
    status(|| Ok(profile::stop_recording().map(drop)?))
}

#[unsafe(no_mangle)]
extern "C" fn tensalloc_step() {
    profile::step();
}
