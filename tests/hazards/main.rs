//! Ways in which allocators have failed their users, each tried on tensalloc's public calls.
//!
//! Every scenario runs on the main thread of a process of its own, before anything else has
//! allocated, so it may read the resident set, set limits and break system calls. Scenarios assert
//! on bytes and counts, never on speed.
//!
//! ```text
//! cargo test --test hazards -- fork                       # those whose name holds "fork"
//! HAZARD=threads::frozen_thread_stalls_no_other BINARY    # one, in this process, for a debugger
//! cargo test --test hazards --features tensalloc-heap/posix-only   # on the back end of macOS
//! ```
//!
//! `HAZARDS_EMULATOR` names a program, such as `qemu-aarch64`, that starts each process. Scenarios
//! that measure the process are then left out, since they would measure the emulator.

#[cfg(target_os = "linux")]
mod scenarios;
#[cfg(target_os = "linux")]
mod support;

#[global_allocator]
static HEAP: tensalloc::Tensalloc = tensalloc::Tensalloc;

fn main() {
    #[cfg(target_os = "linux")]
    support::runner::run(scenarios::GROUPS);
}
