//! The workloads on mimalloc.

use mimalloc::sys;
use workloads::program::{self, Subject};

#[global_allocator]
static ALLOC: mimalloc::MiMalloc = mimalloc::MiMalloc;

struct Mimalloc;

impl Subject for Mimalloc {
    fn describe(&self) -> String {
        // SAFETY: neither call has a precondition.
        let (version, delay) = unsafe {
            let delay = sys::mi_option_get(sys::mi_option_purge_delay);
            (sys::mi_version(), delay)
        };
        let (major, minor, patch) = (version / 10_000, version / 100 % 100, version % 100);
        format!("mimalloc {major}.{minor}.{patch}, purge_delay {delay}")
    }

    fn collect(&self) {
        // SAFETY: the call has no precondition.
        unsafe { sys::mi_collect(true) }
    }
}

fn main() -> std::process::ExitCode {
    program::main(&Mimalloc)
}
