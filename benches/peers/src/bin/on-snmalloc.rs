//! The workloads on snmalloc.

use workloads::program::{self, Subject};

#[global_allocator]
static ALLOC: snmalloc_rs::SnMalloc = snmalloc_rs::SnMalloc;

struct Snmalloc;

impl Subject for Snmalloc {
    fn describe(&self) -> String {
        "snmalloc".into()
    }
}

fn main() -> std::process::ExitCode {
    program::main(&Snmalloc)
}
