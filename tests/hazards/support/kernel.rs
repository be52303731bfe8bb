//! Stands between the heap and the kernel, to count calls and to make them fail.
//!
//! The heap puts each call to [`intercept`] first, on the reclaimer too. No value here publishes other
//! data, so every access is relaxed.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::{mem, ptr};

use tensalloc::internal::heap::intercept::{self, Call as Intercepted};
use tensalloc::internal::heap::{Errno, Extent, pointer};

/// A call that passes through here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Map,
    Unmap,
    Advise,
    Move,
    Open,
    StartThread,
}

/// Decides whether a call fails, and with which `errno`.
pub type Saboteur = fn(Call) -> Option<c_int>;

static COUNTS: [AtomicUsize; 6] = [const { AtomicUsize::new(0) }; 6];
static SABOTEUR: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());
static HUGE_BY_DEFAULT: AtomicBool = AtomicBool::new(false);
static SQUATTING: AtomicBool = AtomicBool::new(false);
static SQUATTERS: [AtomicPtr<u64>; 32] = [const { AtomicPtr::new(ptr::null_mut()) }; 32];
const SQUATTER_MARK: u64 = 0x5ca1_ab1e_d00d_f00d;

/// How many such calls all threads have made, failed ones included.
pub fn count(call: Call) -> usize {
    COUNTS[call as usize].load(Relaxed)
}

/// Puts every later call of every thread to `saboteur`.
pub fn sabotage(saboteur: Saboteur) {
    SABOTEUR.store(saboteur as *mut (), Relaxed);
}

/// Lets every call through again.
pub fn mend() {
    SABOTEUR.store(ptr::null_mut(), Relaxed);
}

/// Makes new mappings take huge pages unless told otherwise, as the kernel's `always` does.
pub fn use_huge_pages_by_default() {
    HUGE_BY_DEFAULT.store(true, Relaxed);
}

/// Makes a sabotaged move lose its destination to another mapping, as a real one may.
pub fn squat_on_failed_moves() {
    SQUATTING.store(true, Relaxed);
}

/// Counts the mappings that took a destination, none of which may have been purged or replaced.
pub fn verify_squatters() -> usize {
    let marks = SQUATTERS.iter().map(|slot| slot.load(Relaxed)).filter(|mark| !mark.is_null());
    // SAFETY: the mapping is this module's, and is never unmapped by a correct heap.
    let verify = |mark: &*mut u64| assert_eq!(unsafe { mark.read_volatile() }, SQUATTER_MARK);
    marks.inspect(verify).count()
}

/// Maps private anonymous memory, unseen by the counts and the saboteur.
///
/// `MAP_FIXED` is refused, so this never replaces a mapping.
pub fn map(at: *mut c_void, len: usize, protection: c_int, flags: c_int) -> Option<*mut c_void> {
    assert_eq!(flags & libc::MAP_FIXED, 0);
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new mapping disturbs nothing.
    let start = unsafe { libc::mmap(at, len, protection, flags, -1, 0) };
    (start != libc::MAP_FAILED).then_some(start)
}

/// Has the heap's calls pass through here from now on.
pub fn stand_between() {
    intercept::set(intercept);
}

fn intercept(intercepted: Intercepted) -> Result<(), Errno> {
    let call = match intercepted {
        Intercepted::Mapped(Extent { addr, len }) => {
            if HUGE_BY_DEFAULT.load(Relaxed) {
                // SAFETY: the advice changes no contents.
                unsafe { libc::madvise(pointer(addr).cast(), len, libc::MADV_HUGEPAGE) };
            }
            return Ok(());
        }
        Intercepted::Map => Call::Map,
        Intercepted::Unmap => Call::Unmap,
        Intercepted::Advise => Call::Advise,
        Intercepted::Move(_) => Call::Move,
        Intercepted::Open => Call::Open,
        Intercepted::StartThread => Call::StartThread,
    };
    COUNTS[call as usize].fetch_add(1, Relaxed);
    // SAFETY: the pointer is null or came from a `Saboteur`.
    let saboteur = unsafe { mem::transmute::<*mut (), Option<Saboteur>>(SABOTEUR.load(Relaxed)) };
    let Some(errno) = saboteur.and_then(|saboteur| saboteur(call)) else {
        return Ok(());
    };
    if let Intercepted::Move(Some(destination)) = intercepted
        && SQUATTING.load(Relaxed)
    {
        // SAFETY: the heap gave up what the destination held.
        unsafe { squat(pointer(destination.addr).cast(), destination.len) };
    }
    Err(Errno(errno))
}

/// Replaces a range with a marked, read-only mapping, so that a write to it crashes.
unsafe fn squat(start: *mut c_void, len: usize) {
    let take = |slot: &AtomicPtr<u64>| {
        slot.compare_exchange(ptr::null_mut(), start.cast(), Relaxed, Relaxed).is_ok()
    };
    if !SQUATTERS.iter().any(take) {
        return;
    }
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the caller gives the range up.
    unsafe {
        assert_eq!(libc::mmap(start, len, libc::PROT_WRITE, flags, -1, 0), start);
        start.cast::<u64>().write_volatile(SQUATTER_MARK);
        libc::mprotect(start, len, libc::PROT_READ);
    }
}
