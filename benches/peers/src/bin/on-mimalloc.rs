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
        format!("mimalloc {}, purge_delay {delay}", peers::mimalloc_version(version))
    }

    fn collect(&self) {
        // SAFETY: the call has no precondition.
        unsafe { sys::mi_collect(true) }
    }
}

fn main() -> std::process::ExitCode {
    program::main(&Mimalloc)
}
