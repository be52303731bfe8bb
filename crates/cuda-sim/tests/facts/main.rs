//! Asks the simulator what a real card was asked, and compares the answers with `h100.txt`.
//!
//! Each section runs in a process of its own, because some are about start, fork and exit.

#[cfg(target_os = "linux")]
#[macro_use]
#[path = "../support/mod.rs"]
mod support;
#[cfg(target_os = "linux")]
mod questions;

fn main() {
    #[cfg(target_os = "linux")]
    questions::main();
}
