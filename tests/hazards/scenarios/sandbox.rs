//! System-call filters, as systemd and Docker install them.

use syscalls::Sysno;

use super::platforms::use_every_mechanism;
use crate::support::block::{self, Block, Touch};
use crate::support::chain::Chain;
use crate::support::process::{self, BareThread, Fork, Limit, check};
use crate::support::runner::{Scenario, scenario};
use crate::support::seccomp::{filter, refusal};
use crate::support::{GIB, MIB, assert_shrinks_to, assert_under, measure};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(hardened_service_is_not_killed).holds(GIB),
    scenario!(pinned_thread_of_a_service_is_not_killed).linux_only(),
    scenario!(dense_program_that_cannot_open_files).linux_only().holds(GIB),
    scenario!(sparse_program_that_cannot_open_files),
];

const ALLOWED: &str = include_str!("../../fixtures/sandbox-calls.txt");

/// Has any call that is not on the list kill the process, and if `hardened` those marked `~` too.
fn enter_service(hardened: bool) {
    let names =
        ALLOWED.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace);
    let names = names.map(|name| if hardened { name } else { name.trim_start_matches('~') });
    // Some names exist only on other processors. libc's own `pthread_create` tries `clone3` first.
    let calls = names.filter_map(|name| name.parse().ok()).chain([Sysno::clone3]);
    filter(calls, libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_KILL_PROCESS);
    filter([Sysno::clone3].into_iter(), refusal(libc::ENOSYS), libc::SECCOMP_RET_ALLOW);
}

fn hardened_service_is_not_killed() {
    enter_service(true);
    use_every_mechanism();
    for _ in 0..3 {
        BareThread::spawn(|| drop(Chain::fill(16 * MIB, 100))).join();
    }
    Fork::run(|| {
        process::set_limit(Limit::AddressSpace, measure::addresses() + GIB).unwrap();
        use_every_mechanism();
        Block::written(100 * MIB).resize(200 * MIB);
        0
    })
    .join();
    drop(block::large_heap());
    assert_shrinks_to(32 * MIB);
}

fn pinned_thread_of_a_service_is_not_killed() {
    enter_service(false);
    super::reclaimer::not_confined_to_a_pinned_threads_cpu();
}

/// The heap learns what a program writes from a file in `/proc`.
fn without_files(work: impl FnOnce()) {
    let work = || {
        filter([Sysno::openat].into_iter(), refusal(libc::EPERM), libc::SECCOMP_RET_ALLOW);
        work();
        0
    };
    Fork::run(work).join();
}

/// The most that any child has had resident.
fn childs_peak() -> usize {
    // SAFETY: `rusage` is plain integers, and is writable.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        check(libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage));
        usage.ru_maxrss as usize * 1024
    }
}

/// A heap that took the refusals for untouched pages would stop moving them.
fn dense_program_that_cannot_open_files() {
    without_files(|| {
        let _kept = block::heap_with_holes(512 * MIB);
        let _over_the_holes = block::written(240 * MIB, 20 * MIB);
    });
    assert_under("peak", childs_peak(), 600 * MIB);
}

/// A heap that took them for written pages would give every block huge ones.
fn sparse_program_that_cannot_open_files() {
    without_files(|| drop([(); 400].map(|()| Block::new(8 * MIB, Touch::Ends))));
    assert_under("peak", childs_peak(), 80 * MIB);
}
