//! Learns from the counts of two `Arc`s that a stream will get no more work.

use crate::sync::{Acquire, fence};

/// Whether neither a handle nor cudarc can reach a stream. If so, the caller sees all the work that they queued.
///
/// Each closure reads an `Arc::strong_count`, which orders nothing. Each fence pairs with the Release by which
/// that `Arc`'s drop lowers its count.
pub fn is_retired(is_held: impl FnOnce() -> bool, is_lent: impl FnOnce() -> bool) -> bool {
    if is_held() {
        return false;
    }
    // The last handle may have lent the stream just before it was dropped.
    fence(Acquire);
    if is_lent() {
        return false;
    }
    fence(Acquire);
    true
}
