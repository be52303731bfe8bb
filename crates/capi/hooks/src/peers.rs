//! Lets the GPUs in use reach each other's pools.
//!
//! PyTorch and CuPy enable peer access without telling their hooks, and by a call that does not cover
//! a pool's memory. So it is granted ahead, as each GPU is first used.

use std::sync::{Mutex, PoisonError};

use tensalloc::cuda::Pool;
use tensalloc::internal::cuda::{Latch, unless_forked};
use tensalloc::storage::Error;

/// Set for each ordinal once its grants are made. No global pool has a higher one.
static INTRODUCED: [Latch; 64] = [const { Latch::unset() }; 64];
/// Held through an introduction, so that of two GPUs that come at once, the later sees the other.
static TURN: Mutex<()> = Mutex::new(());

/// Grants access both ways between `pool`'s GPU and each that came before it.
#[inline]
pub fn introduce(pool: &Pool) -> Result<(), Error> {
    match INTRODUCED.get(usize::from(pool.ordinal())) {
        Some(introduced) if !introduced.is_set() => introduce_anew(pool, introduced),
        _ => Ok(()),
    }
}

#[cold]
fn introduce_anew(pool: &Pool, introduced: &Latch) -> Result<(), Error> {
    // In a forked child, a thread of the parent's may hold the lock.
    unless_forked()?;
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    if introduced.is_set() {
        return Ok(());
    }
    let earlier = INTRODUCED.iter().zip(0..).filter(|(other, _)| other.is_set());
    for other in earlier.filter_map(|(_, ordinal)| Pool::existing(ordinal)) {
        for (owner, peer) in [(pool, other), (other, pool)] {
            match owner.grant_access(peer.ordinal()) {
                // The frameworks copy through the host where two GPUs cannot be peers.
                Ok(()) | Err(Error::Unsupported(_)) => {}
                Err(error) => return Err(error),
            }
        }
    }
    introduced.set();
    Ok(())
}
