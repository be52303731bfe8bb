//! What one reference adds to a count that processes share.

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

use super::error::{Context, Error};

/// A reference in transit has a random weight, and a count is a wrapping sum of weights.
///
/// Queues lose messages and deliver them twice. Had each a weight of one, a copy would cancel some
/// other reference, whose memory would then be freed. As it is, a weight that is taken off twice or
/// never only keeps the sum from reaching zero, but for a chance of one in 2^63.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Weight(pub u64);

impl Weight {
    /// The weight of a storage in a process, which is dropped once.
    pub const HOLDER: Self = Self(1);

    /// A new weight. It is odd, so no multiple of it wraps round to zero.
    pub fn draw() -> Result<Self, Error> {
        random().map(|bits| Self(bits | 1))
    }
}

/// From the kernel each time, since a forked child would repeat its parent's generator.
pub fn random() -> Result<u64, Error> {
    let mut bytes = [0; 8];
    retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .context("draw a random number")?;
    Ok(u64::from_ne_bytes(bytes))
}
