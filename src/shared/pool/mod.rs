//! Hands out storages from segments, and hands their chunks out again once no process uses them.
//!
//! Nobody tells a pool that a storage is gone. It reads the counts when it needs room.

mod arena;
mod pages;
mod policy;
mod stock;

use core::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use rustix::process::{Resource, getrlimit};

use self::policy::SMALL_CLASSES;
use self::stock::Stock;
use super::error::Error;
use super::header::{CHUNK, Extent, Layout};
use super::hold::Hold;
use super::namespace::Namespace;
use super::segment::Segment;
use super::{janitor, mapping};
use crate::storage::Storage;

/// A named pool keeps at most this part of a file system warm for each class of sizes. Other pools
/// may need the rest, in a container with a 64 MiB `/dev/shm`.
const SHARES_PER_FILE_SYSTEM: u64 = 8;

/// Under `ulimit -v`, a segment is at most this part of the limit, unless one storage needs more. Its receiver
/// likely has the same limit, and maps the segments of many senders.
const SHARES_PER_ADDRESS_LIMIT: u64 = 1024;

/// Under a limit on segments, a storage gets one to itself unless this many like it would share one.
const MIN_SHARERS: u64 = 4;

/// Makes storages that other processes can be given.
///
/// Storages share a few segments, each one descriptor and one mapping in a process. Once a storage has
/// been dropped everywhere, its memory serves the next, with no page fault on either side. Memory that
/// stays unused goes back to the kernel within the heap's [decay time](crate::set_decay_time).
///
/// Storages may outlive the pool. A forked child can keep using it, and gets segments of its own.
///
/// A pool is not an `Allocator`, because other processes can write its storages. It takes a short lock,
/// but never across a system call that can wait.
///
/// A segment is divided into *chunks* of 64 KiB. Storages under 256 KiB share chunks with others of
/// about their size. A larger one has its own chunks, in huge pages from Linux 6.1. A storage that you
/// keep also keeps its segment's mapping and one or two descriptors.
///
/// ```
/// use tensalloc::shared::Pool;
///
/// let mut batch = Pool::anonymous().zeroed(16)?;
/// assert!(batch.as_slice::<f32>().is_err());
/// // SAFETY: no other process has been given the storage yet.
/// unsafe { batch.as_mut_slice_unchecked::<f32>()? }.fill(0.5);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Chunks that are not reused
///
/// The chunks that a process held when it was killed, exited or called `exec` are reused too. A chunk
/// stays out of use, until its whole segment is freed, only if one of its storages:
///
/// - was sent and never received, was passed as a `Descriptor`, or has a ticket that was lost or
///   redeemed twice;
/// - was being made, sent or dropped at the instant that its process was killed;
/// - was in a process that could not record its references, and then forked or was killed. Recording
///   needs `/proc`, a free descriptor and the right to open the segment, which has room for 255 such
///   processes.
pub struct Pool {
    /// `None` for anonymous segments.
    namespace: Option<Namespace>,
    max_segment: u64,
    /// The most that the segments of one stock may hold.
    budget: u64,
    /// One for each small class, and then one for large storages.
    stocks: [Arc<Stock>; SMALL_CLASSES.len() + 1],
}

impl Pool {
    /// A pool whose storages travel by [`Channel`](super::Channel) or
    /// [`Descriptor`](super::Descriptor). It does not use `/dev/shm`, and cannot leave anything
    /// behind.
    ///
    /// A request beyond all RAM and swap is refused, as on the heap. One that exceeds only the free memory
    /// or a cgroup's limit is not.
    pub fn anonymous() -> Self {
        Self::new(None, u64::MAX)
    }

    /// A pool whose storages travel by [`Ticket`](super::Ticket).
    ///
    /// The pool keeps at most an eighth of the file system for each of its four size classes. A storage
    /// over a 32nd of the file system gets a segment of its own, which is not reused.
    pub fn named(namespace: Namespace) -> Self {
        let budget = namespace.size().map_or(u64::MAX, |size| size / SHARES_PER_FILE_SYSTEM);
        Self::new(Some(namespace), budget)
    }

    fn new(namespace: Option<Namespace>, budget: u64) -> Self {
        let stocks =
            core::array::from_fn(|class| Arc::new(Stock::new(class < SMALL_CLASSES.len())));
        stocks.iter().for_each(janitor::enlist);
        Self { namespace, max_segment: budget, budget, stocks }
    }

    /// Limits the size of the segments that storages share. Many storages then take more descriptors,
    /// and one of over a quarter of the limit gets a segment to itself, which is not reused. With 0, none
    /// share, and a peer can reach only the storages it is given.
    #[must_use]
    pub fn max_segment(mut self, bytes: usize) -> Self {
        self.max_segment = self.max_segment.min(bytes as u64);
        self
    }

    /// A storage of `len` zero bytes.
    pub fn zeroed(&self, len: usize) -> Result<Storage, Error> {
        let (storage, is_zero) = self.make(len as u64)?;
        if !is_zero {
            // SAFETY: as in `copy_of_slice`.
            unsafe { storage.as_ptr().write_bytes(0, len) };
        }
        Ok(storage)
    }

    /// A storage of `len` bytes, for a caller that will write them all. They are zeros, or what earlier
    /// storages of this pool left there.
    pub fn for_overwrite(&self, len: usize) -> Result<Storage, Error> {
        self.make(len as u64).map(|(storage, _)| storage)
    }

    /// A storage that holds a copy of `values`.
    pub fn copy_of_slice<T: Pod>(&self, values: &[T]) -> Result<Storage, Error> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let storage = self.for_overwrite(bytes.len())?;
        // SAFETY: the storage is new and as long as `bytes`, and nothing has been told of it. A
        // peer that strays out of its own storages can change only these plain bytes, which no
        // reference covers.
        unsafe { storage.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(storage)
    }

    /// Gives back now the memory that no storage uses, and says how many bytes that was.
    pub fn trim(&self) -> usize {
        self.stocks.iter().map(|stock| stock.trim() as usize).sum()
    }

    /// Also says whether the bytes are zeros.
    fn make(&self, len: u64) -> Result<(Storage, bool), Error> {
        if len == 0 {
            return Ok((mapping::empty()?, true));
        }
        if len <= self.max_segment / MIN_SHARERS {
            match self.recycle(len) {
                // What is spare may be in the way, and `len` alone may still fit.
                Err(Error::NoSpace { .. }) => drop(self.trim()),
                result => return result,
            }
        }
        let hold = Hold::join(self.create(Layout::whole(len))?, Extent { offset: 0, len })?;
        Ok((hold.into_storage()?, true))
    }

    fn recycle(&self, len: u64) -> Result<(Storage, bool), Error> {
        let stock = &self.stocks[SMALL_CLASSES.partition_point(|&end| end <= len)];
        if self.namespace.is_some() {
            stock.leave_unusable();
        }
        let claim = loop {
            match stock.claim(len) {
                Some(claim) => break claim,
                None => stock.add(self.grow(len, stock.capacity())?, self.budget),
            }
        };
        let hold = Hold::adopt(Arc::clone(&claim.segment), claim.extent);
        if claim.lacks_room {
            pages::fill(&claim)?;
            stock.filled(&claim);
        }
        janitor::attend();
        Ok((hold.into_storage()?, claim.is_zero))
    }

    /// A segment with room for `len` bytes and, unless a limit of the process forbids it, for more.
    fn grow(&self, len: u64, existing: u64) -> Result<Arc<Segment>, Error> {
        let available = mapping::machine_memory();
        if self.namespace.is_none() && len > available {
            return Err(Error::NoSpace { asked: len, available });
        }
        let create =
            |limit| self.create(Layout::recycled(policy::segment_chunks(len, existing, limit)));
        let addresses = getrlimit(Resource::As).current.unwrap_or(u64::MAX);
        create(self.max_segment.min(addresses / SHARES_PER_ADDRESS_LIMIT))
            .or_else(|_| create(CHUNK))
    }

    fn create(&self, layout: Layout) -> Result<Arc<Segment>, Error> {
        match &self.namespace {
            Some(namespace) => namespace.create_pooled(layout),
            None => Segment::anonymous(layout),
        }
    }
}

/// No panic can leave a stock half changed.
impl core::panic::RefUnwindSafe for Pool {}
impl core::panic::UnwindSafe for Pool {}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("namespace", &self.namespace)
            .field("max_segment", &self.max_segment)
            .finish_non_exhaustive()
    }
}
