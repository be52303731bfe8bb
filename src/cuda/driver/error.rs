//! Why the driver could not be used.

use core::fmt;

use crate::Device;
use crate::storage::{self, OutOfMemory};

/// What every call to the driver returns.
pub type Result<T, E = DriverError> = core::result::Result<T, E>;

/// The CUDA driver is missing, or refused a call.
///
/// Where a [`storage::Error`] is returned, it travels in `Backend`; [`of`](Self::of) finds it there.
///
/// ```
/// use tensalloc::cuda::{DriverError, DriverErrorKind, Pool};
///
/// let error = Pool::new(u16::MAX).unwrap_err();
/// let kind = DriverError::of(&error).map(DriverError::kind);
/// assert!(matches!(kind, Some(DriverErrorKind::NoDriver | DriverErrorKind::NoDevice)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DriverError(Cause);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    NoLibrary(&'static str),
    NoSymbol(&'static str),
    NoDevice { ordinal: u16, count: u16 },
    Forked,
    NotPrimary,
    Call { name: &'static str, code: u32 },
}

/// The sorts of [`DriverError`] that call for different answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DriverErrorKind {
    /// No usable driver is installed.
    NoDriver,
    /// There is no such GPU.
    NoDevice,
    /// The device, or its address space, is full.
    OutOfMemory,
    /// This process is a forked child of one that used the driver.
    Forked,
    /// The process is exiting, and the driver has shut down.
    Exiting,
    /// The call was made from a host callback.
    InCallback,
    /// The device or the driver lacks the feature.
    Unsupported,
    /// Anything else; see [`DriverError::code`].
    Other,
}

/// `CUDA_ERROR_NOT_READY`: how a query says "not yet".
const NOT_READY: u32 = 600;

/// `CUDA_ERROR_NOT_PERMITTED`: what any call gets in a host callback, and a memory call for reasons of
/// its own. In a callback, entering the context fails before one of those is made.
const NOT_PERMITTED: u32 = 800;

/// `CUDA_ERROR_STREAM_CAPTURE_INVALIDATED`.
const INVALIDATED: u32 = 901;

/// The codes of `cuda.h` that this crate's calls can meet. The driver is not asked for names,
/// because it gives none at exit.
const CODES: &[(u32, &str, DriverErrorKind)] = {
    use DriverErrorKind::*;
    &[
        (1, "INVALID_VALUE", Other),
        (2, "OUT_OF_MEMORY", OutOfMemory),
        (3, "NOT_INITIALIZED", Other),
        (4, "DEINITIALIZED", Exiting),
        (34, "STUB_LIBRARY", NoDriver),
        (46, "DEVICE_UNAVAILABLE", NoDevice),
        (100, "NO_DEVICE", NoDevice),
        (101, "INVALID_DEVICE", NoDevice),
        (201, "INVALID_CONTEXT", Other),
        (214, "ECC_UNCORRECTABLE", Other),
        (217, "PEER_ACCESS_UNSUPPORTED", Unsupported),
        (304, "OPERATING_SYSTEM", Other),
        (400, "INVALID_HANDLE", Other),
        (401, "ILLEGAL_STATE", Other),
        (700, "ILLEGAL_ADDRESS", Other),
        (702, "LAUNCH_TIMEOUT", Other),
        (709, "CONTEXT_IS_DESTROYED", Other),
        (710, "ASSERT", Other),
        (712, "HOST_MEMORY_ALREADY_REGISTERED", Other),
        (713, "HOST_MEMORY_NOT_REGISTERED", Other),
        (715, "ILLEGAL_INSTRUCTION", Other),
        (716, "MISALIGNED_ADDRESS", Other),
        (719, "LAUNCH_FAILED", Other),
        (800, "NOT_PERMITTED", InCallback),
        (801, "NOT_SUPPORTED", Unsupported),
        (802, "SYSTEM_NOT_READY", NoDevice),
        (803, "SYSTEM_DRIVER_MISMATCH", NoDriver),
        (804, "COMPAT_NOT_SUPPORTED_ON_DEVICE", NoDriver),
        (900, "STREAM_CAPTURE_UNSUPPORTED", Other),
        (901, "STREAM_CAPTURE_INVALIDATED", Other),
        (902, "STREAM_CAPTURE_MERGE", Other),
        (903, "STREAM_CAPTURE_UNMATCHED", Other),
        (904, "STREAM_CAPTURE_UNJOINED", Other),
        (905, "STREAM_CAPTURE_ISOLATION", Other),
        (906, "STREAM_CAPTURE_IMPLICIT", Other),
        (907, "CAPTURED_EVENT", Other),
        (908, "STREAM_CAPTURE_WRONG_THREAD", Other),
        (911, "EXTERNAL_DEVICE", Other),
        (999, "UNKNOWN", Other),
    ]
};

fn known(code: u32) -> Option<(&'static str, DriverErrorKind)> {
    CODES.iter().find(|entry| entry.0 == code).map(|&(_, name, kind)| (name, kind))
}

/// Turns the status of the call `name` into a result.
#[inline]
pub(super) fn check(name: &'static str, code: u32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Cause::Call { name, code }.into()) }
}

/// What the call `name` means by succeeding without a graph.
pub(super) fn invalidated(name: &'static str) -> DriverError {
    Cause::Call { name, code: INVALIDATED }.into()
}

/// Reads a query's answer: is the work complete? A query that failed says neither.
pub(super) fn completion(answer: Result<()>) -> Result<bool> {
    match answer {
        Ok(()) => Ok(true),
        Err(error) if error.code() == Some(NOT_READY) => Ok(false),
        Err(error) => Err(error),
    }
}

impl DriverError {
    /// The driver's error inside `error`, if that is what it holds.
    pub fn of(error: &storage::Error) -> Option<&Self> {
        match error {
            storage::Error::Backend(error) => error.downcast_ref(),
            _ => None,
        }
    }

    /// What sort of failure this is.
    pub fn kind(&self) -> DriverErrorKind {
        match self.0 {
            Cause::NoLibrary(_) | Cause::NoSymbol(_) => DriverErrorKind::NoDriver,
            Cause::NoDevice { .. } => DriverErrorKind::NoDevice,
            Cause::Forked => DriverErrorKind::Forked,
            Cause::NotPrimary => DriverErrorKind::Unsupported,
            Cause::Call { name, code: NOT_PERMITTED } if name.starts_with("cuMem") => {
                DriverErrorKind::Other
            }
            Cause::Call { code, .. } => {
                known(code).map_or(DriverErrorKind::Other, |(_, kind)| kind)
            }
        }
    }

    /// The `CUresult`, if the driver was called.
    pub fn code(&self) -> Option<u32> {
        match self.0 {
            Cause::Call { code, .. } => Some(code),
            _ => None,
        }
    }

    /// As the answer to a request for `requested` bytes, so that a full device is reported as such.
    pub(crate) fn into_storage(self, device: Device, requested: usize) -> storage::Error {
        match self.kind() {
            DriverErrorKind::OutOfMemory => OutOfMemory::new(device, requested).into(),
            _ => self.into(),
        }
    }
}

impl From<Cause> for DriverError {
    fn from(cause: Cause) -> Self {
        Self(cause)
    }
}

impl From<DriverError> for storage::Error {
    fn from(error: DriverError) -> Self {
        Self::Backend(Box::new(error))
    }
}

impl fmt::Display for DriverError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Cause::NoLibrary(file) => write!(
                f,
                "no CUDA driver: {file} cannot be loaded; install NVIDIA's driver, or use the host"
            ),
            Cause::NoSymbol(name) => {
                write!(f, "the CUDA driver lacks {name}: install one for CUDA 12.0 or later")
            }
            Cause::NoDevice { ordinal, count } => {
                write!(f, "there is no GPU cuda:{ordinal}: the driver finds {count}")
            }
            Cause::Forked => f.write_str(
                "CUDA cannot be used in a child forked after its parent used it: start a new program",
            ),
            Cause::NotPrimary => f.write_str("the current CUDA context is not a primary one"),
            Cause::Call { name, code } => {
                match self.kind() {
                    DriverErrorKind::NoDriver => f.write_str("no usable CUDA driver: ")?,
                    DriverErrorKind::NoDevice => f.write_str("no GPU is available: ")?,
                    _ => {}
                }
                match known(code) {
                    Some((error, _)) => write!(f, "{name} failed with CUDA_ERROR_{error}"),
                    None => write!(f, "{name} failed with CUDA error {code}"),
                }
            }
        }
    }
}

impl std::error::Error for DriverError {}
