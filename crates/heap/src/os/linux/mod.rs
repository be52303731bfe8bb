//! Linux: purging, huge pages, page moving, and what `/proc` and `/sys` tell.

mod cgroup;
mod file;
#[cfg_attr(tensalloc_loom, allow(dead_code, reason = "no model has a reclaimer"))]
pub mod hooks;
mod pagemap;
mod pages;
#[cfg(not(tensalloc_loom))]
mod privileges;
mod syscall;
mod task;
#[cfg(not(tensalloc_loom))]
pub mod thread;

// Not `crate::sync`: a fact about the machine orders nothing.
use core::sync::atomic::{self, Ordering::Relaxed};

pub use cgroup::room;
pub use pagemap::{anonymous_memory, data_probe, is_blank, scan};
pub use pages::{advise, is_mapped, mmap, move_pages, munmap, purge, resize, split, unmap};
pub use task::{current_thread, fence_all_threads, has_exited};

use self::syscall::syscall;

/// The kernel's default `vm.max_map_count`.
const DEFAULT_MAX_MAPPINGS: usize = 65_530;

/// RAM and swap in bytes: the largest request that heuristic overcommit grants.
pub fn machine_memory() -> usize {
    // SAFETY: `sysinfo` is plain integers, and stays zero if the call fails.
    let info = unsafe {
        let mut info: libc::sysinfo = core::mem::zeroed();
        let _ = syscall!(SYS_sysinfo, &raw mut info);
        info
    };
    ((info.totalram + info.totalswap) as usize).saturating_mul(info.mem_unit as usize)
}

/// What is left of half the limit. The other half is the program's.
pub fn spare_mappings() -> usize {
    let limit = file::number(&[b"/proc/sys/vm/max_map_count"]).unwrap_or(DEFAULT_MAX_MAPPINGS);
    let mut used = 0;
    match file::for_each_line(&[b"/proc/self/maps"], |_| used += 1) {
        Some(()) => (limit.min(DEFAULT_MAX_MAPPINGS) / 2).saturating_sub(used),
        None => 0,
    }
}

/// The least of `ulimit -v`, `ulimit -d` and what strict overcommit lets the whole machine map.
pub fn address_limit() -> Option<usize> {
    let soft_limit = |resource| {
        let mut limits = [usize::MAX; 2];
        // SAFETY: the call sets nothing, and writes two words.
        let _ = unsafe { syscall!(SYS_prlimit64, 0, resource, 0, &raw mut limits) };
        limits[0]
    };
    let least = soft_limit(libc::RLIMIT_AS).min(soft_limit(libc::RLIMIT_DATA)).min(commit_limit());
    (least != usize::MAX).then_some(least)
}

/// Read once, by the thread that first maps the heap.
fn commit_limit() -> usize {
    const STRICT: usize = 2;
    static LIMIT: atomic::AtomicUsize = atomic::AtomicUsize::new(0);
    if LIMIT.load(Relaxed) == 0 {
        let mut kib = None;
        if file::number(&[b"/proc/sys/vm/overcommit_memory"]) == Some(STRICT) {
            file::for_each_line(&[b"/proc/meminfo"], |line| {
                let value =
                    line.strip_prefix(b"CommitLimit:").and_then(|rest| rest.strip_suffix(b"kB"));
                kib = kib.or(value.and_then(|value| file::parse(value.trim_ascii())));
            });
        }
        LIMIT.store(kib.map_or(usize::MAX, |kib| kib.max(1) << 10), Relaxed);
    }
    LIMIT.load(Relaxed)
}
