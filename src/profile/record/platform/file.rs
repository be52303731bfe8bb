//! A file that many threads write through one shared mapping.
//!
//! A store to the mapping is in the page cache at once, so it outlives `_exit`, `exec` and a crash.
//! The file is grown ahead of the stores by appending zeros: that needs no agreement between
//! threads, and makes a full disk fail a system call where a hole would raise `SIGBUS`.
//!
//! No descriptor stays open, since a program may close it and reuse the number for a file of its
//! own.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::ptr;

use super::name::Name;
use crate::sync::{Acquire, AtomicU8, AtomicU64, Relaxed, Release};
use tensalloc_heap::os::process::uncancelled;

/// The longest recording, at some eight billion calls. It is address space, not memory.
const MAX_BYTES: u64 = 256 << 30;

/// Under `ulimit -v`, the mapping takes at most one part in this many.
const ADDRESS_SPACE_SHARE: u64 = 8;

/// The file doubles until it grows by this much at a time: some ten thousand calls for each few
/// system calls. A multiple of every page size.
const GROWTH: usize = 256 << 10;

static ZEROS: [u8; 4096] = [0; 4096];

pub struct MappedFile {
    pub name: Name,
    /// The device and inode, to notice that the name has come to mean another file.
    identity: (u64, u64),
    start: *mut u8,
    capacity: usize,
    /// The file has at least this many bytes on disk.
    backed: AtomicU64,
    /// Pages below this were dropped from the process's resident memory.
    evicted: AtomicU64,
}

impl MappedFile {
    /// Writes `header` to the new, empty `file` and maps it, or else removes it.
    pub fn new(name: Name, mut file: File, header: &[u8]) -> io::Result<Self> {
        let (metadata, (start, capacity)) = without_file_size_signal(|| file.write_all(header))
            .and_then(|()| Ok((file.metadata()?, map(&file)?)))
            .inspect_err(|_| name.remove())?;
        let identity = (metadata.dev(), metadata.ino());
        let (backed, evicted) = (AtomicU64::new(0), AtomicU64::new(0));
        Ok(Self { name, identity, start, capacity, backed, evicted })
    }

    /// Writes a line break and then `line`, at `offset`.
    ///
    /// The break goes first and the line's first byte last. So if the process dies partway, what
    /// is left is NULs after the line before, or a line that starts with a NUL, and the reader
    /// skips both.
    ///
    /// # Safety
    ///
    /// No other call writes these `1 + line.len()` bytes.
    pub unsafe fn write_line(&self, offset: u64, line: &[u8]) -> io::Result<()> {
        let end = offset + 1 + line.len() as u64;
        // Unmodelled Acquire: it pairs with `grow`, so that a page fault sees the file's new length.
        if end > self.backed.load(Acquire) {
            uncancelled(|| self.grow(end))?;
        }
        // SAFETY: `backed` never passes `capacity`, so the bytes are mapped and in the file.
        let place = unsafe { self.start.add(offset as usize) };
        // SAFETY: as above, and the bytes are this call's alone.
        // Unmodelled Release: each store stays after those before it, wherever the thread is killed.
        let store =
            |index, byte| unsafe { AtomicU8::from_ptr(place.add(index)) }.store(byte, Release);
        store(0, b'\n');
        for (index, &byte) in line.iter().enumerate().rev() {
            store(1 + index, byte);
        }
        Ok(())
    }

    /// Cuts off the zeros after `length`. Nothing may be written past it afterwards.
    pub fn truncate(&self, length: u64) -> io::Result<()> {
        self.reopen()?.set_len(length)
    }

    #[cold]
    fn grow(&self, needed: u64) -> io::Result<()> {
        if needed > self.capacity as u64 {
            return Err(io::Error::from_raw_os_error(libc::EFBIG));
        }
        let mut file = self.reopen()?;
        let zeros = [IoSlice::new(&ZEROS); GROWTH / ZEROS.len()];
        let mut length = file.metadata()?.len();
        while length < needed {
            let count = (length as usize / ZEROS.len()).clamp(1, zeros.len());
            match without_file_size_signal(|| file.write_vectored(&zeros[..count])) {
                Ok(0) => return Err(io::Error::from_raw_os_error(libc::ENOSPC)),
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => length = file.metadata()?.len(),
            }
        }
        // Unmodelled Release: it publishes the file's length, which is inside the kernel.
        self.backed.fetch_max(length.min(self.capacity as u64), Release);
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

    fn reopen(&self) -> io::Result<File> {
        let file = self.name.reopen()?;
        let metadata = file.metadata()?;
        if (metadata.dev(), metadata.ino()) != self.identity {
            return Err(io::Error::from_raw_os_error(libc::ENOENT));
        }
        Ok(file)
    }
}

impl Drop for MappedFile {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's, and nothing points into it between calls.
        unsafe { libc::munmap(self.start.cast(), self.capacity) };
    }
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
