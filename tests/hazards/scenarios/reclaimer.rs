//! A program cannot tell that the reclaimer is there.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Barrier;
use std::time::Duration;
use std::{mem, ptr, thread};

use tensalloc::internal::global::Absence;

use crate::support::block::{self, Block, LARGE_HEAP};
use crate::support::chain::Chain;
use crate::support::process::{self, BareThread, Fork, check};
use crate::support::runner::{Scenario, scenario};
use crate::support::{KIB, MIB, assert_at_least, assert_shrinks_to, measure};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(daemon_frees_tensors_and_waits = || daemon_frees(block::large_heap())),
    scenario!(daemon_frees_small_blocks_and_waits = || daemon_frees(Chain::fill(LARGE_HEAP, 200))),
    scenario!(parent_frees_forks_and_waits),
    scenario!(frequent_forks_do_not_keep_memory_from_returning),
    scenario!(starts_while_the_loader_is_locked).linux_only(),
    scenario!(libc_stays_single_threaded).linux_only(),
    scenario!(one_thread_on_both_sides_of_a_fork).linux_only(),
    scenario!(fork_among_threads_keeps_memory_warm),
    scenario!(survives_overlapping_calls_that_end_it).linux_only(),
    scenario!(raw_clone_with_the_parents_id_does_not_wait_for_it).linux_only(),
    scenario!(raw_clone_frees_and_waits).linux_only(),
    scenario!(unshare_finds_one_thread).linux_only(),
    scenario!(not_confined_to_a_pinned_threads_cpu).linux_only(),
    scenario!(process_ends_with_its_last_thread).linux_only(),
];

fn daemon_frees(start_up_data: impl Sized) {
    Fork::run(|| {
        drop(start_up_data);
        assert_shrinks_to(32 * MIB);
        0
    })
    .join();
}

fn parent_frees_forks_and_waits() {
    drop(block::large_heap());
    Fork::run(|| 0).join();
    assert_shrinks_to(32 * MIB);
}

/// Each fork ends the reclaimer, and the next one must know how long the program has been idle.
fn frequent_forks_do_not_keep_memory_from_returning() {
    BareThread::spawn(|| {
        loop {
            thread::sleep(Duration::from_secs(2));
            Fork::run(|| 0).join();
        }
    });
    drop(block::large_heap());
    assert_shrinks_to(32 * MIB);
}

/// One thread walks the loaded modules, and another waits for it inside `dlopen`.
fn starts_while_the_loader_is_locked() {
    static WALKING: Barrier = Barrier::new(2);
    unsafe extern "C" fn visit(_: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        WALKING.wait();
        thread::sleep(Duration::from_millis(300));
        let _large = Block::written(32 * MIB);
        assert_eq!(measure::threads(), 3, "the reclaimer did not start");
        1
    }
    let loader = thread::spawn(|| {
        WALKING.wait();
        // SAFETY: the library is libc's own, and this program has not loaded it.
        assert!(!unsafe { libc::dlopen(c"libresolv.so.2".as_ptr(), libc::RTLD_NOW) }.is_null());
    });
    // SAFETY: `visit` ignores its arguments.
    unsafe { libc::dl_iterate_phdr(Some(visit), ptr::null_mut()) };
    loader.join().unwrap();
}

/// While this flag is set, stdio takes no locks, and `setuid` signals no other thread.
fn libc_stays_single_threaded() {
    unsafe extern "C" {
        static __libc_single_threaded: c_char;
    }
    let _large = Block::written(32 * MIB);
    assert_eq!(measure::threads(), 2);
    // SAFETY: only this thread could write it.
    assert_ne!(unsafe { (&raw const __libc_single_threaded).read_volatile() }, 0);
}

/// Python counts threads just after a fork, and warns of more than one. Counting allocates.
fn one_thread_on_both_sides_of_a_fork() {
    let _live = Block::written(32 * MIB);
    let count = || {
        drop([100, 4 * KIB, 32 * KIB].map(Block::written));
        measure::threads()
    };
    for _ in 0..50 {
        drop(Block::written(4 * MIB));
        assert_eq!(measure::threads(), 2, "the reclaimer did not come back");
        let child = Fork::run(|| u8::from(count() != 1));
        assert_eq!(count(), 1);
        child.join();
    }
}

fn fork_among_threads_keeps_memory_warm() {
    BareThread::spawn(|| process::sleep_for_good());
    drop(block::large_heap());
    Fork::run(|| 0).join();
    assert_at_least("cached after the fork", tensalloc::stats().cached, LARGE_HEAP / 2);
    assert_eq!(measure::threads(), 3);
}

fn survives_overlapping_calls_that_end_it() {
    BareThread::spawn(|| process::sleep_for_good());
    let _live = Block::written(32 * MIB);
    let (first, second) = (Absence::begin(), Absence::begin());
    drop(first);
    assert_eq!(measure::threads(), 2);
    drop(second);
    assert_eq!(measure::threads(), 3);
}

fn raw_clone_frees_and_waits() {
    let blocks = block::large_heap();
    let mut status = -1;
    // SAFETY: the program has one thread, so the child may do anything.
    unsafe {
        if libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0usize, 0usize, 0usize, 0usize) == 0 {
            drop(blocks);
            assert_shrinks_to(48 * MIB);
            libc::_exit(0);
        }
        libc::wait(&mut status);
    }
    assert_eq!(status, 0);
}

/// The first process of a container starts a nested one, as sandboxing tools do.
fn raw_clone_with_the_parents_id_does_not_wait_for_it() {
    // SAFETY: the calls take integers, and the raw clone's child makes only system calls.
    unsafe {
        if libc::unshare(libc::CLONE_NEWPID) != 0 {
            return eprintln!("left out: the scenario needs a namespace");
        }
        Fork::run(|| {
            let _live = Block::written(32 * MIB);
            let flags = libc::CLONE_NEWPID | libc::SIGCHLD;
            if libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) == 0 {
                libc::_exit(libc::setgid(libc::getgid()));
            }
            let mut status = -1;
            libc::wait(&mut status);
            u8::from(status != 0)
        })
        .join();
    }
}

/// Unsharing the address space needs no privilege, and fails if another thread exists.
fn unshare_finds_one_thread() {
    let _live = Block::written(32 * MIB);
    for _ in 0..50 {
        drop(Block::written(4 * MIB));
        assert_eq!(measure::threads(), 2);
        // SAFETY: with one thread the call changes nothing.
        check(unsafe { libc::unshare(libc::CLONE_VM) });
    }
}

fn cpus_of(thread: libc::pid_t) -> c_int {
    // SAFETY: the set is plain integers, and is writable.
    unsafe {
        let mut cpus = mem::zeroed();
        check(libc::sched_getaffinity(thread, size_of_val(&cpus), &mut cpus));
        libc::CPU_COUNT(&cpus)
    }
}

pub fn not_confined_to_a_pinned_threads_cpu() {
    let all = cpus_of(0);
    // SAFETY: the set is plain integers.
    unsafe {
        let mut one = mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut one);
        check(libc::sched_setaffinity(0, size_of_val(&one), &one));
    }
    let _large = Block::written(32 * MIB);
    assert_eq!(process::other_threads().into_iter().map(cpus_of).collect::<Vec<_>>(), [all]);
}

/// The thread leaves by the system call, so libc does not end the process for it.
fn process_ends_with_its_last_thread() {
    Fork::run(|| {
        let _large = Block::written(32 * MIB);
        // SAFETY: nothing else uses this thread's stack.
        unsafe { libc::syscall(libc::SYS_exit, 0) as u8 }
    })
    .join();
}
