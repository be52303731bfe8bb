//! What the kernel says about this process. Nothing here calls the heap.

use std::fs::File;
use std::io::Read;
use std::{mem, ptr};

use super::process::check;
use super::{KIB, MIB, kernel};

/// The number after `key` in a file of `/proc`.
fn field(path: &str, key: &str) -> usize {
    let mut file = File::open(path).unwrap();
    let (mut text, mut len) = ([0; 8 * KIB], 0);
    while let read @ 1.. = file.read(&mut text[len..]).unwrap() {
        len += read;
    }
    let mut lines = str::from_utf8(&text[..len]).unwrap().lines();
    let value = lines.find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
    value.unwrap_or_else(|| panic!("{path} has no {key}")).parse().unwrap()
}

/// Resident bytes that no file backs. Cheap, and right to within the kernel's per-CPU batches.
pub fn resident() -> usize {
    field("/proc/self/status", "RssAnon:") * KIB
}

/// The same as [`resident`], counted page by page.
pub fn resident_exactly() -> usize {
    field("/proc/self/smaps_rollup", "Anonymous:") * KIB
}

/// Resident bytes that this process has written and shares with no other.
pub fn private() -> usize {
    field("/proc/self/smaps_rollup", "Private_Dirty:") * KIB
}

/// The most that has been resident, less the program's own code.
pub fn peak() -> usize {
    let status = |key| field("/proc/self/status", key) * KIB;
    status("VmHWM:").saturating_sub(status("RssFile:"))
}

/// Resident bytes in huge pages.
pub fn huge() -> usize {
    field("/proc/self/smaps_rollup", "AnonHugePages:") * KIB
}

/// Bytes of memory and swap in the machine.
pub fn machine_memory() -> usize {
    (field("/proc/meminfo", "MemTotal:") + field("/proc/meminfo", "SwapTotal:")) * KIB
}

/// Bytes of address space that are mapped.
pub fn addresses() -> usize {
    field("/proc/self/status", "VmSize:") * KIB
}

pub fn threads() -> usize {
    field("/proc/self/status", "Threads:")
}

pub fn mappings() -> usize {
    let mut file = File::open("/proc/self/maps").unwrap();
    let (mut text, mut lines) = ([0; 4 * KIB], 0);
    while let read @ 1.. = file.read(&mut text).unwrap() {
        lines += text[..read].iter().filter(|&&byte| byte == b'\n').count();
    }
    lines
}

/// Page faults that this thread has taken.
pub fn faults() -> usize {
    // SAFETY: `rusage` is plain integers, and is writable.
    unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        check(libc::getrusage(libc::RUSAGE_THREAD, &mut usage));
        (usage.ru_minflt + usage.ru_majflt) as usize
    }
}

pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no precondition.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Resident bytes among the whole pages inside a range.
pub fn warm(start: *const u8, len: usize) -> usize {
    let page = page_size();
    let (mut states, mut pages) = ([0_u8; 4 * KIB], 0);
    let (first, end) = (start.addr().div_ceil(page), (start.addr() + len) / page);
    for index in (first..end).step_by(states.len()) {
        let count = states.len().min(end - index);
        let address = start.with_addr(index * page).cast_mut().cast();
        // SAFETY: `states` has a byte for each of the `count` pages.
        check(unsafe { libc::mincore(address, count * page, states.as_mut_ptr()) });
        pages += states[..count].iter().filter(|&&state| state & 1 == 1).count();
    }
    pages * page
}

/// Whether the heap can ask for huge pages, and the kernel then gives them.
pub fn huge_pages_available() -> bool {
    const LEN: usize = 16 * MIB;
    if tensalloc::internal::heap::IS_POSIX_ONLY {
        return false;
    }
    let before = huge();
    let probe = kernel::map(ptr::null_mut(), LEN, libc::PROT_READ | libc::PROT_WRITE, 0).unwrap();
    // SAFETY: the mapping is this function's own.
    unsafe {
        libc::madvise(probe, LEN, libc::MADV_HUGEPAGE);
        probe.cast::<u8>().write_bytes(1, LEN);
        let available = huge() >= before + LEN / 2;
        check(libc::munmap(probe, LEN));
        available
    }
}
