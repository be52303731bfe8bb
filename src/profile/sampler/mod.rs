//! Finds the lines that hold the memory, by taking the stacks of a few allocations.
//!
//! It needs Linux with glibc, and the `sampler` feature. `tensalloc profile` needs no change to a program.
//!
//! ```no_run
//! use tensalloc::profile::sampled::Summary;
//! use tensalloc::profile::sampler;
//!
//! #[global_allocator]
//! static ALLOC: tensalloc::Tensalloc = tensalloc::Tensalloc;
//!
//! sampler::start(sampler::DEFAULT_INTERVAL)?;
//! let weights = vec![0.5_f32; 1 << 24];
//! if let Some(profile) = sampler::snapshot() {
//!     eprint!("{}", Summary(&profile));
//! }
//! sampler::stop();
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! # What a stack holds
//!
//! A stack keeps its innermost 96 native and 256 Python frames. It ends at generated code, a signal's
//! frame, or a frame that realigns the stack. Under Python, native frames are kept only beneath the
//! innermost Python call, and in threads that run no Python. A process's profile ends when its CPython
//! is finalised.
//!
//! A process has room for 64 MiB of stacks and about a million live samples, and the summary says if
//! any did not fit. A small block that `realloc` leaves in its size class keeps its first line and
//! size.

#[allow(dead_code, reason = "a copy with no sampler of its own uses only a part")]
mod calls;
#[cfg_attr(
    not(all(
        feature = "sampler",
        target_os = "linux",
        target_env = "gnu",
        any(target_arch = "x86_64", target_arch = "aarch64"),
        target_pointer_width = "64",
        not(any(miri, tensalloc_loom))
    )),
    path = "unsupported.rs"
)]
#[doc(hidden)]
pub mod platform;
pub(super) mod switch;
#[doc(hidden)]
pub mod tables;

use std::io::{self, ErrorKind};

use super::call::Call;
use super::sampled::{Measure, Memory, Place, SampledProfile};

/// The mean number of bytes between samples that suits most programs: 1 MiB.
pub const DEFAULT_INTERVAL: usize = 1 << 20;

/// How many places an out-of-memory message names.
const TOP_PLACES: usize = 3;

// The preloaded library's sampler sees the heap, so it must see the other kinds of memory too.
#[cfg(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64"),
    target_pointer_width = "64",
    not(any(miri, tensalloc_loom))
))]
crate::on_load::on_load!(|| {
    let symbol = tensalloc_heap::os::process::find_symbol(c"tensalloc_preloaded_sampler_v1");
    // SAFETY: the name stands for this layout, and the library is never unloaded.
    let preloaded = unsafe { symbol.cast::<calls::Calls>().as_ref() };
    preloaded.into_iter().for_each(calls::connect);
    platform::at_load();
});

/// Starts taking a sample every `interval` bytes, on average. Every block of that size or more is one,
/// if it is over 16 KiB. Blocks that are live already are not counted.
///
/// Under `tensalloc profile` the sampler is running already, and this and [`stop`] leave it as it is.
///
/// # Errors
///
/// [`ResourceBusy`](ErrorKind::ResourceBusy) until the last sampling is stopped,
/// [`InvalidInput`](ErrorKind::InvalidInput) for an interval of zero,
/// [`Unsupported`](ErrorKind::Unsupported) without the feature or the platform, or whatever keeps its
/// tables from being mapped.
pub fn start(interval: usize) -> io::Result<()> {
    let refuse =
        |kind, why: &str| Err(io::Error::new(kind, format!("cannot start sampling: {why}")));
    let Some(calls) = calls::calls().filter(|_| platform::IS_SUPPORTED) else {
        return refuse(ErrorKind::Unsupported, "it needs Linux, glibc and the `sampler` feature");
    };
    if interval == 0 {
        return refuse(ErrorKind::InvalidInput, "the interval must be at least one byte");
    }
    match (calls.start)(interval) {
        0 => Ok(()),
        code => match io::Error::from_raw_os_error(code) {
            error if error.kind() == ErrorKind::ResourceBusy => {
                refuse(error.kind(), "it is on already; stop it first")
            }
            error => refuse(error.kind(), &error.to_string()),
        },
    }
}

/// The profile so far, or `None` if the sampler is not running. It reads symbols from disk.
pub fn snapshot() -> Option<SampledProfile> {
    muted(|| platform::read_own(None))
}

/// Stops sampling, and discards the samples. It does nothing while another thread is still inside a start.
pub fn stop() {
    if let Some(calls) = calls::running() {
        (calls.stop)();
    }
}

/// The three places that hold the most of `memory` now, by [`Usage::live`](super::sampled::Usage::live),
/// for an out-of-memory message. There are none unless the sampler is running.
///
/// It allocates and may read symbols from disk, so call it after the last retry, with no lock held. If the
/// global allocator is nearly full too, it leaves out the symbols, or the places.
pub fn top_places(memory: Memory) -> Vec<Place> {
    let places = muted(|| Some(platform::read_own(Some(memory))?.places(memory, Measure::Live)));
    places.into_iter().flatten().take(TOP_PLACES).collect()
}

/// Runs `read` if the sampler is running, and keeps its allocations out of the profile.
fn muted<T>(read: impl FnOnce() -> Option<T>) -> Option<T> {
    calls::running()?;
    let was_muted = calls::with_note(|note| note.is_muted.replace(true));
    let result = read();
    calls::with_note(|note| note.is_muted.set(was_muted));
    result
}

#[inline]
pub(super) fn is_on() -> bool {
    calls::running().is_some()
}

/// Tags the calling thread's samples.
///
/// # Safety
///
/// `scope` outlives the next call on this thread.
pub(super) unsafe fn set_scope(scope: &str) {
    calls::with_note(|note| {
        note.scope.set(scope.as_ptr());
        note.scope_len.set(scope.len());
    });
}

/// Offers a block that is not the heap's as a sample, or ends its life as one.
#[inline]
pub(super) fn offer(call: Call) {
    match (calls::running(), call) {
        (Some(calls), Call::Alloc { extent, .. }) => {
            (calls.allocated)(calls::code_of(extent.memory), extent.address, extent.bytes);
        }
        (Some(calls), Call::Free(extent)) => {
            (calls.freeing)(calls::code_of(extent.memory), extent.address);
        }
        _ => {}
    }
}
