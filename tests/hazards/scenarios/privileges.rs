//! The reclaimer keeps no privilege that the program has dropped. Most of these need root.

use std::fs;

use crate::support::block::{self, Block};
use crate::support::process::{self, check, idle_until};
use crate::support::runner::{Scenario, scenario};
use crate::support::{MIB, assert_shrinks_to, measure};

const NOBODY: u32 = 65534;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(dropped_through_libc_at_once).linux_only(),
    scenario!(dropped_by_raw_system_calls).linux_only(),
    scenario!(dropped_where_there_is_no_proc).linux_only(),
    scenario!(capability_kept_across_setuid_still_serves).linux_only(),
    scenario!(signal_to_every_thread_ends_it).linux_only(),
    scenario!(memory_freed_before_the_drop_returns),
];

/// The lines of a thread's status that say what it may do, unless it has exited.
fn privileges_of(thread: &str) -> Option<Vec<String>> {
    let status = fs::read_to_string(format!("/proc/self/task/{thread}/status")).ok()?;
    let keys = ["Uid", "Gid", "Groups", "Cap", "NoNewPrivs"];
    let is_privilege = |line: &&str| keys.iter().any(|key| line.starts_with(key));
    Some(status.lines().filter(is_privilege).map(String::from).collect())
}

fn all_threads_are_alike() -> bool {
    let own = privileges_of(&std::process::id().to_string()).unwrap();
    let others = process::other_threads().into_iter();
    others.filter_map(|id| privileges_of(&id.to_string())).all(|other| other == own)
}

/// Makes each change with the reclaimer running, and gives it `seconds` to follow.
fn drop_in_turn(changes: &[fn() -> libc::c_long], seconds: u32) {
    let _live = Block::written(32 * MIB);
    for (nth, change) in changes.iter().enumerate() {
        drop(Block::written(4 * MIB));
        assert_eq!(measure::threads(), 2, "no reclaimer before change {nth}");
        assert_eq!(change(), 0, "change {nth} failed");
        assert!(idle_until(seconds, all_threads_are_alike), "change {nth} left a thread out");
    }
}

fn dropped_through_libc_at_once() {
    // SAFETY: each call takes integers, or the one group.
    let changes: [fn() -> libc::c_long; 6] = unsafe {
        [
            || libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize).into(),
            || libc::prctl(libc::PR_CAPBSET_DROP, 0usize, 0usize, 0usize, 0usize).into(),
            || libc::setgroups(1, &NOBODY).into(),
            || libc::setgid(NOBODY).into(),
            || libc::setresuid(1, 0, 1).into(),
            || libc::setuid(NOBODY).into(),
        ]
    };
    drop_in_turn(if process::is_root() { &changes } else { &changes[..1] }, 0);
}

fn dropped_by_raw_system_calls() {
    // SAFETY: each call takes integers, or the one group.
    let changes: [fn() -> libc::c_long; 4] = unsafe {
        [
            || {
                libc::syscall(
                    libc::SYS_prctl,
                    libc::PR_SET_NO_NEW_PRIVS,
                    1usize,
                    0usize,
                    0usize,
                    0usize,
                )
            },
            || libc::syscall(libc::SYS_setgroups, 1, &NOBODY),
            || libc::syscall(libc::SYS_setgid, NOBODY),
            || libc::syscall(libc::SYS_setuid, NOBODY),
        ]
    };
    drop_in_turn(if process::is_root() { &changes } else { &changes[..1] }, 5);
}

fn dropped_where_there_is_no_proc() {
    if !process::is_root() {
        return;
    }
    let tasks = fs::File::open("/proc/self/task").unwrap();
    let threads = || std::os::unix::fs::MetadataExt::nlink(&tasks.metadata().unwrap()) - 2;
    std::os::unix::fs::chroot(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let _live = Block::written(32 * MIB);
    assert!(!idle_until(1, || threads() != 2), "the reclaimer did not stay");
    // SAFETY: the call takes an integer.
    assert_eq!(unsafe { libc::syscall(libc::SYS_setuid, NOBODY) }, 0);
    assert!(idle_until(5, || threads() == 1), "the reclaimer is still root");
}

/// glibc aborts if `setgid` succeeds on one of its threads and fails on another.
fn capability_kept_across_setuid_still_serves() {
    const CAP_SETGID: u32 = 1 << 6;
    if !process::is_root() {
        return;
    }
    let _live = Block::written(32 * MIB);
    let (header, sets) = ([0x2008_0522_u32, 0], [[CAP_SETGID, CAP_SETGID, 0], [0; 3]]);
    // SAFETY: the calls take integers, or the header and sets of this version.
    unsafe {
        check(libc::prctl(libc::PR_SET_KEEPCAPS, 1usize, 0usize, 0usize, 0usize));
        check(libc::setuid(NOBODY));
        drop(Block::written(4 * MIB));
        assert_eq!(libc::syscall(libc::SYS_capset, &header, &sets), 0);
        check(libc::setgid(NOBODY));
    }
}

/// libpsx waits until each thread has answered its signal or exited.
fn signal_to_every_thread_ends_it() {
    let _live = Block::written(32 * MIB);
    let [reclaimer] = process::other_threads()[..] else { panic!("there is no reclaimer") };
    // SAFETY: the calls take integers.
    let sent = unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), reclaimer, libc::SIGSYS) };
    assert_eq!(sent, 0);
    assert!(idle_until(5, || measure::threads() == 1));
}

fn memory_freed_before_the_drop_returns() {
    if process::is_root() {
        drop(block::large_heap());
        // SAFETY: the call takes an integer.
        check(unsafe { libc::setuid(NOBODY) });
        assert_shrinks_to(32 * MIB);
    }
}
