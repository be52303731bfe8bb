//! Turns Ctrl-C into a request to stop.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::low_level;

/// Signals closer together than this are one request: `timeout`, for one, sends each twice.
const GRACE_MILLIS: u64 = 500;

const NEVER: u64 = u64::MAX;

/// When the first signal came, in milliseconds after [`catch`]. Relaxed: it publishes nothing.
static FIRST: AtomicU64 = AtomicU64::new(NEVER);

/// Returns a test for whether Ctrl-C or SIGTERM has come. A later one ends the process.
pub fn catch() -> io::Result<impl Fn() -> bool> {
    let started = Instant::now();
    for signal in [SIGINT, SIGTERM] {
        let handler = move || {
            let now = started.elapsed().as_millis() as u64;
            if now.saturating_sub(FIRST.fetch_min(now, Relaxed)) > GRACE_MILLIS {
                let _ = low_level::emulate_default_handler(signal);
            }
        };
        // SAFETY: reading the clock, an atomic and raising a signal are all allowed in a handler.
        unsafe { low_level::register(signal, handler) }?;
    }
    Ok(|| FIRST.load(Relaxed) != NEVER)
}
