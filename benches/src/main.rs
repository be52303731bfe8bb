//! The workloads on tensalloc.

use workloads::program::{self, Subject};

#[global_allocator]
static ALLOC: tensalloc::Tensalloc = tensalloc::Tensalloc;

struct Tensalloc;

impl Subject for Tensalloc {
    fn describe(&self) -> String {
        match ALLOC.usable_size(&*Box::new(0)) {
            Some(_) => "tensalloc".into(),
            None => "tensalloc's fallback to System".into(),
        }
    }
}

fn main() -> std::process::ExitCode {
    program::main(&Tensalloc)
}
