//! What the scenarios are made of.

pub mod block;
pub mod chain;
pub mod churn;
pub mod kernel;
pub mod measure;
pub mod process;
pub mod runner;
pub mod seccomp;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// The smallest kernel page. One write in this many bytes makes a whole block resident.
pub const PAGE: usize = 4 * KIB;

/// Asserts that an amount of memory is under its bound, and reports both in MiB.
#[track_caller]
pub fn assert_under(what: &str, bytes: usize, bound: usize) {
    assert!(bytes < bound, "{what}: {:.2} MiB, not under {:.2} MiB", mib(bytes), mib(bound));
}

/// Asserts that an amount of memory reaches its bound, and reports both in MiB.
#[track_caller]
pub fn assert_at_least(what: &str, bytes: usize, bound: usize) {
    assert!(bytes >= bound, "{what}: {:.2} MiB, less than {:.2} MiB", mib(bytes), mib(bound));
}

/// Asserts that an amount of memory is within `slack` of what it should be.
#[track_caller]
pub fn assert_near(what: &str, bytes: usize, expected: usize, slack: usize) {
    assert_at_least(what, bytes, expected.saturating_sub(slack));
    assert_under(what, bytes, expected + slack);
}

/// Asserts that the process, making no further call, is under `bound` within ten seconds.
#[track_caller]
pub fn assert_shrinks_to(bound: usize) {
    process::idle_until(10, || measure::resident() < bound);
    assert_under("resident after ten idle seconds", measure::resident(), bound);
}

fn mib(bytes: usize) -> f64 {
    bytes as f64 / MIB as f64
}
