//! A wrong free through a layout ends the program when its block reaches its span.

use std::alloc::Layout;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;

use tensalloc::internal::heap::{Heap, Kernel};

use crate::support::block::layout;
use crate::support::process::Fork;
use crate::support::runner::{Scenario, scenario};

pub const SCENARIOS: &[Scenario] =
    &[scenario!(a_second_free_is_reported), scenario!(a_free_with_another_size_is_reported)];

/// Makes blocks of 48 bytes with no cache, and frees the last of them with each of `layouts`.
fn assert_aborts(layouts: &[Layout], words: &str) {
    let heap = Box::new(Heap::new(Kernel));
    let blocks = [(); 70].map(|()| heap.alloc(None, layout(48, 16), false).unwrap());
    let (reader, writer) = io::pipe().unwrap();
    let child = Fork::run(|| {
        // SAFETY: the descriptor is open. The frees are wrong, which the heap finds before any harm.
        unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0usize);
            libc::dup2(writer.as_raw_fd(), libc::STDERR_FILENO);
            layouts.iter().for_each(|&layout| heap.free(None, blocks[69], layout));
        }
        0
    });
    drop(writer);
    let report = io::read_to_string(reader).unwrap();
    assert_eq!(child.wait().signal(), Some(libc::SIGABRT));
    assert!(report.contains(&format!("{words} (address {:#x})", blocks[69])), "{report}");
}

fn a_second_free_is_reported() {
    assert_aborts(&[layout(48, 16); 2], "freed twice");
}

fn a_free_with_another_size_is_reported() {
    assert_aborts(&[layout(96, 16)], "not with its own size");
}
