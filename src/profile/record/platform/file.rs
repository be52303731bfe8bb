//! A file that many threads write through one shared mapping.
//!
//! What is copied to the mapping is in the page cache at once, so it outlives `_exit`, `exec` and a
//! crash. The file is grown ahead of the lines by appending zeros, which needs no agreement between
//! threads.
//!
//! Only the kernel touches the mapping. Anyone may truncate the file at any instant, and a disk may
//! fill or fail: a store would then raise `SIGBUS`, where a system call returns an error.
//!
//! No descriptor stays open, since a program may close it and reuse the number for a file of its
//! own.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::ptr;

use super::name::{self, Name};
use crate::profile::record::backed::Backed;
use crate::sync::{AtomicU64, Relaxed};
use tensalloc_heap::os::process::uncancelled;

/// The kind of error that says that the file no longer holds what was written to it.
pub const TRUNCATED: io::ErrorKind = io::ErrorKind::UnexpectedEof;

/// The longest recording, at some eight billion calls. It is address space, not memory.
const MAX_BYTES: u64 = 256 << 30;

/// Under `ulimit -v`, the mapping takes at most one part in this many.
const ADDRESS_SPACE_SHARE: u64 = 8;

/// The file doubles until it grows by this much at a time: some ten thousand calls for each few
/// system calls. A multiple of every page size.
const GROWTH: usize = 256 << 10;

/// The smallest size of a page. A write that is cut short by a fatal signal ends at such a boundary.
const PAGE: usize = 4096;

static ZEROS: [u8; PAGE] = [0; PAGE];

pub struct MappedFile {
    pub name: Name,
    /// The device and inode, to notice that the name has come to mean another file.
    identity: (u64, u64),
    /// The process that the header names.
    pub process: u32,
    start: *mut u8,
    capacity: usize,
    backed: Backed,
    /// Pages below this were dropped from the process's resident memory.
    evicted: AtomicU64,
}

impl MappedFile {
    /// Writes the header of `process` to the new, empty `file` and maps it, or else removes it.
    pub fn new(name: Name, mut file: File, process: u32) -> io::Result<Self> {
        let header = name::header(process);
        let (metadata, (start, capacity)) =
            without_file_size_signal(|| file.write_all(header.as_bytes()))
                .and_then(|()| Ok((file.metadata()?, map(&file)?)))
                .inspect_err(|_| name.remove())?;
        let identity = (metadata.dev(), metadata.ino());
        let (backed, evicted) = Default::default();
        Ok(Self { name, identity, process, start, capacity, backed, evicted })
    }

    /// Writes `line`, which starts with a line break and is shorter than a page, at `offset`.
    ///
    /// A part that lies in the next page goes first. So if the process dies partway, that part
    /// follows a NUL, and the reader skips it.
    pub fn write_line(&self, offset: u64, line: &[u8]) -> io::Result<()> {
        let end = offset + line.len() as u64;
        if end > self.backed.get() {
            uncancelled(|| self.grow(end))?;
        }
        let (head, tail) = line.split_at(line.len().min(PAGE - offset as usize % PAGE));
        if !tail.is_empty() {
            self.write_at(offset + head.len() as u64, tail)?;
        }
        self.write_at(offset, head)
    }

    /// Cuts off the zeros after `length`. Nothing may be written past it afterwards.
    pub fn trim(&self, length: u64) -> io::Result<()> {
        let file = self.reopen(0, length)?;
        without_file_size_signal(|| file.set_len(length))?;
        self.check(&file, length).map(drop)
    }

    /// Writes within the part of the file that is backed.
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        // SAFETY: `backed` never passes `capacity`, so the place is in the mapping, to which no
        // reference points. The recorder keeps forked children away.
        if unsafe { try_copy(self.process, bytes, self.start.add(offset as usize)) } {
            return Ok(());
        }
        // A descriptor tells what is wrong with the file, or writes it if nothing is.
        uncancelled(|| {
            let file = self.reopen(0, offset + bytes.len() as u64)?;
            without_file_size_signal(|| file.write_all_at(bytes, offset))
        })
    }

    #[cold]
    fn grow(&self, needed: u64) -> io::Result<()> {
        if needed > self.capacity as u64 {
            return Err(io::Error::from_raw_os_error(libc::EFBIG));
        }
        // No check asks for more than `needed`: another thread may have trimmed the file to that.
        let written = needed.min(self.backed.get());
        let mut file = self.reopen(libc::O_APPEND, written)?;
        let zeros = [IoSlice::new(&ZEROS); GROWTH / PAGE];
        let mut length = file.metadata()?.len();
        while length < needed {
            let count = (length as usize / PAGE).clamp(1, zeros.len());
            match without_file_size_signal(|| file.write_vectored(&zeros[..count])) {
                Ok(0) => return Err(io::Error::from_raw_os_error(libc::ENOSPC)),
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                appended => {
                    let grown = length + appended.unwrap_or(0) as u64;
                    length = self.check(&file, needed.min(grown))?;
                }
            }
        }
        self.backed.raise(length.min(self.capacity as u64));
        // A step behind, or the lines now being written would fault pages back in for good.
        self.evict(needed.saturating_sub(GROWTH as u64));
        Ok(())
    }

    /// Keeps the recording from adding to the resident memory of the program that it measures.
    fn evict(&self, below: u64) {
        let end = below - below % GROWTH as u64;
        let start = self.evicted.fetch_max(end, Relaxed);
        if start < end {
            // SAFETY: the range is in the mapping. The mapping is shared, so no data is lost, and a
            // writer that is still there faults its page in again.
            unsafe {
                let pages = self.start.add(start as usize).cast();
                libc::madvise(pages, (end - start) as usize, libc::MADV_DONTNEED);
            }
        }
    }

    /// Opens the file with `flags`, and checks that it still has its first `length` bytes.
    fn reopen(&self, flags: c_int, length: u64) -> io::Result<File> {
        let file = self.name.open(flags)?;
        self.check(&file, length)?;
        Ok(file)
    }

    /// The length of `file`, if it is this recording and has at least `length` bytes. The header
    /// shows a truncation that something has since filled in.
    fn check(&self, file: &File, length: u64) -> io::Result<u64> {
        let metadata = file.metadata()?;
        if (metadata.dev(), metadata.ino()) != self.identity {
            return Err(io::Error::from_raw_os_error(libc::ENOENT));
        }
        if metadata.len() < length || name::writer(file) != Some(self.process) {
            return Err(TRUNCATED.into());
        }
        Ok(metadata.len())
    }
}

impl Drop for MappedFile {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's, and nothing points into it between calls.
        unsafe { libc::munmap(self.start.cast(), self.capacity) };
    }
}

/// Has the kernel copy `bytes` to `place`, and says whether it did. It does not if the page is gone,
/// if the main thread has ended, or if a sandbox or an emulator lacks the call.
///
/// # Safety
///
/// This memory is that of `process`. `place` is mapped for that many bytes, which no reference
/// covers.
#[cfg(target_os = "linux")]
unsafe fn try_copy(process: u32, bytes: &[u8], place: *mut u8) -> bool {
    let from = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let to = libc::iovec { iov_base: place.cast(), iov_len: bytes.len() };
    // SAFETY: the call reads `bytes` and writes `place`.
    let copied = unsafe { libc::process_vm_readv(process.cast_signed(), &to, 1, &from, 1, 0) };
    copied == bytes.len() as isize
}

/// Other systems write every line through a descriptor.
#[cfg(not(target_os = "linux"))]
unsafe fn try_copy(_process: u32, _bytes: &[u8], _place: *mut u8) -> bool {
    false
}

/// Maps as much as the file may ever hold, so that the mapping never has to move.
fn map(file: &File) -> io::Result<(*mut u8, usize)> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the call writes only to `limit`.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) };
    let mut capacity = MAX_BYTES.min(limit.rlim_cur / ADDRESS_SPACE_SHARE) as usize;
    loop {
        let (access, descriptor) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let start = unsafe {
            libc::mmap(ptr::null_mut(), capacity, access, libc::MAP_SHARED, descriptor, 0)
        };
        if start != libc::MAP_FAILED {
            return Ok((start.cast(), capacity));
        }
        capacity /= 2;
        if capacity < GROWTH {
            return Err(io::Error::last_os_error());
        }
    }
}

/// Makes a write past `ulimit -f` an error, where `SIGXFSZ` would kill the program.
fn without_file_size_signal<T>(write: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let [mut signal, mut saved, mut pending] = [MaybeUninit::<libc::sigset_t>::zeroed(); 3];
    // SAFETY: each call is given valid pointers to sets, and changes only this thread's signals.
    // `sigwait` returns at once, since the signal is pending.
    unsafe {
        libc::sigemptyset(signal.as_mut_ptr());
        libc::sigaddset(signal.as_mut_ptr(), libc::SIGXFSZ);
        libc::pthread_sigmask(libc::SIG_BLOCK, signal.as_ptr(), saved.as_mut_ptr());
        let result = write();
        if result.is_err()
            && libc::sigpending(pending.as_mut_ptr()) == 0
            && libc::sigismember(pending.as_ptr(), libc::SIGXFSZ) == 1
        {
            libc::sigwait(signal.as_ptr(), &mut 0);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, saved.as_ptr(), ptr::null_mut());
        result
    }
}
