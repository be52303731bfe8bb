//! Packs storages into segments.
//!
//! A pool only moves forward through a segment, and never reuses a byte of it. So there is no
//! count per storage for a killed process to leave too high, or for a fork to leave too low: the
//! kernel frees the segment with its last holder.

use core::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use super::error::Error;
use super::mapping;
use super::namespace::Namespace;
use super::process::Process;
use super::segment::{Extent, Segment};
use crate::storage::lock::Mutex;
use crate::storage::{ALIGN, Storage};

/// A new segment is sized for this many storages like the one that starts it, so that 100,000 fit
/// in a tenth of the usual 1,024 descriptors.
const STORAGES_PER_SEGMENT: u64 = 1024;

/// Spreads the cost of making a segment over tiny storages.
const MIN_SEGMENT: u64 = 2 << 20;

/// Bounds what one surviving storage can keep from being freed.
const MAX_SEGMENT: u64 = 64 << 20;

/// A segment takes at most this part of a file system, for containers with a 64 MiB `/dev/shm`.
const SEGMENTS_PER_FILE_SYSTEM: u64 = 8;

/// A storage gets a segment to itself unless this many like it would share one.
const MIN_SHARERS: u64 = 4;

/// Room is taken this far ahead: few system calls, and little memory for a pool that is barely used.
const COMMIT_STEP: u64 = 256 << 10;

/// Makes storages that other processes can be given.
///
/// Small storages share a segment, which is one descriptor and one mapping in each process. It is
/// freed when all of them are dropped everywhere, so take long-lived storages from a pool of their
/// own. Storages may outlive the pool. A forked child can keep using it, and gets segments of its
/// own.
pub struct Pool {
    /// `None` for anonymous segments.
    namespace: Option<Namespace>,
    max_segment: u64,
    /// No segment may be dropped under this lock, since that takes the table's.
    current: Mutex<Option<Cursor>>,
}

/// The segment being filled.
struct Cursor {
    segment: Arc<Segment>,
    /// Where the next storage starts.
    next: u64,
    /// Room is known to be taken for everything below this.
    committed: u64,
    /// The only process that may advance it: a child's copy would hand out the parent's bytes.
    owner: Process,
}

/// A range that is now one caller's, and what must be committed before it is used.
struct Claim {
    segment: Arc<Segment>,
    offset: u64,
    uncommitted: Option<Extent>,
}

impl Cursor {
    fn claim(&mut self, len: u64, process: Process) -> Option<Claim> {
        let (offset, capacity) = (self.next, self.segment.capacity());
        let end = offset + len;
        if self.owner != process || end > capacity {
            return None;
        }
        self.next = end.next_multiple_of(ALIGN as u64);
        let uncommitted = (end > self.committed).then(|| Extent {
            offset: self.committed,
            len: end.next_multiple_of(COMMIT_STEP).min(capacity) - self.committed,
        });
        Some(Claim {
            segment: Arc::clone(&self.segment),
            offset,
            uncommitted,
        })
    }
}

impl Pool {
    /// A pool whose storages travel by [`Channel`](super::Channel) or
    /// [`Descriptor`](super::Descriptor). It does not use `/dev/shm`, and cannot leave anything
    /// behind.
    pub fn anonymous() -> Self {
        Self {
            namespace: None,
            max_segment: MAX_SEGMENT,
            current: Mutex::new(None),
        }
    }

    /// A pool whose storages travel by [`Ticket`](super::Ticket).
    pub fn named(namespace: Namespace) -> Self {
        let share = namespace
            .size()
            .map_or(u64::MAX, |size| size / SEGMENTS_PER_FILE_SYSTEM);
        let max_segment = share.min(MAX_SEGMENT);
        Self {
            namespace: Some(namespace),
            max_segment,
            current: Mutex::new(None),
        }
    }

    /// Lowers the size of the segments that storages share, from 64 MiB. A surviving storage then
    /// keeps less memory alive, and many storages take more descriptors. With 0, none share.
    #[must_use]
    pub fn max_segment(mut self, bytes: usize) -> Self {
        self.max_segment = self.max_segment.min(bytes as u64);
        self
    }

    /// A storage of `len` zero bytes.
    pub fn zeroed(&self, len: usize) -> Result<Storage, Error> {
        let len = len as u64;
        if len == 0 {
            return mapping::empty();
        }
        if len <= self.max_segment / MIN_SHARERS {
            match self.pack(len) {
                // Letting go of the segment may free it, and `len` alone may still fit.
                Err(Error::NoSpace { .. }) => drop(self.current.with(Option::take)),
                result => return result,
            }
        }
        self.create(len, len)?.storage(Extent { offset: 0, len })
    }

    /// A storage that holds a copy of `values`.
    pub fn copy_of_slice<T: Pod>(&self, values: &[T]) -> Result<Storage, Error> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let storage = self.zeroed(bytes.len())?;
        // SAFETY: the storage is new and as long as `bytes`, and nothing has been told of it. A
        // peer that strays out of its own storages can change only these plain bytes, which no
        // reference covers.
        unsafe {
            storage
                .as_ptr()
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        Ok(storage)
    }

    fn pack(&self, len: u64) -> Result<Storage, Error> {
        let Claim {
            segment,
            offset,
            uncommitted,
        } = self.claim(len)?;
        if let Some(extent) = uncommitted {
            segment.commit(extent)?;
            self.current.with(|cursor| {
                let same = cursor
                    .as_mut()
                    .filter(|cursor| Arc::ptr_eq(&cursor.segment, &segment));
                if let Some(cursor) = same {
                    cursor.committed = cursor.committed.max(extent.offset + extent.len);
                }
            });
        }
        segment.storage(Extent { offset, len })
    }

    fn claim(&self, len: u64) -> Result<Claim, Error> {
        // A segment that is ready to take over. It is made, and the one that it replaces or loses
        // to is dropped, outside the lock.
        let mut spare = None;
        let process = Process::current();
        loop {
            let (claim, _replaced) = self.current.with(|cursor| {
                if let Some(claim) = cursor
                    .as_mut()
                    .and_then(|cursor| cursor.claim(len, process))
                {
                    return (Some(claim), None);
                }
                let Some(segment) = spare.take() else {
                    return (None, None);
                };
                let mut new = Cursor {
                    segment,
                    next: 0,
                    committed: 0,
                    owner: process,
                };
                (new.claim(len, process), cursor.replace(new))
            });
            if let Some(claim) = claim {
                return Ok(claim);
            }
            let capacity = (len * STORAGES_PER_SEGMENT)
                .max(MIN_SEGMENT)
                .min(self.max_segment);
            spare = Some(self.create(capacity, 0)?);
        }
    }

    fn create(&self, capacity: u64, committed: u64) -> Result<Arc<Segment>, Error> {
        match &self.namespace {
            Some(namespace) => namespace.create_pooled(capacity, committed),
            None => Segment::anonymous(capacity, committed),
        }
    }
}

/// No panic can leave a cursor half changed.
impl core::panic::RefUnwindSafe for Pool {}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("namespace", &self.namespace)
            .field("max_segment", &self.max_segment)
            .finish_non_exhaustive()
    }
}

/// Whether a pool could have packed a storage of `len` bytes into `segment` among others.
pub fn has_neighbours(segment: &Segment, len: u64) -> bool {
    segment.capacity() <= MAX_SEGMENT && len <= segment.capacity() / MIN_SHARERS
}
