//! Stands between the heap and the kernel, to count calls and to make them fail.
//!
//! The linker prefers this binary's `mmap` and its kin to libc's, so the heap's calls arrive here.
//! libc's own calls do not. No value here publishes other data, so every access is relaxed.

use std::ffi::{c_int, c_long, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::{mem, ptr};

use libc::{MAP_FAILED, pthread_attr_t, pthread_t, syscall};

/// A call that passes through here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Map,
    Unmap,
    Protect,
    Advise,
    Move,
    Residency,
    StartThread,
}

/// Decides whether a call fails, and with which `errno`.
pub type Saboteur = fn(Call) -> Option<c_int>;

static COUNTS: [AtomicUsize; 7] = [const { AtomicUsize::new(0) }; 7];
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
    let start = unsafe { real_mmap(at, len, protection, flags, -1, 0) };
    (start != MAP_FAILED).then_some(start)
}

/// Counts a call and says whether it is to fail, in which case `errno` is set.
fn fails(call: Call) -> bool {
    COUNTS[call as usize].fetch_add(1, Relaxed);
    // SAFETY: the pointer is null or came from a `Saboteur`.
    let saboteur = unsafe { mem::transmute::<*mut (), Option<Saboteur>>(SABOTEUR.load(Relaxed)) };
    let Some(errno) = saboteur.and_then(|saboteur| saboteur(call)) else {
        return false;
    };
    // SAFETY: the address of this thread's `errno` is always valid.
    unsafe { *libc::__errno_location() = errno };
    true
}

unsafe fn real_mmap(
    at: *mut c_void,
    len: usize,
    protection: c_int,
    flags: c_int,
    file: c_int,
    offset: libc::off_t,
) -> *mut c_void {
    let [protection, flags, file] = [protection, flags, file].map(c_long::from);
    // SAFETY: the caller's contract.
    unsafe { syscall(libc::SYS_mmap, at, len, protection, flags, file, offset) as *mut c_void }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    at: *mut c_void,
    len: usize,
    protection: c_int,
    flags: c_int,
    file: c_int,
    offset: libc::off_t,
) -> *mut c_void {
    if fails(Call::Map) {
        return MAP_FAILED;
    }
    // SAFETY: the caller's contract. The advice changes no contents.
    unsafe {
        let start = real_mmap(at, len, protection, flags, file, offset);
        if start != MAP_FAILED && HUGE_BY_DEFAULT.load(Relaxed) {
            syscall(libc::SYS_madvise, start, len, c_long::from(libc::MADV_HUGEPAGE));
        }
        start
    }
}

/// Defines a call on a range of pages that returns zero or -1.
macro_rules! interpose {
    ($call:ident, $number:ident, $name:ident($($extra:ident: $type:ty)?)) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(start: *mut c_void, len: usize $(, $extra: $type)?) -> c_int {
            if fails(Call::$call) {
                return -1;
            }
            // SAFETY: the caller's contract.
            unsafe { syscall(libc::$number, start, len $(, $extra as c_long)?) as c_int }
        }
    };
}

interpose!(Unmap, SYS_munmap, munmap());
interpose!(Protect, SYS_mprotect, mprotect(protection: c_int));
interpose!(Advise, SYS_madvise, madvise(advice: c_int));
interpose!(Residency, SYS_mincore, mincore(states: *mut u8));

/// libc's is variadic, which on Linux passes these arguments in the same registers.
#[unsafe(no_mangle)]
unsafe extern "C" fn mremap(
    from: *mut c_void,
    len: usize,
    new_len: usize,
    flags: c_int,
    to: *mut c_void,
) -> *mut c_void {
    let fixed = flags & libc::MREMAP_FIXED != 0;
    if fails(Call::Move) {
        if fixed && SQUATTING.load(Relaxed) {
            // SAFETY: the caller gave up what the destination held.
            unsafe { squat(to, new_len) };
        }
        return MAP_FAILED;
    }
    let to = if fixed { to } else { ptr::null_mut() };
    // SAFETY: the caller's contract.
    unsafe { syscall(libc::SYS_mremap, from, len, new_len, c_long::from(flags), to) as *mut c_void }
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
        assert_eq!(real_mmap(start, len, libc::PROT_WRITE, flags, -1, 0), start);
        start.cast::<u64>().write_volatile(SQUATTER_MARK);
        syscall(libc::SYS_mprotect, start, len, c_long::from(libc::PROT_READ));
    }
}

type Start = extern "C" fn(*mut c_void) -> *mut c_void;
type Create =
    unsafe extern "C" fn(*mut pthread_t, *const pthread_attr_t, Start, *mut c_void) -> c_int;

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    thread: *mut pthread_t,
    attributes: *const pthread_attr_t,
    start: Start,
    argument: *mut c_void,
) -> c_int {
    if fails(Call::StartThread) {
        return libc::EAGAIN;
    }
    // SAFETY: the caller's contract. The next definition is libc's, which has this type.
    unsafe {
        let real = libc::dlsym(libc::RTLD_NEXT, c"pthread_create".as_ptr());
        mem::transmute::<*mut c_void, Create>(real)(thread, attributes, start, argument)
    }
}
