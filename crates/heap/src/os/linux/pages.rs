//! Mapping, purging, advising and moving pages.

// A probe's answer is process-wide and orders nothing, so there is nothing in it for loom to check.
use core::sync::atomic::{self, Ordering::Relaxed};

use super::hooks;
use super::syscall::syscall;
use crate::os::intercept::{self, Call};
use crate::os::mapping::{Mapping, page_size};
use crate::os::{Backing, Errno, Extent, MoveError, pointer};

/// Whether a call does what its manual says, found by trying it once on scratch pages.
struct Probe(atomic::AtomicU8);

impl Probe {
    const UNKNOWN: u8 = 0;
    const WORKS: u8 = 1;
    const BROKEN: u8 = 2;

    const fn new() -> Self {
        Self(atomic::AtomicU8::new(Self::UNKNOWN))
    }

    /// `test` gets two pages, the first of which starts with a one. `None` means "ask again".
    fn passes(&self, test: impl FnOnce(Extent, Extent) -> Option<bool>) -> bool {
        if self.0.load(Relaxed) == Self::UNKNOWN
            && let Some(scratch) = Mapping::new(2 * page_size())
        {
            let first = Extent { addr: scratch.0.addr, len: page_size() };
            let second = Extent { addr: first.addr + first.len, ..first };
            // SAFETY: the pages were just mapped. Under `mlockall` they came locked.
            unsafe {
                let _ = syscall!(SYS_munlock, first.addr, scratch.0.len);
                pointer(first.addr).write_volatile(1);
            }
            let verdict = test(first, second);
            if verdict == Some(false) {
                // The second page may have been lost, as the destination of any failed move may.
                scratch.keep();
            }
            if let Some(works) = verdict {
                self.0.store(if works { Self::WORKS } else { Self::BROKEN }, Relaxed);
            }
        }
        self.0.load(Relaxed) == Self::WORKS
    }
}

/// # Safety
///
/// `extent` is mapped and the caller's.
unsafe fn first_byte(extent: Extent) -> u8 {
    // SAFETY: the caller's contract.
    unsafe { pointer(extent.addr).read_volatile() }
}

/// # Safety
///
/// If `advice` discards pages, the caller owns `extent`.
unsafe fn madvise(extent: Extent, advice: libc::c_int) -> bool {
    // SAFETY: the caller's contract.
    intercept::before(Call::Advise)
        .and_then(|()| unsafe { syscall!(SYS_madvise, extent.addr, extent.len, advice) })
        .is_ok()
}

/// # Safety
///
/// With `MAP_FIXED`, the caller owns the range.
pub unsafe fn mmap(addr: usize, len: usize, flags: libc::c_int) -> Option<usize> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the caller's contract.
    unsafe { syscall!(SYS_mmap, addr, len, access, flags, -1isize, 0) }.ok()
}

/// Unmaps pages that the program has never had, so that no hook need hear of it.
///
/// # Safety
///
/// The caller owns `extent`, and does not use it again.
pub unsafe fn munmap(extent: Extent) {
    // SAFETY: the caller's contract.
    let _ = unsafe { syscall!(SYS_munmap, extent.addr, extent.len) };
}

/// Unmaps pages that the program may have had.
///
/// # Safety
///
/// As for [`munmap`].
pub unsafe fn unmap(extent: Extent) {
    // SAFETY: the caller's contract.
    unsafe {
        if hooks::are_present() {
            hooks::call(|| libc::munmap(pointer(extent.addr).cast(), extent.len));
        } else {
            munmap(extent);
        }
    }
}

/// Goes through libc, so that a hook sees the call just as it would see `realloc`'s.
pub unsafe fn resize(extent: Extent, len: usize) -> Option<usize> {
    intercept::before(Call::Move(None)).ok()?;
    let start = pointer(extent.addr).cast();
    // SAFETY: the caller's contract.
    let moved =
        hooks::call(|| unsafe { libc::mremap(start, extent.len, len, libc::MREMAP_MAYMOVE) })?;
    (moved != libc::MAP_FAILED).then(|| moved.expose_provenance())
}

/// # Safety
///
/// The caller owns `extent`.
unsafe fn discard(extent: Extent) -> bool {
    let start = pointer(extent.addr).cast();
    // SAFETY: the caller's contract.
    unsafe {
        if hooks::are_present() {
            hooks::allow_release()
                && hooks::call(|| libc::madvise(start, extent.len, libc::MADV_DONTNEED)) == Some(0)
        } else {
            madvise(extent, libc::MADV_DONTNEED)
        }
    }
}

/// Fails on locked pages, and under emulators that accept `MADV_DONTNEED` and ignore it.
pub unsafe fn purge(extent: Extent) -> bool {
    static ZEROES: Probe = Probe::new();
    // SAFETY: the caller owns `extent`, and the probe its page.
    unsafe {
        discard(extent)
            && ZEROES
                .passes(|page, _| madvise(page, libc::MADV_DONTNEED).then(|| first_byte(page) == 0))
    }
}

pub fn advise(extent: Extent, backing: Backing) -> bool {
    let advice = match backing {
        Backing::Small => libc::MADV_NOHUGEPAGE,
        // Over larger base pages a huge page is 32 or 512 MiB, which is too coarse to pay.
        Backing::Huge if page_size() != 4096 => return false,
        Backing::Huge => libc::MADV_HUGEPAGE,
    };
    // SAFETY: this advice changes no byte.
    unsafe { madvise(extent, advice) }
}

/// # Safety
///
/// As for [`move_pages`].
unsafe fn mremap(from: Extent, to: usize) -> bool {
    const MREMAP_DONTUNMAP: libc::c_int = 4;
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | MREMAP_DONTUNMAP;
    // The call is raw, because some hooks drop the destination.
    // SAFETY: the caller's contract.
    intercept::before(Call::Move(Some(Extent { addr: to, ..from })))
        .and_then(|()| unsafe { syscall!(SYS_mremap, from.addr, from.len, from.len, flags, to) })
        == Ok(to)
}

/// Checks that `extent` lies in one mapping, by asking to grow it where it is: the kernel answers
/// `EFAULT` if it does not, and `ENOMEM` if it does and is hemmed in.
///
/// A move of several mappings loses its destination before Linux 6.17, and can stop halfway since.
/// The program's own `madvise` and `mprotect` calls split mappings too, so only the kernel knows.
fn check_one_mapping(extent: Extent) -> Result<(), MoveError> {
    let extra = Extent { addr: extent.addr + extent.len, len: page_size() };
    // SAFETY: without `MREMAP_MAYMOVE` the call can only add a page where nothing was.
    let grow = || unsafe { syscall!(SYS_mremap, extent.addr, extent.len, extent.len + extra.len) };
    match intercept::before(Call::Move(None)).and_then(|()| grow()) {
        Ok(_) => drop(Mapping(extra)),
        Err(Errno(libc::ENOMEM)) => {}
        Err(Errno(libc::EFAULT)) => return Err(MoveError::Split),
        Err(_) => return Err(MoveError::Refused),
    }
    Ok(())
}

/// Takes off what a library may have put on `extent`. A move would carry its marks to another
/// address, where the library would never undo them.
///
/// # Safety
///
/// The caller owns `extent`.
unsafe fn clear_marks(extent: Extent) -> bool {
    const UNDO: [libc::c_int; 3] = [libc::MADV_DOFORK, libc::MADV_KEEPONFORK, libc::MADV_DODUMP];
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the calls make the range what it was when the heap mapped it.
    unsafe {
        UNDO.into_iter().all(|advice| madvise(extent, advice))
            && syscall!(SYS_mprotect, extent.addr, extent.len, access).is_ok()
    }
}

pub fn is_mapped(extent: Extent) -> bool {
    // SAFETY: on anonymous memory the call does nothing but look for holes.
    let synced = unsafe { syscall!(SYS_msync, extent.addr, extent.len, libc::MS_ASYNC) };
    synced != Err(Errno(libc::ENOMEM))
}

/// Whether `extent`, which is one mapping, is locked in memory. A move would silently unlock it.
fn is_locked(extent: Extent) -> bool {
    let flags = libc::MS_ASYNC | libc::MS_INVALIDATE;
    // SAFETY: on anonymous memory `MS_INVALIDATE` does nothing, but fails with `EBUSY` if locked.
    unsafe { syscall!(SYS_msync, extent.addr, extent.len, flags) }.is_err()
}

pub unsafe fn move_pages(from: Extent, to: usize) -> Result<(), MoveError> {
    // `MREMAP_DONTUNMAP` came with Linux 5.7.
    static MOVES: Probe = Probe::new();
    let supported = MOVES.passes(|first, second| {
        // SAFETY: both pages are the probe's, and are read only while they are mapped. An emulator
        // may make the move and then take its source to be unmapped, and then it cannot write there.
        Some(unsafe {
            mremap(first, second.addr)
                && syscall!(SYS_clock_gettime, libc::CLOCK_MONOTONIC, first.addr + 16).is_ok()
                && (first_byte(first), first_byte(second)) == (0, 1)
        })
    });
    // SAFETY: the caller's contract.
    if !supported || !hooks::allow_release() || !unsafe { clear_marks(from) } {
        return Err(MoveError::Refused);
    }
    check_one_mapping(from)?;
    if is_locked(from) {
        return Err(MoveError::Refused);
    }
    // SAFETY: the caller's contract. The kernel undoes a move of one mapping that fails halfway.
    if !unsafe { mremap(from, to) } {
        return Err(MoveError::Broken);
    }
    if hooks::are_present() {
        // This tells them that the source has lost its pages.
        // SAFETY: the caller owns the source, which is empty now.
        unsafe { discard(from) };
    }
    Ok(())
}

/// The kernel splits a huge page that this advice covers in part. Since Linux 6.12 it then also frees the
/// small pages that hold only zeros.
pub fn split(part: Extent) {
    // SAFETY: this advice changes no byte.
    unsafe { madvise(part, libc::MADV_COLD) };
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 1 << 20;

    /// A source that starts with a seven and a destination, or `None` if pages cannot move here.
    fn ranges() -> Option<(Mapping, Mapping)> {
        let (from, to) = (Mapping::new(LEN).unwrap(), Mapping::new(LEN).unwrap());
        // SAFETY: both were just mapped.
        unsafe {
            move_pages(to.0, from.0.addr).ok()?;
            pointer(from.0.addr).write(7);
        }
        Some((from, to))
    }

    #[test]
    fn a_source_in_two_mappings_is_left_alone_until_it_is_moved_in_parts() {
        let Some((from, to)) = ranges() else { return };
        let half = Extent { len: LEN / 2, ..from.0 };
        // SAFETY: the ranges are this test's.
        unsafe {
            assert!(madvise(half, libc::MADV_RANDOM));
            assert_eq!(move_pages(from.0, to.0.addr), Err(MoveError::Split));
            assert_eq!((first_byte(from.0), first_byte(to.0)), (7, 0));
            assert_eq!(move_pages(half, to.0.addr), Ok(()));
            assert_eq!((first_byte(from.0), first_byte(to.0)), (0, 7));
        }
    }

    #[test]
    fn locked_pages_are_neither_moved_nor_purged() {
        let Some((from, to)) = ranges() else { return };
        let page = Extent { len: page_size(), ..from.0 };
        // SAFETY: the ranges are this test's.
        unsafe {
            assert_eq!(libc::mlock(pointer(page.addr).cast(), page.len), 0);
            assert_eq!(move_pages(page, to.0.addr), Err(MoveError::Refused));
            assert!(!purge(page));
            assert_eq!(first_byte(page), 7);
        }
    }

    #[test]
    fn a_probe_gets_two_pages_of_its_own_and_is_made_once() {
        let (probe, mut pages) = (Probe::new(), None);
        assert!(!probe.passes(|first, second| {
            pages = Some([first, second]);
            Some(false)
        }));
        let [first, second] = pages.unwrap();
        assert_eq!(second, Extent { addr: first.addr + page_size(), len: page_size() });
        // A failed probe may have lost a page to another thread's `mmap`, so it unmaps neither.
        assert!(is_mapped(first) && is_mapped(second));
        assert!(!probe.passes(|_, _| unreachable!()));
    }
}
