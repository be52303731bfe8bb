//! Packs storages into segments.
//!
//! A pool only moves forward through a segment, and never reuses a byte of it. So it needs no word
//! from those who were given its storages: the last holder of a chunk frees the pages, and the
//! kernel frees whatever is left with the segment.

use core::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use super::error::Error;
use super::header::{Extent, Layout};
use super::hold::Hold;
use super::mapping;
use super::namespace::Namespace;
use super::process::{Moment, Process};
use super::segment::Segment;
use crate::storage::lock::Mutex;
use crate::storage::{ALIGN, Storage};

/// A new segment is sized for this many storages like the one that starts it, so that 100,000 fit
/// in a tenth of the usual 1,024 descriptors.
const STORAGES_PER_SEGMENT: u64 = 1024;

/// Spreads the cost of making a segment over tiny storages.
const MIN_SEGMENT: u64 = 2 << 20;

/// Bounds what a count that was left too high can keep from being freed.
const MAX_SEGMENT: u64 = 64 << 20;

/// A segment takes at most this part of a file system, for containers with a 64 MiB `/dev/shm`.
const SEGMENTS_PER_FILE_SYSTEM: u64 = 8;

/// A storage gets a segment to itself unless this many like it would share one.
const MIN_SHARERS: u64 = 4;

/// Room is taken this far ahead: few system calls, and little memory for a pool that is barely used.
const COMMIT_STEP: u64 = 256 << 10;

/// Makes storages that other processes can be given.
///
/// Small storages share a segment, which is one descriptor and one mapping in each process. Its
/// memory is freed 64 KiB at a time, as the storages there are dropped everywhere. Storages may
/// outlive the pool. A forked child can keep using it, and gets segments of its own.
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
pub struct Pool {
    /// `None` for anonymous segments.
    namespace: Option<Namespace>,
    max_segment: u64,
    /// No segment or hold may be dropped under this lock: that can take the table's.
    current: Mutex<Option<Cursor>>,
}

/// The segment being filled.
struct Cursor {
    segment: Arc<Segment>,
    /// Where the next storage starts.
    next: u64,
    /// Room is known to be taken for everything below this.
    committed: u64,
    /// Keeps the last chunk that was used, which the next storage may share.
    tail: Option<Hold>,
    /// The only process that may advance it: a child's copy would hand out the parent's bytes.
    owner: Process,
}

/// A range that is now one caller's, and what must be committed before it is used.
struct Claim {
    segment: Arc<Segment>,
    hold: Hold,
    uncommitted: Option<Extent>,
    /// The cursor's old tail, to be dropped outside the lock.
    _passed: Option<Hold>,
}

impl Cursor {
    fn claim(&mut self, len: u64, now: Moment) -> Option<Claim> {
        let layout = self.segment.layout();
        let (offset, capacity) = (self.next, layout.capacity);
        let end = offset + len;
        if self.owner != now.process || end > capacity {
            return None;
        }
        self.next = end.next_multiple_of(ALIGN as u64);
        let uncommitted = (end > self.committed).then(|| Extent {
            offset: self.committed,
            len: end.next_multiple_of(COMMIT_STEP).min(capacity) - self.committed,
        });
        let hold =
            |offset, len| Hold::first(Arc::clone(&self.segment), Extent { offset, len }, now);
        let chunks_up_to = |len| layout.chunks(Extent { offset: 0, len });
        let has_moved_on = chunks_up_to(end) != chunks_up_to(offset);
        Some(Claim {
            segment: Arc::clone(&self.segment),
            hold: hold(offset, len),
            uncommitted,
            _passed: has_moved_on.then(|| self.tail.replace(hold(end - 1, 1))).flatten(),
        })
    }
}

impl Pool {
    /// A pool whose storages travel by [`Channel`](super::Channel) or
    /// [`Descriptor`](super::Descriptor). It does not use `/dev/shm`, and cannot leave anything
    /// behind.
    pub fn anonymous() -> Self {
        Self { namespace: None, max_segment: MAX_SEGMENT, current: Mutex::new(None) }
    }

    /// A pool whose storages travel by [`Ticket`](super::Ticket).
    pub fn named(namespace: Namespace) -> Self {
        let share = namespace.size().map_or(u64::MAX, |size| size / SEGMENTS_PER_FILE_SYSTEM);
        let max_segment = share.min(MAX_SEGMENT);
        Self { namespace: Some(namespace), max_segment, current: Mutex::new(None) }
    }

    /// Lowers the size of the segments that storages share, from 64 MiB. Many storages then take
    /// more descriptors. With 0, none share, and a peer can reach only the storages it is given.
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
        Hold::join(self.create(Layout::whole(len))?, Extent { offset: 0, len })?.into_storage()
    }

    /// A storage that holds a copy of `values`.
    pub fn copy_of_slice<T: Pod>(&self, values: &[T]) -> Result<Storage, Error> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let storage = self.zeroed(bytes.len())?;
        // SAFETY: the storage is new and as long as `bytes`, and nothing has been told of it. A
        // peer that strays out of its own storages can change only these plain bytes, which no
        // reference covers.
        unsafe { storage.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(storage)
    }

    fn pack(&self, len: u64) -> Result<Storage, Error> {
        if self.namespace.is_some() {
            self.leave_if_cut_short();
        }
        let Claim { segment, hold, uncommitted, _passed } = self.claim(len)?;
        if let Some(extent) = uncommitted {
            segment.commit(extent)?;
            self.current.with(|cursor| {
                let same = cursor.as_mut().filter(|cursor| Arc::ptr_eq(&cursor.segment, &segment));
                if let Some(cursor) = same {
                    cursor.committed = cursor.committed.max(extent.offset + extent.len);
                }
            });
        }
        hold.into_storage()
    }

    fn leave_if_cut_short(&self) {
        let segment = self.current.with(|cursor| Some(Arc::clone(&cursor.as_ref()?.segment)));
        if segment.is_some_and(|segment| segment.verify_length().is_err()) {
            drop(self.current.with(Option::take));
        }
    }

    fn claim(&self, len: u64) -> Result<Claim, Error> {
        // A segment that is ready to take over. It is made, and the one that it replaces or loses
        // to is dropped, outside the lock.
        let mut spare = None;
        let now = Moment::now();
        loop {
            let (claim, _replaced) = self.current.with(|cursor| {
                if let Some(claim) = cursor.as_mut().and_then(|cursor| cursor.claim(len, now)) {
                    return (Some(claim), None);
                }
                let Some(segment) = spare.take() else {
                    return (None, None);
                };
                let mut new =
                    Cursor { segment, next: 0, committed: 0, tail: None, owner: now.process };
                (new.claim(len, now), cursor.replace(new))
            });
            if let Some(claim) = claim {
                return Ok(claim);
            }
            let capacity = (len * STORAGES_PER_SEGMENT).max(MIN_SEGMENT).min(self.max_segment);
            spare = Some(self.create(Layout::chunked(capacity))?);
        }
    }

    fn create(&self, layout: Layout) -> Result<Arc<Segment>, Error> {
        match &self.namespace {
            Some(namespace) => namespace.create_pooled(layout),
            None => Segment::anonymous(layout),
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

/// Whether more storages from `segment` are likely to follow one of `len` bytes.
pub fn has_neighbours(segment: &Segment, len: u64) -> bool {
    let Layout { capacity, chunked } = segment.layout();
    chunked || capacity <= MAX_SEGMENT && len <= capacity / MIN_SHARERS
}
