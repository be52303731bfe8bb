//! The memory of the sampler's tables. It is mapped once and never unmapped, so that no thread has to wait
//! for the others before it stops or restarts sampling.
//!
//! The calls are raw, because a library's hook on `mmap` may allocate or lock.

use std::os::fd::AsFd;
use std::ptr;

use rustix::io;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::profile::sampler::tables::{LiveBlocks, Log, Readiness};
use crate::sync::AtomicU64;

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
pub const LOG_BYTES: usize = Log::WORDS * 8;
/// The log, the live blocks, and their readiness.
const WORDS: usize = Log::WORDS + LiveBlocks::WORDS + 1;

#[derive(Clone, Copy)]
pub struct Mapping(&'static [AtomicU64; WORDS]);

impl Mapping {
    pub fn new() -> io::Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new mapping replaces nothing.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), WORDS * 8, ACCESS, flags) }?;
        // The tables are sparse. A kernel without huge pages refuses, which is as good.
        // SAFETY: the advice changes no content.
        let _ = unsafe { mm::madvise(start, WORDS * 8, Advice::LinuxNoHugepage) };
        // SAFETY: the words are zeros, and are mapped for good.
        unsafe { start.cast::<[AtomicU64; WORDS]>().as_ref() }.map(Self).ok_or(io::Errno::NOMEM)
    }

    pub fn as_ptr(self) -> *mut AtomicU64 {
        self.0.as_ptr().cast_mut()
    }

    pub fn log(self) -> Log<'static> {
        Log::new(&self.0[..Log::WORDS])
    }

    pub fn live(self) -> LiveBlocks<'static> {
        LiveBlocks::new(&self.0[Log::WORDS..])
    }

    pub fn readiness(self) -> Readiness<'static> {
        Readiness(&self.0[WORDS - 1])
    }

    /// Zeroes the tables, and gives their pages back.
    pub fn clear(self) -> io::Result<()> {
        // SAFETY: to a thread that still uses the tables, this is as if another had stored zeros.
        unsafe { mm::madvise(self.as_ptr().cast(), WORDS * 8, Advice::LinuxDontNeed) }
    }

    /// Has every kind of fork give its child no live blocks, since they are counted in the parent.
    pub fn wipe_live_on_fork(self) -> io::Result<()> {
        let live = &self.0[Log::WORDS..];
        // SAFETY: as above.
        unsafe {
            mm::madvise(live.as_ptr().cast_mut().cast(), live.len() * 8, Advice::LinuxWipeOnFork)
        }
    }

    /// Makes the log a part of `file`, which cannot shrink.
    pub fn share_log(self, file: impl AsFd, offset: u64) -> io::Result<()> {
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: it replaces only the log's own pages, with zeros.
        unsafe { mm::mmap(self.as_ptr().cast(), LOG_BYTES, ACCESS, flags, file, offset) }.map(drop)
    }
}
