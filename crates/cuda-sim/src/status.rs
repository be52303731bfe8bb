//! `CUresult`, and the error type that carries one.

use crate::violation::{Kind, Violation};

/// A `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(pub u32);

macro_rules! errors {
    ($($name:ident = $code:literal,)*) => {
        #[allow(dead_code, reason = "some are only injected")]
        impl Status {
            pub const SUCCESS: Self = Self(0);
            $(pub const $name: Self = Self($code);)*

            /// Its name, with a NUL at its end.
            pub fn name(self) -> Option<&'static str> {
                match self.0 {
                    0 => Some("CUDA_SUCCESS\0"),
                    $($code => Some(concat!("CUDA_ERROR_", stringify!($name), "\0")),)*
                    _ => None,
                }
            }
        }
    };
}

errors! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEINITIALIZED = 4,
    STUB_LIBRARY = 34,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    ECC_UNCORRECTABLE = 214,
    PEER_ACCESS_UNSUPPORTED = 217,
    INVALID_PTX = 218,
    OPERATING_SYSTEM = 304,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    PEER_ACCESS_ALREADY_ENABLED = 704,
    PEER_ACCESS_NOT_ENABLED = 705,
    CONTEXT_IS_DESTROYED = 709,
    HOST_MEMORY_ALREADY_REGISTERED = 712,
    HOST_MEMORY_NOT_REGISTERED = 713,
    MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    SYSTEM_DRIVER_MISMATCH = 803,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_INVALIDATED = 901,
    STREAM_CAPTURE_MERGE = 902,
    STREAM_CAPTURE_UNMATCHED = 903,
    STREAM_CAPTURE_UNJOINED = 904,
    STREAM_CAPTURE_ISOLATION = 905,
    STREAM_CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
    STREAM_CAPTURE_WRONG_THREAD = 908,
    UNKNOWN = 999,
}

impl Status {
    /// This error, as the caller's fault.
    pub fn blame(self, kind: Kind, message: impl Into<String>) -> Fault {
        Fault { status: self, violation: Some(Violation { kind, message: message.into() }) }
    }
}

/// Why a call failed. It has a violation unless a correct program could get this answer too.
#[derive(Debug)]
pub struct Fault {
    pub status: Status,
    pub violation: Option<Violation>,
}

impl From<Status> for Fault {
    fn from(status: Status) -> Self {
        Self { status, violation: None }
    }
}

pub type Result<T = (), E = Fault> = std::result::Result<T, E>;

/// `INVALID_VALUE`, as the caller's fault.
pub fn invalid(message: impl Into<String>) -> Fault {
    Status::INVALID_VALUE.blame(Kind::Invalid, message)
}

/// Fails with `INVALID_VALUE` unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::status::invalid(format!($($message)*)));
        }
    };
}
pub(crate) use require;
