//! Makes the heap's free memory give way when the program maps memory for itself, as Python does for
//! its objects. On glibc that memory would have gone back when it was freed.
//!
//! If addresses have run out, the heap unmaps what is free and the call is tried again.

use core::ffi::{c_int, c_long, c_void};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tensalloc::internal::global::{keeping_errno, yield_addresses, yield_memory};
use tensalloc_heap::on_load::on_load;

use crate::malloc::export;
use crate::runtime::Symbol;

/// The heap gives way each time that the program has mapped this much: one huge page.
const STEP: usize = 2 << 20;

type Mmap = unsafe extern "C" fn(*mut c_void, usize, c_int, c_int, c_int, i64) -> *mut c_void;

/// libc's function, or another library's wrapper.
static NEXT: Symbol = Symbol::new(c"mmap");
on_load!(|| NEXT.bind());

/// # Safety
///
/// As for `mmap`.
unsafe fn pass_on(
    at: *mut c_void,
    len: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: i64,
) -> *mut c_void {
    // SAFETY: the caller's contract, and the symbol has this type.
    unsafe {
        match NEXT.bound() {
            Some(next) => core::mem::transmute::<*mut c_void, Mmap>(next.as_ptr())(
                at, len, access, flags, file, offset,
            ),
            // Before the constructor. The caller may be another allocator, which `dlsym` would call.
            None => {
                let [access, flags, file] = [access, flags, file].map(c_long::from);
                libc::syscall(libc::SYS_mmap, at, len, access, flags, file, offset) as *mut c_void
            }
        }
    }
}

/// Counts `len` bytes of new memory, and gives back as much once that is a step.
fn give_way(len: usize) {
    static MAPPED: AtomicUsize = AtomicUsize::new(0);
    if MAPPED.fetch_add(len, Relaxed).saturating_add(len) >= STEP {
        yield_memory(MAPPED.swap(0, Relaxed));
    }
}

export! {
    fn [mmap, mmap64](at: *mut c_void, len: usize, access: c_int, flags: c_int, file: c_int, offset: i64) -> *mut c_void {
        // First, because `MAP_POPULATE` fills the mapping at once.
        if flags & libc::MAP_ANONYMOUS != 0 && access & libc::PROT_WRITE != 0 {
            give_way(len);
        }
        // SAFETY: the caller's contract.
        let map = || unsafe { pass_on(at, len, access, flags, file, offset) };
        // SAFETY: it is this thread's `errno`.
        let is_out_of_addresses = || unsafe { libc::__errno_location().read() } == libc::ENOMEM;
        match map() {
            libc::MAP_FAILED if is_out_of_addresses() && keeping_errno(yield_addresses) => map(),
            mapped => mapped,
        }
    }
}
