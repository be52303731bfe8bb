//! Why an arena refused a plan, or one of its buffers.

use core::fmt;

use crate::storage;

/// Why a [`Lease`](super::Lease), or a buffer of one, was refused.
#[derive(Debug)]
#[non_exhaustive]
pub enum LeaseError {
    /// The plan was made for another problem.
    WrongPlan,
    /// The problem has no buffer with this index.
    NoSuchBuffer {
        /// The index that was asked for.
        index: usize,
        /// How many buffers there are.
        buffers: usize,
    },
    /// A live storage, of this lease or an earlier one, has some of this buffer's bytes.
    Occupied(usize),
    /// The storage to be overwritten does not hold all of this buffer's bytes.
    NotInside(usize),
    /// Allocating, filling or sharing failed.
    Storage(storage::Error),
}

impl fmt::Display for LeaseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WrongPlan => f.write_str("the plan is for another problem: plan this one"),
            Self::NoSuchBuffer { index, buffers } => {
                write!(f, "there is no buffer {index} among the problem's {buffers}")
            }
            Self::Occupied(index) => write!(
                f,
                "a live storage has bytes of buffer {index}: drop each storage when its lifetime in \
                 the plan ends, and copy out those that must last longer"
            ),
            Self::NotInside(index) => write!(
                f,
                "buffer {index} does not lie inside this storage: pass the storage of the buffer \
                 that it overwrites"
            ),
            Self::Storage(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for LeaseError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Storage(error) => error.source(),
            _ => None,
        }
    }
}

impl From<storage::Error> for LeaseError {
    fn from(error: storage::Error) -> Self {
        Self::Storage(error)
    }
}
