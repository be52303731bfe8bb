//! Why a trace cannot be read.

use std::{fmt, io};

use super::{MAX_LINE_BYTES, VERSION};

/// A line of a trace that is malformed or could not be read. It displays as the line and the cause.
#[derive(Debug)]
pub struct Error {
    pub(super) line: u64,
    pub(super) cause: Cause,
}

impl Error {
    /// Which line, counting from 1.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// The error of the input itself, if the trace is not at fault.
    pub fn io_error(&self) -> Option<&io::Error> {
        match &self.cause {
            Cause::Io(error) => Some(error),
            _ => None,
        }
    }
}

/// What is wrong with a line.
#[derive(Debug)]
pub enum Cause {
    /// The input could not be read, or there is no memory to track another live block.
    Io(io::Error),
    /// The input is not UTF-8 text. Says what it seems to be.
    NotText(&'static str),
    /// The line is over 64 KiB long.
    LineTooLong,
    /// The trace has this version, which only a later release reads.
    NewerVersion(u64),
    /// The line is not an event. Says what was found and what was expected.
    Syntax(String),
    /// The named field does not fit in 64 bits.
    NumberOverflow(&'static str),
    /// The live blocks add up to more than 64 bits can count.
    TotalOverflow,
    /// This id is allocated while it is still live.
    LiveIdReused(u64),
    /// This id is freed a second time.
    DoubleFree(u64),
    /// This id is freed and was never allocated.
    UnknownId(u64),
    /// One of the last two. The trace's ids are too scattered for the reader to recall which.
    NotLive(u64),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {}", self.line, self.cause)
    }
}

impl std::error::Error for Error {}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) => error.fmt(f),
            Self::NotText(kind) => write!(f, "this is {kind}, but a trace is plain UTF-8 text"),
            Self::LineTooLong => {
                write!(f, "the line is over {MAX_LINE_BYTES} bytes long: is this a trace?")
            }
            Self::NewerVersion(version) => write!(
                f,
                "the trace has version {version}, and this release reads up to version \
                 {VERSION}: upgrade tensalloc"
            ),
            Self::Syntax(message) => f.write_str(message),
            Self::NumberOverflow(field) => write!(f, "{field} overflows: the most is {}", u64::MAX),
            Self::TotalOverflow => write!(f, "the total of live bytes overflows {}", u64::MAX),
            Self::LiveIdReused(id) => write!(f, "id {id} is allocated again while it is live"),
            Self::DoubleFree(id) => write!(f, "double free: id {id} is already freed"),
            Self::UnknownId(id) => write!(f, "unknown id: {id} is freed but was never allocated"),
            Self::NotLive(id) => write!(f, "unknown id or double free: id {id} is not live"),
        }
    }
}
