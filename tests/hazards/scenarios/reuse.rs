//! Warm pages are used again, without a fault or a copy.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{mem, ptr, thread};

use crate::support::block::{self, Block, LARGE_HEAP, Touch};
use crate::support::process::{check, idle_until, sleep_for_good};
use crate::support::runner::{Scenario, scenario};
use crate::support::{GIB, MIB, PAGE, assert_at_least, assert_under, measure, seccomp};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(loop_at_800_kb_never_enters_the_kernel = || steady_loop(800_000)),
    scenario!(loop_at_8_mib_never_enters_the_kernel = || steady_loop(8 * MIB)),
    scenario!(loop_at_33_mib_never_enters_the_kernel = || steady_loop(33 * MIB)),
    scenario!(loop_at_64_mib_never_enters_the_kernel = || steady_loop(64 * MIB)),
    scenario!(loop_at_256_mib_never_enters_the_kernel = || steady_loop(256 * MIB)),
    scenario!(doubling_a_vec_copies_nothing = double_in_turn::<1>).holds(2 * GIB + 256 * MIB),
    scenario!(doubling_two_vecs_in_turn_copies_nothing = double_in_turn::<2>)
        .linux_only()
        .holds(2 * GIB + 256 * MIB),
    scenario!(warm_pages_serve_another_thread_at_another_size),
    scenario!(scattered_warm_pages_move_under_a_new_block).linux_only(),
];

/// The number of the first system call that was trapped, plus one.
static TRAPPED: AtomicUsize = AtomicUsize::new(0);

fn steady_loop(size: usize) {
    const RUNNING: usize = usize::MAX;
    static FAULTS: AtomicUsize = AtomicUsize::new(RUNNING);
    thread::spawn(move || {
        let rounds = |count| (0..count).for_each(|_| drop(Block::written(size)));
        // Made first, because a new span may be given the loop's idle pages.
        let filter = system_call_filter();
        rounds(20);
        trap_system_calls(filter);
        let before = measure::faults();
        rounds((4 * GIB / size).min(500));
        // Pairs with the loads below, and publishes `TRAPPED`.
        FAULTS.store(measure::faults() - before, Ordering::Release);
        // Exiting would take system calls.
        sleep_for_good();
    });
    let trapped = || TRAPPED.load(Ordering::Relaxed).checked_sub(1);
    idle_until(200, || FAULTS.load(Ordering::Acquire) != RUNNING || trapped().is_some());
    assert_eq!(trapped(), None, "the number of a system call after warm-up");
    assert_eq!(FAULTS.load(Ordering::Acquire), 0, "faults after warm-up");
}

/// Traps any system call but the test's own and those of the vDSO.
fn system_call_filter() -> &'static mut [libc::sock_filter] {
    let instruction = |code: u32, skip_unless_equal, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_unless_equal,
        k,
    };
    let allow = |number: libc::c_long| {
        [
            instruction(libc::BPF_JMP | libc::BPF_JEQ, 1, number as u32),
            instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        ]
    };
    let allowed = [
        libc::SYS_getrusage,
        libc::SYS_clock_nanosleep,
        libc::SYS_nanosleep,
        libc::SYS_restart_syscall,
        libc::SYS_clock_gettime,
        libc::SYS_getcpu,
    ];
    let mut filter = vec![instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    filter.extend(allowed.into_iter().flat_map(allow));
    filter.push(instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_TRAP));
    filter.leak()
}

/// From now on, this thread stops at any system call that `filter` traps.
fn trap_system_calls(filter: &mut [libc::sock_filter]) {
    /// The start of a `siginfo_t` for `SIGSYS`.
    #[repr(C)]
    struct Trap {
        _header: [libc::c_int; 3],
        _address: *const u8,
        number: libc::c_int,
    }
    extern "C" fn record(_signal: libc::c_int, trap: &Trap, _context: *mut u8) {
        TRAPPED.store(trap.number as usize + 1, Ordering::Relaxed);
        sleep_for_good();
    }
    // SAFETY: the handler has the type that `SA_SIGINFO` asks for.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (record as *const () as usize, libc::SA_SIGINFO);
        check(libc::sigaction(libc::SIGSYS, &action, ptr::null_mut()));
    }
    seccomp::install(filter);
}

/// Doubles vectors until they hold 2 GiB together. A copy would show in the peak, because both the
/// old block and the new would be resident before the vector has filled its new half.
fn double_in_turn<const VECTORS: usize>() {
    let mut vectors = [(); VECTORS].map(|()| vec![0_u8]);
    let mut filled = VECTORS;
    let assert_peak =
        |filled: usize| assert_under("peak", measure::peak(), filled.max(256 * MIB) / 10 * 11);
    while filled < 2 * GIB {
        for vector in &mut vectors {
            let len = vector.len();
            vector.reserve_exact(len);
            assert_peak(filled);
            // SAFETY: the capacity is there, and is initialised before the length covers it.
            unsafe {
                vector.as_mut_ptr().add(len).write_bytes(len.ilog2() as u8 + 1, len);
                vector.set_len(2 * len);
            }
            filled += len;
        }
    }
    assert_peak(filled);
    for vector in &vectors {
        let kept = |offset: usize| vector[offset] == offset.ilog2() as u8 + 1;
        assert!((1..vector.len()).step_by(PAGE).all(kept), "the contents changed");
    }
}

/// Takes blocks, most of which must be resident before they are written.
#[track_caller]
fn assert_served_warm(total: usize, size: usize) {
    let mut blocks: Vec<_> = (0..total / size).map(|_| Block::new(size, Touch::Nothing)).collect();
    let warm = blocks.iter().map(Block::warm).sum();
    assert_at_least(&format!("warm in new blocks of {size}"), warm, total / 10 * 9);
    let before = measure::faults();
    blocks.iter_mut().for_each(|block| block.stamp(Touch::Pages));
    let faults = measure::faults() - before;
    assert!(faults < total / PAGE / 10, "{faults} faults in new blocks of {size}");
}

fn warm_pages_serve_another_thread_at_another_size() {
    static FREED: Barrier = Barrier::new(2);
    thread::spawn(|| {
        drop(block::large_heap());
        FREED.wait();
        sleep_for_good();
    });
    FREED.wait();
    for size in [3 * MIB, 96 * MIB, 384 * 1024] {
        assert_served_warm(192 * MIB, size);
    }
    assert_under("peak", measure::peak(), LARGE_HEAP + 32 * MIB);
}

pub fn scattered_warm_pages_move_under_a_new_block() {
    let _kept = block::heap_with_holes(320 * MIB);
    assert_served_warm(96 * MIB, 96 * MIB);
    assert_under("peak", measure::peak(), 352 * MIB);
}
