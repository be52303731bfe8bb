//! The process's one heap, behind [`Tensalloc`].

#[cfg(any(not(has_heap), tensalloc_loom))]
mod fallback;
pub mod figures;
#[cfg(has_heap)]
mod headcount;
#[cfg(all(has_heap, not(tensalloc_loom)))]
mod native;
#[cfg(has_heap)]
pub mod observer_slot;

use core::alloc::{GlobalAlloc, Layout};
use core::time::Duration;

#[cfg(any(not(has_heap), tensalloc_loom))]
use self::fallback as backend;
use self::figures::{Settings, Stats, ThreadStats};
#[cfg(all(has_heap, not(tensalloc_loom)))]
use self::native as backend;
use crate::huge_pages::HugePages;

#[cfg(all(has_heap, not(tensalloc_loom)))]
pub use backend::preloaded;

/// What the libraries for C and Python need.
#[cfg(has_heap)]
pub mod internal {
    #[cfg(all(
        target_os = "linux",
        target_env = "gnu",
        not(any(target_feature = "crt-static", tensalloc_loom))
    ))]
    pub use super::backend::guards;
    #[cfg(not(tensalloc_loom))]
    pub use super::backend::{
        by_pointer::{ByPointer, allocate, allocate_zeroed, free, reallocate},
        controls::Controls,
        heed_address_limit,
        preloaded::{Table, is_preloaded},
        reclaimer::Absence,
        records::Records,
        sampling::weigh,
        settings::set_malloc_option,
        thread::{NOT_YET, Slot},
        trim_own, usable_size, yield_addresses, yield_memory,
    };
    #[cfg(tensalloc_loom)]
    pub use super::headcount::Headcount;
    #[cfg(target_os = "linux")]
    pub use crate::os::module::Module;
    #[cfg(not(tensalloc_loom))]
    pub use crate::os::{
        process::{keeping_errno, uncancelled},
        warn,
    };
}

/// The tensalloc heap, as a global allocator.
///
/// ```
/// # use tensalloc_heap as tensalloc;
/// #[global_allocator]
/// static ALLOC: tensalloc::Tensalloc = tensalloc::Tensalloc;
///
/// let weights = vec![0.5f32; 1 << 20];
/// # assert_eq!(weights[0], 0.5);
/// ```
///
/// Every value of this type is the same heap, which also serves direct calls when it is not the
/// global allocator. On targets other than 64-bit Linux and macOS on x86 and Arm, it passes every
/// call to [`System`](std::alloc::System).
#[derive(Clone, Copy, Debug, Default)]
pub struct Tensalloc;

impl Tensalloc {
    /// Whether every call goes to [`System`](std::alloc::System), because the heap is not ported to
    /// this target. Then [`set_limit`] and [`trim`] do nothing, and [`stats`] is zeros.
    ///
    /// ```
    /// # use tensalloc_heap as tensalloc;
    /// tensalloc::set_limit(Some(4 << 30));
    /// if tensalloc::Tensalloc::IS_SYSTEM {
    ///     eprintln!("the memory limit is not enforced on this platform");
    /// }
    /// # assert!(cfg!(miri) || !cfg!(target_os = "linux") || !tensalloc::Tensalloc::IS_SYSTEM);
    /// ```
    pub const IS_SYSTEM: bool = !cfg!(has_heap);

    /// How many bytes the live block that starts at `block` can hold, or `None` if the address is
    /// not the heap's. For an address in the heap that is no live block, the answer means nothing.
    ///
    /// The block must still be freed with the layout that it was given, and `realloc` keeps only
    /// that many of its bytes.
    ///
    /// ```
    /// # use tensalloc_heap as tensalloc;
    /// use std::alloc::{GlobalAlloc, Layout};
    /// use tensalloc::Tensalloc;
    ///
    /// let layout = Layout::new::<[u8; 1000]>();
    /// let block = unsafe { Tensalloc.alloc(layout) };
    /// assert!(Tensalloc.usable_size(block).is_none_or(|size| size >= 1000));
    /// assert_eq!(Tensalloc.usable_size(&0), None);
    /// unsafe { Tensalloc.dealloc(block, layout) };
    /// ```
    pub fn usable_size(&self, block: *const u8) -> Option<usize> {
        backend::usable_size(block)
    }
}

// SAFETY: every method passes its contract on to the back end unchanged.
unsafe impl GlobalAlloc for Tensalloc {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract.
        unsafe { backend::Allocator.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract.
        unsafe { backend::Allocator.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { backend::Allocator.dealloc(block, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller's contract.
        unsafe { backend::Allocator.realloc(block, layout, new_size) }
    }
}

/// What the heap holds now. It stops no thread, and takes time in proportion to their number.
///
/// ```
/// # use tensalloc_heap as tensalloc;
/// let stats = tensalloc::stats();
/// println!("{} MiB live, {} MiB cached", stats.live >> 20, stats.cached >> 20);
/// assert_eq!(stats.live + stats.cached, stats.resident);
/// ```
pub fn stats() -> Stats {
    backend::stats()
}

/// [`Stats::resident`] alone, at a cost that does not grow with the threads.
pub fn resident() -> usize {
    backend::resident()
}

/// The limit in force, rounded down to whole pages, or `usize::MAX`.
pub fn limit() -> usize {
    backend::limit()
}

/// Returns free memory to the kernel now, and says how many bytes.
///
/// Each other thread keeps a few small blocks. So that the call stays cheap in a loop, a heap with over
/// 64 MiB of small blocks leaves the pages between them until a 4,096th as much has been freed since it
/// last took them. There is seldom a need: the heap does the same within 10 seconds of going idle.
///
/// ```
/// # use tensalloc_heap as tensalloc;
/// # #[global_allocator]
/// # static ALLOC: tensalloc::Tensalloc = tensalloc::Tensalloc;
/// drop(std::hint::black_box(vec![1u8; 64 << 20]));
/// tensalloc::trim();
/// assert!(tensalloc::stats().cached < 1 << 20);
/// ```
pub fn trim() -> usize {
    backend::trim()
}

/// Caps the bytes that are handed out or kept warm, [`Stats::resident`]. `None` lifts the cap.
///
/// A request that would pass the cap first makes the heap give up what it has cached, and then gets
/// null. So may one that comes while another thread is in the middle of giving up the last cached
/// pages, since no thread waits for another. A cap below what is live takes nothing away; memory
/// goes back as it is freed. Where [`Tensalloc::IS_SYSTEM`], there is never a cap.
///
/// ```
/// # use tensalloc_heap as tensalloc;
/// # #[global_allocator]
/// # static ALLOC: tensalloc::Tensalloc = tensalloc::Tensalloc;
/// tensalloc::set_limit(Some(64 << 20));
/// let refused = Vec::<u8>::new().try_reserve(100 << 20).is_err();
/// # assert!(refused || tensalloc::stats().peak == 0);
/// tensalloc::set_limit(None);
/// ```
pub fn set_limit(bytes: Option<usize>) {
    backend::set_limit(bytes);
}

/// Makes [`Stats::peak`] what is resident now, so that it shows the most from here on.
///
/// ```
/// # use tensalloc_heap as tensalloc;
/// tensalloc::reset_peak();
/// let stats = tensalloc::stats();
/// assert_eq!(stats.peak, stats.resident);
/// ```
pub fn reset_peak() {
    backend::reset_peak();
}

/// The bytes that the calling thread has allocated and freed since it first called this.
///
/// The first call starts the counting and returns zeros. From then on that thread's calls for small
/// blocks take a few times as long. Threads that never ask pay nothing.
///
/// ```
/// # use tensalloc_heap as tensalloc;
/// # #[global_allocator]
/// # static ALLOC: tensalloc::Tensalloc = tensalloc::Tensalloc;
/// let before = tensalloc::thread_stats();
/// drop(std::hint::black_box(vec![0u8; 4096]));
/// let after = tensalloc::thread_stats();
/// assert!(after.allocated - before.allocated == 4096 || tensalloc::Tensalloc::IS_SYSTEM);
/// assert_eq!(after.allocated, after.freed);
/// ```
pub fn thread_stats() -> ThreadStats {
    backend::thread_stats()
}

/// Chooses when the heap asks for transparent huge pages, for the pages that it faults in from now on.
/// It overrides `TENSALLOC_HUGE_PAGES`.
///
/// ```
/// # use tensalloc_heap as tensalloc;
/// tensalloc::set_huge_pages(tensalloc::HugePages::Never);
/// ```
pub fn set_huge_pages(when: HugePages) {
    backend::set_huge_pages(when);
}

/// Chooses whether idle pages are moved under new blocks, and by `realloc`. It overrides
/// `TENSALLOC_MOVE_PAGES`.
///
/// ```
/// # use tensalloc_heap as tensalloc;
/// tensalloc::set_move_pages(false);
/// ```
pub fn set_move_pages(enabled: bool) {
    backend::set_move_pages(enabled);
}

/// Chooses whether a large heap has the thread that gives unused memory back. After `false` that thread
/// has gone, and it is for the program to call [`trim`]. It overrides `TENSALLOC_RECLAIM`.
///
/// ```
/// # use tensalloc_heap as tensalloc;
/// tensalloc::set_reclaim(false);
/// ```
pub fn set_reclaim(enabled: bool) {
    backend::set_reclaim(enabled);
}

/// Chooses the time within which unused memory goes back to the kernel. The default is 10 seconds, and
/// [`Duration::MAX`] is never. It overrides `TENSALLOC_DECAY_TIME`, and takes effect within a second.
///
/// ```
/// # use tensalloc_heap as tensalloc;
/// tensalloc::set_decay_time(std::time::Duration::from_secs(120));
/// ```
pub fn set_decay_time(time: Duration) {
    backend::set_decay_time(time);
}

/// What [`set_decay_time`], [`set_reclaim`], [`set_huge_pages`] and their variables have chosen.
pub fn settings() -> Settings {
    backend::settings()
}

/// Sees every call to the heap. Its functions run inside those calls, so they must not allocate.
pub struct Observer {
    /// After an allocation; `block` is null if it failed.
    pub allocated: fn(block: *mut u8, size: usize),
    /// Before a free. A `realloc` is a free and an allocation, and if that fails, a second
    /// allocation, of the old block.
    pub freeing: fn(block: *mut u8),
}

/// Sets or removes the one observer. Without one, the fast paths pay nothing for this.
pub fn observe(observer: Option<&'static Observer>) {
    backend::observe(observer);
}

/// Sees the heap's samples. Its functions run inside the heap's calls, so they must not allocate.
pub struct Sampler {
    /// The mean number of bytes between samples.
    pub interval: fn() -> usize,
    /// After an allocation that stands for `weight` bytes. Says whether it wants to see the free.
    pub sampled: fn(block: usize, size: usize, weight: u64) -> bool,
    /// Before a free of a block that may be a sample. Says whether it is.
    pub freeing: fn(block: usize) -> bool,
    /// The size with which a live block was sampled, if it was.
    pub size_of: fn(block: usize) -> Option<usize>,
}

/// Sets or removes the one sampler. The fast paths pay nothing for this.
pub fn sample(sampler: Option<&'static Sampler>) {
    backend::sample(sampler);
}
