//! The reclaimer starts inside `malloc`, whoever has called that.

use std::process::Command;

use crate::support::{Program, alone, as_glibc, compile_as, preloaded, stdout};

static PROGRAM: Program = Program::new("reclaimer.c");

#[test]
fn first_allocation_is_inside_pthread_create() {
    as_glibc(&PROGRAM, "first_allocation_is_inside_pthread_create");
}

#[test]
fn default_thread_attributes_send_it_no_signal() {
    as_glibc(&PROGRAM, "default_thread_attributes_send_it_no_signal");
}

#[test]
fn it_is_no_real_time_thread() {
    alone(&PROGRAM, "it_is_no_real_time_thread");
}

#[test]
fn it_starts_beside_huge_thread_locals() {
    let program = compile_as("huge_thread_locals", "reclaimer.c", ["-DHUGE_THREAD_LOCALS".into()]);
    stdout(preloaded(Command::new(program).arg("it_starts")));
}

#[test]
fn heap_grows_while_the_loader_extends_its_table() {
    let library = |name, flags: &[&str]| {
        let flags = ["-shared", "-fPIC"].iter().chain(flags).map(|&flag| flag.into());
        compile_as(name, "thread_local.c", flags)
    };
    // The heap may purge a little as it grows, so the path is far longer than the room that is left. Each part
    // is as long as an argument can be.
    let [x, y, z] = ["/x", "/y", "/z"].map(|dir| format!("-Wl,-rpath,{}", [dir; 40_000].join(":")));
    let mut command = PROGRAM.case("heap_grows_while_the_loader_extends_its_table");
    command.env("LIBRARY", library("thread_local", &[]));
    command.env("WITH_LONG_PATH", library("thread_local_long", &["-lm", &x, &y, &z]));
    // With huge pages the heap grows in steps that are too large to aim.
    stdout(preloaded(&mut command).env("TENSALLOC_HUGE_PAGES", "never"));
}
