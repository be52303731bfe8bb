//! Turns Ctrl-C into a request to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{io, thread};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// Signals closer together than this are one request: `timeout`, for one, sends each twice.
const GRACE: Duration = Duration::from_millis(500);

/// Returns a test for whether Ctrl-C or SIGTERM has come. A later one ends the process.
pub fn catch() -> io::Result<impl Fn() -> bool> {
    let (asked, insisted) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(false)));
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, insisted.clone())?;
        flag::register(signal, asked.clone())?;
    }
    // Relaxed: the flags publish nothing.
    let is_asked = move || asked.load(Ordering::Relaxed);
    let has_come = is_asked.clone();
    thread::Builder::new().spawn(move || {
        while !has_come() {
            thread::sleep(GRACE / 5);
        }
        thread::sleep(GRACE);
        insisted.store(true, Ordering::Relaxed);
    })?;
    Ok(is_asked)
}
