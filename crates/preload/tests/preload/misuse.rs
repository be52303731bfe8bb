//! A pointer that is not a live block ends the process, with a message that names it.

use std::os::unix::process::ExitStatusExt;

use crate::support::{Program, preloaded};

static PROGRAM: Program = Program::new("misuse.c");

const SMALL: [usize; 4] = [1, 48, 1000, 16 << 10];
const LARGE: [usize; 3] = [20 << 10, 1 << 20, 100 << 20];

/// Runs `case` at each size, on a thread whose bins are still closed and on one where they are open.
#[track_caller]
fn assert_refused(case: &str, sizes: &[usize], expected: &str) {
    for (size, warm_up) in sizes.iter().flat_map(|size| [(size, 0), (size, 100)]) {
        let mut command = PROGRAM.case(case);
        command.env("SIZE", size.to_string()).env("WARM_UP", warm_up.to_string());
        let output = preloaded(&mut command).output().unwrap();
        let (address, message) =
            (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        assert!(
            output.status.signal() == Some(libc::SIGABRT)
                && message.starts_with("tensalloc: ")
                && message.contains(expected)
                && message.ends_with(&format!("(address {address})\n")),
            "{command:?}: {}, for {address}: {message}",
            output.status
        );
    }
}

#[test]
fn foreign_pointers() {
    for case in ["free_stack", "free_static", "free_mapping", "free_wild", "realloc_stack"] {
        assert_refused(case, &[48], "it was not allocated by tensalloc");
    }
}

#[test]
fn a_pending_cancellation_does_not_swallow_the_report() {
    assert_refused("free_while_cancelled", &[48], "it was not allocated by tensalloc");
}

#[test]
fn pointers_into_a_block() {
    assert_refused("free_inside", &SMALL, "not the start of a block");
    assert_refused("free_inside", &LARGE, "not the start of a block");
    assert_refused("free_a_page_inside", &LARGE, "not the start of one");
}

#[test]
fn double_frees() {
    for case in
        ["free_twice", "free_twice_around_others", "free_twice_far_apart", "free_after_owner_exits"]
    {
        assert_refused(case, &SMALL, "freed twice");
        assert_refused(case, &LARGE[..2], "freed twice");
    }
}

#[test]
fn resizing_a_freed_block() {
    assert_refused("realloc_freed", &SMALL, "resized after it was freed");
    assert_refused("realloc_freed", &LARGE, "freed twice");
}
