//! Lets the GPUs in use reach each other's pools.
//!
//! PyTorch and CuPy enable peer access without telling their hooks, and by a call that does not cover
//! a pool's memory. So it is granted ahead, as each GPU is first used.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use tensalloc::cuda::Pool;
use tensalloc::storage::Error;

/// A bit for each ordinal whose introduction has begun, and for each whose has ended. No machine
/// has an ordinal that lacks a bit.
static BEGUN: AtomicU64 = AtomicU64::new(0);
static ENDED: AtomicU64 = AtomicU64::new(0);

/// Grants access both ways between `pool`'s GPU and each that came before it.
#[inline]
pub fn introduce(pool: &Pool) -> Result<(), Error> {
    match 1_u64.checked_shl(pool.ordinal().into()) {
        // Acquire pairs with the Release below: the grants come before any use of a new block.
        Some(bit) if ENDED.load(Acquire) & bit == 0 => introduce_anew(pool, bit),
        _ => Ok(()),
    }
}

#[cold]
fn introduce_anew(pool: &Pool, bit: u64) -> Result<(), Error> {
    // Pairs with itself: of two GPUs that begin at once, the later sees the other, and its pool.
    // Two threads on one GPU both grant, which does no harm.
    let others = BEGUN.fetch_or(bit, AcqRel) & !bit;
    let ordinals = (0..u64::BITS as u16).filter(|ordinal| others >> ordinal & 1 != 0);
    for other in ordinals.filter_map(Pool::existing) {
        for (owner, peer) in [(pool, other), (other, pool)] {
            match owner.grant_access(peer.ordinal()) {
                // The frameworks copy through the host where two GPUs cannot be peers.
                Ok(()) | Err(Error::Unsupported(_)) => {}
                Err(error) => return Err(error),
            }
        }
    }
    ENDED.fetch_or(bit, Release);
    Ok(())
}
