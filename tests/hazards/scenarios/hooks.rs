//! Libraries that watch for pages to go, or put marks on them, as RDMA libraries do.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::support::block::{self, Block, LARGE_HEAP, Touch, layout};
use crate::support::chain::Chain;
use crate::support::churn::Churn;
use crate::support::kernel::{self, Call};
use crate::support::process::{Fork, check, idle_until};
use crate::support::runner::{Scenario, scenario};
use crate::support::{KIB, MIB, PAGE, assert_at_least, assert_under, measure};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(hook_that_comes_late_never_runs_on_the_reclaimer).linux_only(),
    scenario!(hook_hears_of_a_moves_source).linux_only(),
    scenario!(hook_may_call_the_heap).linux_only(),
    scenario!(hook_is_not_called_inside_fork).linux_only(),
    scenario!(dontfork_stays_behind = || mark_stays_behind(libc::MADV_DONTFORK, libc::MADV_DOFORK))
        .linux_only(),
    scenario!(
        wipeonfork_stays_behind =
            || mark_stays_behind(libc::MADV_WIPEONFORK, libc::MADV_KEEPONFORK)
    )
    .linux_only(),
    scenario!(child_allocates_where_a_mark_is_still_on).linux_only(),
];

/// Bytes that the hook has been told of. The counters here publish nothing.
static TOLD: AtomicUsize = AtomicUsize::new(0);
static CALLS_ON_OTHER_THREADS: AtomicUsize = AtomicUsize::new(0);

type Madvise = unsafe extern "C" fn(*mut c_void, usize, c_int) -> c_int;

unsafe extern "C" fn watching(start: *mut c_void, len: usize, advice: c_int) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        CALLS_ON_OTHER_THREADS.fetch_add(usize::from(libc::gettid() != libc::getpid()), Relaxed);
        TOLD.fetch_add(if advice == libc::MADV_DONTNEED { len } else { 0 }, Relaxed);
        libc::syscall(libc::SYS_madvise, start, len, advice) as c_int
    }
}

/// Overwrites the start of libc's `madvise` with a jump to `hook`, as UCX and Open MPI do.
fn hook_madvise(hook: Madvise) {
    let target = (hook as usize).to_le_bytes();
    let jump = if cfg!(target_arch = "x86_64") {
        // movabs r11, target; jmp r11
        [&[0x49, 0xbb], &target[..], &[0x41, 0xff, 0xe3]].concat()
    } else {
        // ldr x16, . + 8; br x16
        [&0x5800_0050_u32.to_le_bytes()[..], &0xd61f_0200_u32.to_le_bytes(), &target].concat()
    };
    let code = libc::madvise as *mut u8;
    let page = code.map_addr(|addr| addr & !(measure::page_size() - 1));
    let access = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
    // SAFETY: no thread is in the function, which is longer than the jump.
    unsafe {
        check(libc::mprotect(page.cast(), code.addr() + jump.len() - page.addr(), access));
        code.copy_from(jump.as_ptr(), jump.len());
    }
}

fn hook_that_comes_late_never_runs_on_the_reclaimer() {
    let blocks = block::large_heap();
    assert_eq!(measure::threads(), 2);
    hook_madvise(watching);
    drop(blocks);
    assert!(!idle_until(8, || measure::resident() < LARGE_HEAP / 2), "pages went unannounced");
    assert_eq!(measure::threads(), 1);
    let trimmed = tensalloc::trim();
    assert_at_least("trimmed", trimmed, LARGE_HEAP / 2);
    assert_at_least("told to the hook", TOLD.load(Relaxed), trimmed);
    assert_eq!(CALLS_ON_OTHER_THREADS.load(Relaxed), 0);
}

fn hook_hears_of_a_moves_source() {
    hook_madvise(watching);
    let mut grown = Block::written(64 * MIB);
    let (_in_its_way, old) = (Block::written(64 * MIB), grown.start());
    grown.resize(96 * MIB);
    assert_under("left at the old address", measure::warm(old, 64 * MIB), 8 * MIB);
    assert_at_least("told to the hook", TOLD.load(Relaxed), 56 * MIB);
}

/// Over its limit, the heap purges in the middle of flushing a bin.
fn hook_may_call_the_heap() {
    static IS_INSIDE: AtomicBool = AtomicBool::new(false);
    unsafe extern "C" fn allocating(start: *mut c_void, len: usize, advice: c_int) -> c_int {
        assert!(!IS_INSIDE.swap(true, Relaxed), "the hook would deadlock on its own lock");
        drop([64; 600].map(|size| Block::try_new(layout(size, 8), Touch::Ends)));
        IS_INSIDE.store(false, Relaxed);
        // SAFETY: the caller's contract.
        unsafe { watching(start, len, advice) }
    }
    hook_madvise(allocating);
    let small = Chain::fill(64 * MIB, 64);
    let mut survivors = Chain::fill(MIB, 64);
    survivors.keep_one_in(100);
    tensalloc::set_limit(Some(16 * MIB));
    drop(small);
    tensalloc::set_limit(None);
    assert_at_least("told to the hook", TOLD.load(Relaxed), 32 * MIB);
    Churn::new(1, Touch::Ends).run(1000);
}

/// Its library may hold a lock from its own handler before the fork to its handler after.
fn hook_is_not_called_inside_fork() {
    drop(block::large_heap());
    hook_madvise(watching);
    Fork::run(|| u8::from(TOLD.load(Relaxed) != 0)).join();
    assert_eq!(TOLD.load(Relaxed), 0);
}

/// Marks a block, frees it, and returns its pages.
fn marked_and_freed(mark: c_int) -> ((*mut c_void, usize), Block) {
    let marked = Block::try_new(layout(64 * MIB, 64 * KIB), Touch::Pages).unwrap();
    let behind = Block::written(40 * MIB);
    // SAFETY: the mark matters only to a child.
    check(unsafe { libc::madvise(marked.start().cast(), marked.size(), mark) });
    ((marked.start().cast(), marked.size()), behind)
}

/// A registration cache undoes its mark only when it evicts the entry, long after the free.
fn mark_stays_behind(mark: c_int, undo: c_int) {
    let ((start, len), _behind) = marked_and_freed(mark);
    let moves = kernel::count(Call::Move);
    let later = Block::written(96 * MIB);
    assert!(kernel::count(Call::Move) > moves, "the heap moved no pages");
    // SAFETY: this restores the default.
    check(unsafe { libc::madvise(start, len, undo) });
    Fork::run(|| {
        later.verify();
        0
    })
    .join();
}

fn child_allocates_where_a_mark_is_still_on() {
    let _behind = marked_and_freed(libc::MADV_DONTFORK);
    Fork::run(|| {
        drop((
            block::written(64 * MIB, MIB),
            Block::try_zeroed(layout(64 * MIB, PAGE), Touch::Pages),
        ));
        0
    })
    .join();
}
