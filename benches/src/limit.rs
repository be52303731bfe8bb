//! The limit: the time that a workload takes with its memory faulted in beforehand, and no allocator work.
//!
//! The workload runs twice on a heap that keeps every page, and only the second run is timed. A timer
//! samples that run, and the share of it that was spent allocating and freeing is left out. Clearing a
//! zeroed block and copying a resized one count as the workload's own work.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, compiler_fence};
use std::time::Instant;

use tensalloc::internal::global::set_malloc_option;
use tensalloc::{HugePages, Tensalloc};
use workloads::program::{self, Subject};

#[global_allocator]
static ALLOC: Limit = Limit;

thread_local! {
    static IS_IN_HEAP: Cell<bool> = const { Cell::new(false) };
}

/// The timer's samples outside the heap, and inside it.
static SAMPLES: [AtomicU32; 2] = [const { AtomicU32::new(0) }; 2];

extern "C" fn take_sample(_signal: c_int) {
    SAMPLES[usize::from(IS_IN_HEAP.get())].fetch_add(1, Relaxed);
}

/// Samples whichever thread is running, at each tick of the kernel's clock.
fn start_sampling() {
    let shortest = libc::timeval { tv_sec: 0, tv_usec: 1 };
    let timer = libc::itimerval { it_interval: shortest, it_value: shortest };
    // SAFETY: the handler only reads a plain thread-local and counts.
    let started = unsafe {
        libc::signal(libc::SIGPROF, take_sample as *const () as usize) != libc::SIG_ERR
            && libc::setitimer(libc::ITIMER_PROF, &timer, ptr::null_mut()) == 0
    };
    assert!(started, "no profiling timer: {}", std::io::Error::last_os_error());
}

#[inline]
fn in_heap<T>(call: impl FnOnce() -> T) -> T {
    IS_IN_HEAP.set(true);
    compiler_fence(SeqCst);
    let result = call();
    compiler_fence(SeqCst);
    IS_IN_HEAP.set(false);
    result
}

struct Limit;

// SAFETY: each call goes to `Tensalloc` as it came.
unsafe impl GlobalAlloc for Limit {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract.
        in_heap(|| unsafe { Tensalloc.alloc(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        in_heap(|| unsafe { Tensalloc.dealloc(block, layout) });
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract.
        unsafe { Tensalloc.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's contract.
        unsafe { Tensalloc.realloc(block, layout, size) }
    }
}

impl Subject for Limit {
    fn describe(&self) -> String {
        "a second run, on memory that is faulted in, less the time spent allocating and freeing"
            .into()
    }

    fn run(&self, work: &mut dyn FnMut()) -> Option<f64> {
        // With both of these off, no page is ever purged or moved.
        set_malloc_option(libc::M_TRIM_THRESHOLD, -1);
        set_malloc_option(libc::M_MMAP_MAX, 0);
        tensalloc::set_huge_pages(HugePages::Always);
        work();
        start_sampling();
        let start = Instant::now();
        work();
        let seconds = start.elapsed().as_secs_f64();
        let [outside, inside] = SAMPLES.each_ref().map(|count| f64::from(count.load(Relaxed)));
        assert!(outside + inside > 0.0, "the run was too short to be sampled");
        Some(seconds * outside / (outside + inside))
    }
}

fn main() -> std::process::ExitCode {
    program::main(&Limit)
}
