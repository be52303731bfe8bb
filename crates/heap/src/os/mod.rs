//! What the heap asks of the operating system.
//!
//! [`Kernel`] is the real one. Loom, the fuzzers and the fault tests put their own [`Os`] under a
//! heap of their own. Nothing here allocates, and no call of [`Kernel`] changes `errno` or is a
//! point at which a thread can be cancelled.

mod blank;
mod caller;
pub mod intercept;
mod kernel;
#[cfg(linux_back_end)]
mod linux;
mod mapping;
#[cfg(target_os = "linux")]
pub mod module;
#[cfg(not(linux_back_end))]
mod posix;
#[cfg(not(tensalloc_loom))]
pub mod process;
mod report;

use core::ptr::{self, NonNull};

use crate::geometry::PAGE;

pub use blank::Blank;
pub(crate) use blank::blank;
pub use errno::Errno;
pub use kernel::Kernel;
#[cfg(linux_back_end)]
use linux as native;
pub use native::hooks;
#[cfg(not(tensalloc_loom))]
pub use native::thread;
#[cfg(not(linux_back_end))]
use posix as native;
pub use report::fatal;
#[cfg(not(tensalloc_loom))]
pub use report::warn;

/// Whether the back end makes only POSIX calls, as on macOS.
pub const IS_POSIX_ONLY: bool = !cfg!(linux_back_end);

/// How the heap's owner lets a hook call back into the heap.
pub struct Shield {
    /// Runs a call that may reach a hook.
    pub run: fn(&mut dyn FnMut()),
    /// Whether the calling thread is inside `run`.
    pub is_inside: fn() -> bool,
}

/// A range of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The first address.
    pub addr: usize,
    /// The length in bytes.
    pub len: usize,
}

/// A pointer to `addr` in the heap's memory.
///
/// A block can lie across mappings that were made one by one, so no single mapping's pointer could
/// vouch for it. [`Os::map`] exposes each mapping's provenance instead.
#[inline]
pub fn pointer(addr: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(addr)
}

/// Tells the compiler to lay out the branch that calls this as the one not taken. The heap's slow
/// paths are not `#[cold]` themselves, because every large block goes through them.
#[cold]
#[inline]
pub fn unlikely() {}

/// Starts to bring the line at `addr` into the CPU's cache, ready to be written.
#[inline]
pub fn prefetch(addr: usize) {
    // SAFETY: a prefetch changes nothing and cannot fault.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        core::arch::asm!("prefetchw [{}]", in(reg) addr, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        core::arch::asm!("prfm pstl1keep, [{}]", in(reg) addr, options(nomem, nostack, preserves_flags));
    }
}

/// The kind of kernel page that should back a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// Base pages only.
    Small,
    /// Transparent huge pages.
    Huge,
}

/// Whether a page is in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It has not been touched since it was mapped or purged.
    Absent,
    /// It has been written.
    Own,
    /// It was only read, or is shared with another process since a fork.
    Unknown,
}

/// Why [`Os::move_pages`] moved nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MoveError {
    /// The source lies in more than one mapping. Both ranges are as they were.
    Split,
    /// These pages cannot be moved. Both ranges are as they were.
    Refused,
    /// The source is as it was, but the destination may be unmapped, and someone else's by now.
    Broken,
}

/// How much memory the process's cgroup has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    /// The limit in bytes.
    pub limit: usize,
    /// The bytes under it that are unused, or hold only file cache.
    pub left: usize,
}

/// The system calls under a heap. Each may fail, and says what is then left.
///
/// The methods without a body are what every system must have. Each of the others is a capability, whose
/// default says that the system lacks it, and the heap then does without.
///
/// # Safety
///
/// The heap hands out memory on the strength of what each method promises here.
pub unsafe trait Os: Sync {
    /// The kernel's page size, a power of two of at least 4 KiB.
    fn page_size(&self) -> usize;

    /// A blank `T` that stays until it is passed to [`destroy`](Self::destroy).
    fn create<T: Blank>(&self) -> Option<NonNull<T>>;

    /// # Safety
    ///
    /// `metadata` came from [`create`](Self::create) and is not used again.
    unsafe fn destroy<T>(&self, metadata: NonNull<T>);

    /// Whether the kernel's overcommit policy would grant `bytes` in one request.
    fn grants(&self, bytes: usize) -> bool;

    /// Maps `len` zero bytes at a multiple of `align`, if possible with room to grow behind them.
    fn map(&self, len: usize, align: usize) -> Option<usize>;

    /// Maps zero bytes at exactly `extent`, unless something is there.
    fn map_at(&self, extent: Extent) -> bool;

    /// # Safety
    ///
    /// `extent` was mapped here and is not used again.
    unsafe fn unmap(&self, extent: Extent);

    /// Gives the pages back to the kernel. After `true` they read as zeros.
    ///
    /// # Safety
    ///
    /// The caller owns `extent`, whole kernel pages, and needs none of its bytes.
    unsafe fn purge(&self, extent: Extent) -> bool;

    /// Maps zeros over `extent`, making it one mapping. After `false` it may be unmapped.
    ///
    /// # Safety
    ///
    /// As for [`purge`](Self::purge).
    unsafe fn remap(&self, extent: Extent) -> bool;

    /// Sets the backing of future faults in `extent`, and says whether that took effect.
    fn advise(&self, extent: Extent, backing: Backing) -> bool;

    /// Moves the pages of `from`, with their backing, to `to`. `from` then reads as zeros.
    ///
    /// # Safety
    ///
    /// The caller owns both ranges, which are disjoint, and needs none of the bytes at `to`.
    unsafe fn move_pages(&self, from: Extent, to: usize) -> Result<(), MoveError>;

    /// Tells `visit` the address and the presence of each 4 KiB of `extent`, and says whether it could.
    fn scan(&self, _extent: Extent, _visit: impl FnMut(usize, Presence)) -> bool {
        false
    }

    /// A function that says whether the 4 KiB at an address hold anything but zeros, or `None` if the
    /// kernel will not tell. The page may be the program's, and in any state. Asking does not fault it in.
    fn data_probe(&self) -> impl FnMut(usize) -> Option<bool> {
        |_| None
    }

    /// Whether the kernel says that `extent`, which is resident, holds only zeros. As for
    /// [`data_probe`](Self::data_probe), its pages may be the program's.
    fn is_blank(&self, extent: Extent) -> bool {
        let mut holds_data = self.data_probe();
        let mut pages = (extent.addr..extent.addr + extent.len).step_by(PAGE);
        pages.all(|addr| holds_data(addr) == Some(false))
    }

    /// The bytes of the process's anonymous memory that are resident.
    fn anonymous_memory(&self) -> Option<usize> {
        None
    }

    /// Breaks up the huge page that `part` is a part of, so that a purge of that part frees memory.
    fn split(&self, _part: Extent) {}

    /// Makes every thread of the process pass a full fence before this returns, and says whether it could.
    fn fence_all_threads(&self) -> bool {
        false
    }

    /// Whether this thread may purge, move and unmap pages just now.
    fn allows_release(&self) -> bool {
        true
    }

    /// Whether all of `extent` is mapped, as far as can be told.
    fn is_mapped(&self, _extent: Extent) -> bool {
        true
    }

    /// The bytes of address space that the process may map, if they are limited.
    fn address_limit(&self) -> Option<usize> {
        None
    }

    /// Maps `len` zero bytes wherever the kernel likes, as a mapping that can be resized.
    fn map_apart(&self, _len: usize) -> Option<usize> {
        None
    }

    /// Gives a mapping the length `len`, with no need of addresses for both lengths at once, and says
    /// where it now starts. After `None` it is as it was.
    ///
    /// # Safety
    ///
    /// The caller owns `extent`, which came from [`map_apart`](Self::map_apart) or from this call.
    unsafe fn resize(&self, _extent: Extent, _len: usize) -> Option<usize> {
        None
    }

    /// How many more mappings the process can make and stay far from the kernel's limit.
    fn spare_mappings(&self) -> usize;

    /// The room in the tightest cgroup that limits the process's memory, if any does.
    fn room(&self) -> Option<Room>;

    /// A name for the calling thread: never zero, and under 2^48. A later thread may get it again.
    fn current_thread(&self) -> u64;

    /// Whether `thread`, of this process, has certainly run its last instruction.
    fn has_exited(&self, thread: u64) -> bool;

    /// As [`zero`](Self::zero), for bytes that will have left the CPU's cache before their first use.
    ///
    /// # Safety
    ///
    /// The caller owns `extent`.
    unsafe fn zero_in_bulk(&self, extent: Extent) {
        // SAFETY: the caller's contract.
        unsafe { self.zero(extent) }
    }

    /// # Safety
    ///
    /// The caller owns `extent`.
    #[inline]
    unsafe fn zero(&self, extent: Extent) {
        // SAFETY: the caller's contract.
        unsafe { pointer(extent.addr).write_bytes(0, extent.len) }
    }

    /// # Safety
    ///
    /// The caller owns both ranges, which are disjoint.
    #[inline]
    unsafe fn copy(&self, from: Extent, to: usize) {
        // SAFETY: the caller's contract.
        unsafe { pointer(to).copy_from_nonoverlapping(pointer(from.addr), from.len) }
    }

    /// Whether `extent` holds only zeros.
    ///
    /// # Safety
    ///
    /// The caller owns `extent`.
    unsafe fn is_zero(&self, extent: Extent) -> bool {
        static ZEROS: [u8; 256] = [0; 256];
        (0..extent.len).step_by(ZEROS.len()).all(|at| {
            let len = ZEROS.len().min(extent.len - at);
            // SAFETY: the caller's contract. libc reads the bytes, because to Rust the padding in
            // what the program stored there is uninitialised.
            unsafe {
                libc::memcmp(pointer(extent.addr + at).cast(), ZEROS.as_ptr().cast(), len) == 0
            }
        })
    }
}
