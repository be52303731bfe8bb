//! tensalloc's pool, with and without its waits between streams.

use tensalloc::cuda::Pool;
use tensalloc::storage::Error;

use crate::*;

const SIZE: usize = 64 * MIB;

/// Hands a pool's only block back and forth between two streams that get no work done. Returns how
/// many waits that took, and the violations.
fn hand_over(removed: Option<u64>) -> Result<(u64, Vec<Kind>), Error> {
    let sim = Sim::new(Config { capacity: SIZE as u64, ..manual() });
    let pool = Pool::new(0)?;
    let streams = [pool.stream()?, pool.stream()?];
    if let Some(nth) = removed {
        sim.fail(Failure::of("cuStreamWaitEvent").nth(nth).silently());
    }
    for stream in streams.iter().cycle().take(5) {
        drop(stream.builder().filled(SIZE, 1)?);
    }
    let waits = sim.calls("cuStreamWaitEvent");
    let violations = kinds(&sim);
    streams.iter().try_for_each(|stream| stream.synchronize())?;
    Ok((waits, violations))
}

#[test]
fn a_pool_with_any_one_wait_removed_is_caught() -> Result<(), Error> {
    assert_eq!(hand_over(None)?, (4, vec![]));
    for wait in 1..=4 {
        assert_eq!(hand_over(Some(wait))?.1, [Kind::Race], "without wait {wait}");
    }
    Ok(())
}
