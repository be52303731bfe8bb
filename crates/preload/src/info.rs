//! glibc's calls for statistics and tuning. Its own would describe a heap that nothing uses.

use core::ffi::c_int;

use tensalloc::internal::global::{set_malloc_option, uncancelled};

use crate::malloc::export;

/// `struct mallinfo2`, or with `int` fields `struct mallinfo`.
#[repr(C)]
#[derive(Default)]
struct Info<T> {
    arena: T,
    /// Counts of chunks and bytes in lists that this heap does not have.
    unused: [T; 6],
    uordblks: T,
    fordblks: T,
    keepcost: T,
}

fn info<T: Default>(field: impl Fn(usize) -> T) -> Info<T> {
    let stats = tensalloc::stats();
    Info {
        arena: field(stats.resident),
        uordblks: field(stats.live),
        fordblks: field(stats.cached),
        keepcost: field(stats.cached),
        ..Info::default()
    }
}

export! {
    fn [mallinfo2]() -> Info<usize> {
        info(|bytes| bytes)
    }

    fn [mallinfo, __libc_mallinfo]() -> Info<c_int> {
        info(|bytes| c_int::try_from(bytes).unwrap_or(c_int::MAX))
    }

    fn [mallopt, __libc_mallopt](parameter: c_int, value: c_int) -> c_int {
        set_malloc_option(parameter, value as isize);
        1
    }

    fn [malloc_stats]() -> () {
        let stats = tensalloc::stats();
        let format = c"Total (tensalloc):\nsystem bytes     = %10zu\nin use bytes     = %10zu\n";
        // SAFETY: the arguments fit the format.
        uncancelled(|| unsafe {
            libc::fprintf(stderr, format.as_ptr(), stats.resident, stats.live)
        });
    }

    fn [malloc_info](options: c_int, stream: *mut libc::FILE) -> c_int {
        if options != 0 {
            return libc::EINVAL;
        }
        let stats = tensalloc::stats();
        let format = c"<malloc version=\"1\">\n\
            <total type=\"rest\" count=\"0\" size=\"%zu\"/>\n\
            <system type=\"current\" size=\"%zu\"/>\n\
            <system type=\"max\" size=\"%zu\"/>\n\
            </malloc>\n";
        // SAFETY: the arguments fit the format, and the caller vouches for the stream.
        uncancelled(|| unsafe {
            libc::fprintf(stream, format.as_ptr(), stats.cached, stats.resident, stats.peak)
        });
        0
    }
}

unsafe extern "C" {
    static mut stderr: *mut libc::FILE;
}
