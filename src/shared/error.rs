//! What can go wrong with shared memory.

use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, io};

use super::name::MAX_NAME_LEN;
use super::transit::MAX_LAPSE;
use crate::profile::sampled::Memory;
use crate::{Device, storage};

/// Why shared memory could not be made, found or passed on.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The file system, or the machine, cannot hold that many bytes.
    ///
    /// A segment's room is checked when it is allocated, so a full file system gives this error and no
    /// `SIGBUS` later.
    NoSpace {
        /// The bytes asked for.
        asked: u64,
        /// The bytes that the file system had left; for anonymous memory, all RAM and swap; or the
        /// process's limit on a file's size.
        available: u64,
    },
    /// There is no such segment, or no longer.
    NotFound(PathBuf),
    /// The name is taken.
    AlreadyExists(PathBuf),
    /// Another process keeps the segment locked, as one that is stopped during a sweep would.
    ///
    /// A call gives up after two seconds. Other names are not affected.
    Busy(PathBuf),
    /// The text cannot be a segment's name.
    InvalidName(String),
    /// The storage does not lie in a segment.
    NotShared,
    /// The storage's segment has no name, or no longer has one.
    Unnamed,
    /// The storage's segment is a named one, which cannot be sealed.
    Named,
    /// The lapse time is over a day.
    LapseTooLong(Duration),
    /// A file, message or ticket from elsewhere failed a check.
    Refused(Refusal),
    /// The storage's own small header could not be allocated.
    Storage(storage::Error),
    /// A system call failed.
    Io {
        /// What was being done.
        action: &'static str,
        /// What the kernel said.
        source: io::Error,
    },
}

/// What was wrong with a file, message or ticket from elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    /// The file does not start with a segment's header.
    Foreign,
    /// The format is another version's.
    Version {
        /// The version that was found.
        found: u32,
    },
    /// The file is shorter than it should be.
    Truncated {
        /// The length that the header, or the caller, calls for.
        expected: u64,
        /// The file's length.
        actual: u64,
    },
    /// The descriptor is not of writable memory that is sealed against shrinking.
    Unsealed,
    /// Another user made the segment.
    OtherUser {
        /// The file's owner.
        uid: u32,
    },
    /// The range does not lie in the segment.
    OutOfBounds {
        /// Where the range starts in the segment's data.
        offset: u64,
        /// The range's length.
        len: u64,
        /// The length of the segment's data.
        capacity: u64,
    },
    /// The bytes are not a channel's message, or the text is not a ticket.
    Malformed,
    /// A message refers to a segment that this end of the channel has not been given.
    UnknownSegment,
    /// The range was freed or reused after its last storage, as it can be once its ticket is redeemed.
    Released,
}

impl Error {
    /// Whether a non-blocking [`Channel`](super::Channel) was not ready, or its timeout passed.
    pub fn would_block(&self) -> bool {
        matches!(self, Self::Io { source, .. } if source.kind() == io::ErrorKind::WouldBlock)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            &Self::NoSpace { asked, available } => {
                let [asked, free] =
                    [asked, available].map(|it| it.try_into().unwrap_or(usize::MAX));
                let mut shortage = storage::OutOfMemory::new(Device::Host, asked);
                shortage.usage.free = Some(free);
                shortage.of(Memory::Shared).fmt(f)
            }
            Self::NotFound(path) => write!(
                f,
                "no segment at {path:?}: it is not made yet, or its holders and tickets are gone"
            ),
            Self::AlreadyExists(path) => {
                write!(f, "{path:?} is in use: open it, unlink it, or choose another name")
            }
            Self::Busy(path) => write!(f, "another process keeps {path:?} locked: try again later"),
            Self::InvalidName(name) => {
                write!(f, "{name:?} is not a name: use 1 to {MAX_NAME_LEN} of A-Z a-z 0-9 . _ -")
            }
            Self::NotShared => {
                f.write_str("the storage is not in a segment: copy it into a `Pool`")
            }
            Self::Unnamed => {
                f.write_str("the segment has no name: use a `Channel`, or a named pool")
            }
            Self::Named => {
                f.write_str("the segment is named: use a `Ticket`, or an anonymous pool")
            }
            Self::LapseTooLong(lapse) => {
                write!(f, "a ticket can last at most {MAX_LAPSE:?}, not {lapse:?}")
            }
            Self::Refused(refusal) => refusal.fmt(f),
            Self::Storage(error) => error.fmt(f),
            Self::Io { action, source } => write!(f, "could not {action}: {source}"),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Foreign => f.write_str("the file is not a tensalloc segment"),
            Self::Version { found } => write!(
                f,
                "the peer writes format {found}, which this tensalloc cannot read: upgrade it"
            ),
            Self::Truncated { expected, actual } => {
                write!(f, "the file has {actual} bytes, but should have {expected}")
            }
            Self::Unsealed => {
                f.write_str("the descriptor is not a writable memfd sealed against shrinking")
            }
            Self::OtherUser { uid } => write!(
                f,
                "the segment belongs to user {uid}: to share across users, set `Namespace::mode`"
            ),
            Self::OutOfBounds { offset, len, capacity } => {
                write!(f, "{len} bytes at offset {offset} do not fit a segment of {capacity}")
            }
            Self::Malformed => f.write_str("not a tensalloc message or ticket"),
            Self::UnknownSegment => f.write_str(
                "a message refers to a segment that never arrived: give each sender and receiver \
                 a channel of its own",
            ),
            Self::Released => f.write_str(
                "the storage has been dropped everywhere, and freed: issue a ticket for each \
                 receiver",
            ),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Storage(error) => error.source(),
            Self::Io { source, .. } => source.source(),
            _ => None,
        }
    }
}

impl std::error::Error for Refusal {}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<storage::Error> for Error {
    fn from(error: storage::Error) -> Self {
        Self::Storage(error)
    }
}

/// Says what a failed system call was for.
pub trait Context<T> {
    fn context(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|source| Error::Io { action, source: source.into() })
    }
}
