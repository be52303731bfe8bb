//! Why there is no plan.

use std::{fmt, io};

use super::Problem;

/// Why buffers cannot be planned, or offsets are not a plan. Buffers are named by their index.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PlanError {
    /// There are more than [`Problem::MAX_BUFFERS`].
    TooManyBuffers,
    /// Something is wrong with one buffer, or with its offset.
    Buffer {
        /// Which one.
        index: usize,
        /// What is wrong.
        flaw: Flaw,
    },
    /// These two buffers share memory while both are live.
    Overlap(usize, usize),
    /// The offsets are not one for each buffer.
    OffsetCount {
        /// How many buffers there are.
        buffers: usize,
        /// How many offsets were given.
        offsets: usize,
    },
    /// The system refused the search its threads.
    NoThreads(io::ErrorKind),
}

/// What is wrong with a buffer, or with its offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flaw {
    /// Its `upper` is not above its `lower`.
    NeverLive,
    /// Its alignment is 0.
    ZeroAlignment,
    /// Its size and padding, or its alignment, are over [`Problem::MAX_BYTES`].
    TooLarge,
    /// With the buffers that are live beside it, it takes the block over [`Problem::MAX_BYTES`].
    TotalOverflow,
    /// The buffer that it overwrites does not exist.
    OverwritesNothing,
    /// It does not start as the buffer that it overwrites ends.
    OverwriteMistimed,
    /// It does not fit inside the buffer that it overwrites.
    OverwriteSticksOut,
    /// Another buffer overwrites the same one.
    OverwriteTaken,
    /// Its offset is not a multiple of its alignment. For an overwrite, that is also asked of its
    /// distance from the first buffer of its chain.
    Misaligned,
    /// Its offset is not where it was to be in the buffer that it overwrites.
    NotInPlace,
}

impl Flaw {
    pub(super) fn of(self, index: usize) -> PlanError {
        PlanError::Buffer { index, flaw: self }
    }
}

impl fmt::Display for PlanError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooManyBuffers => write!(
                f,
                "there are more than {} buffers, which is the limit: plan fewer steps at once",
                Problem::MAX_BUFFERS
            ),
            Self::Buffer { index, flaw } => write!(f, "buffer {index}: {flaw}"),
            Self::Overlap(first, second) => {
                write!(f, "buffers {first} and {second} share memory while both are live")
            }
            Self::OffsetCount { buffers, offsets } => {
                write!(f, "there are {offsets} offsets for {buffers} buffers")
            }
            Self::NoThreads(cause) => write!(
                f,
                "cannot start the threads of the search ({cause}): set RAYON_NUM_THREADS lower"
            ),
        }
    }
}

impl std::error::Error for PlanError {}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let most = Problem::MAX_BYTES;
        f.write_str(match self {
            Self::TooLarge => {
                return write!(f, "its size or alignment overflows: the most is {most} bytes");
            }
            Self::TotalOverflow => {
                return write!(f, "with it the total overflows: the most is {most} bytes");
            }
            Self::NeverLive => {
                "upper must be above lower: a buffer is live from lower up to, but not including, \
                 upper"
            }
            Self::ZeroAlignment => "its alignment is 0: use 1 for none",
            Self::OverwritesNothing => "the buffer that it overwrites does not exist",
            Self::OverwriteMistimed => {
                "it must start as the buffer that it overwrites ends: at that one's upper or one \
                 before, and after its lower"
            }
            Self::OverwriteSticksOut => "it does not fit inside the buffer that it overwrites",
            Self::OverwriteTaken => "another buffer already overwrites the same one",
            Self::Misaligned => "its offset is not a multiple of its alignment",
            Self::NotInPlace => "it is not at its place in the buffer that it overwrites",
        })
    }
}
