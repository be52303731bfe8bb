//! Records every call to the heap as a trace, from inside the allocator.

pub mod backed;
pub mod cursor;

// The targets for which `tensalloc-heap` builds its heap.
#[cfg_attr(
    not(all(
        any(target_os = "linux", target_os = "macos"),
        any(target_arch = "x86_64", target_arch = "aarch64"),
        target_pointer_width = "64",
        not(any(miri, tensalloc_loom))
    )),
    path = "unsupported.rs"
)]
#[doc(hidden)]
pub mod platform;

use std::io;
use std::path::{Path, PathBuf};

pub use platform::step;

/// Starts writing every call to [`Tensalloc`](crate::Tensalloc) to a trace at `path`, replacing
/// any file there. A forked child writes its own, to `path.PID`.
///
/// The trace can be read however the process ends. If the disk fills or the file is truncated, the
/// recording ends with a message on standard error, and the program goes on. Setting
/// `TENSALLOC_RECORD=path` records a program from its start.
///
/// A `realloc` appears as a free and an allocation, and alignment is not recorded. The recording also
/// ends if the file reaches `ulimit -f`, 256 GiB or an eighth of `ulimit -v`; is moved or removed; or
/// cannot be opened again for want of a descriptor or a privilege, since the recorder keeps none open.
///
/// Recording is slower on macOS, and in a sandbox that refuses `process_vm_readv`, because it then
/// opens the file for each line.
///
/// # Errors
///
/// [`ResourceBusy`](io::ErrorKind::ResourceBusy) until the last recording is stopped,
/// [`Unsupported`](io::ErrorKind::Unsupported) where the heap is not ported, or whatever keeps
/// the file from being made.
///
/// ```no_run
/// use tensalloc::profile;
///
/// #[global_allocator]
/// static ALLOC: tensalloc::Tensalloc = tensalloc::Tensalloc;
///
/// profile::start_recording("model.trace")?;
/// drop(vec![0.5_f32; 1 << 20]);
/// profile::stop_recording()?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn start_recording(path: impl AsRef<Path>) -> io::Result<()> {
    let path = path.as_ref();
    platform::start(path).map_err(|error| {
        io::Error::new(error.kind(), format!("cannot record to {}: {error}", path.display()))
    })
}

/// Stops recording the heap, and returns the path of this process's trace, or `None` if there is
/// no recording.
///
/// # Errors
///
/// Whatever ended the recording early, such as a full disk or a truncated file.
pub fn stop_recording() -> io::Result<Option<PathBuf>> {
    platform::stop()
}
