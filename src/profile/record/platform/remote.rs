//! Both ends of the calls by which other copies of the crate reach the preloaded library's recorder.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::slice;

use super::recorder::RECORDER;
use tensalloc_heap::global::preloaded::{RecorderCalls, Reply};

/// This copy's recorder, for its table.
pub const CALLS: RecorderCalls =
    RecorderCalls { start: serve_start, stop: serve_stop, step: super::step_own };

pub fn start(calls: &RecorderCalls, path: &Path) -> io::Result<()> {
    let path = path.as_os_str().as_bytes();
    // SAFETY: the pointer and the length are a slice's.
    ask(|reply| unsafe { (calls.start)(path.as_ptr(), path.len(), reply) }).map(drop)
}

pub fn stop(calls: &RecorderCalls) -> io::Result<Option<PathBuf>> {
    ask(|reply| (calls.stop)(reply))
}

fn ask(call: impl FnOnce(&mut Reply)) -> io::Result<Option<PathBuf>> {
    let mut reply = Reply { code: 0, len: 0, text: [0; libc::PATH_MAX as usize] };
    call(&mut reply);
    let error = io::Error::from_raw_os_error(reply.code);
    match (reply.code, &reply.text[..reply.len]) {
        (0, []) => Ok(None),
        (0, path) => Ok(Some(OsStr::from_bytes(path).into())),
        (_, []) => Err(error),
        (_, message) => Err(io::Error::new(error.kind(), String::from_utf8_lossy(message))),
    }
}

/// # Safety
///
/// `path` points to `len` bytes.
unsafe extern "C" fn serve_start(path: *const u8, len: usize, reply: &mut Reply) {
    // SAFETY: the caller's contract.
    let path = OsStr::from_bytes(unsafe { slice::from_raw_parts(path, len) });
    answer(super::start_own(Path::new(path)).map(|()| None), reply);
}

extern "C" fn serve_stop(reply: &mut Reply) {
    answer(RECORDER.stop(), reply);
}

fn answer(result: io::Result<Option<PathBuf>>, reply: &mut Reply) {
    let (code, text) = match result {
        Ok(path) => (0, path.unwrap_or_default().into_os_string()),
        Err(error) => match error.raw_os_error() {
            Some(code) => (code, Default::default()),
            None => (code_of(error.kind()), error.to_string().into()),
        },
    };
    reply.code = code;
    reply.len = text.len().min(reply.text.len());
    reply.text[..reply.len].copy_from_slice(&text.as_bytes()[..reply.len]);
}

/// An `errno` of each kind of error that the recorder makes itself.
fn code_of(kind: ErrorKind) -> i32 {
    match kind {
        ErrorKind::ResourceBusy => libc::EBUSY,
        ErrorKind::InvalidInput => libc::EINVAL,
        ErrorKind::InvalidFilename => libc::ENAMETOOLONG,
        ErrorKind::AlreadyExists => libc::EEXIST,
        ErrorKind::OutOfMemory => libc::ENOMEM,
        _ => libc::EIO,
    }
}
