//! A segment: a header and data in one file, mapped once in each process that holds it.

use core::ops::Range;
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{MemfdFlags, Mode, OFlags, SealFlags, StatFs};

use super::books::Books;
use super::chunk::Chunks;
use super::error::{Context, Error, Refusal};
use super::header::{DATA_AT, Extent, Header, Kind, Layout, MAX_SEGMENT, POOL_LEDGER};
use super::holder::Holder;
use super::lease::{self, Lease};
use super::name::{self, Name};
use super::weight::{Weight, random};
use super::{lock, mapping, table};
use crate::storage::Storage;

/// Which segment a file holds. The kernel vouches for the inode, so a peer cannot pass one segment
/// off as another; the id covers inode numbers that wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    id: u64,
    device: u64,
    inode: u64,
}

impl Identity {
    pub fn new(metadata: &Metadata, id: u64) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino(), id }
    }

    /// The first, in their order, of those with this id.
    pub fn least(id: u64) -> Self {
        Self { id, device: 0, inode: 0 }
    }

    pub fn id(self) -> u64 {
        self.id
    }
}

/// This process's hold on a segment. The fields drop in order: the mapping and the descriptor each
/// keep the file's lock, which must be gone before the name is swept.
#[derive(Debug)]
pub struct Segment {
    books: Books,
    holder: Holder,
    /// The description that has a named segment's locks, which on overlayfs a mapping does not keep.
    _locked: Option<Arc<File>>,
    name: Option<Name>,
    identity: Identity,
}

impl Segment {
    /// A new anonymous segment.
    pub fn anonymous(layout: Layout) -> Result<Arc<Self>, Error> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file =
            File::from(rustix::fs::memfd_create("tensalloc", flags).context("make a memfd")?);
        rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR).context("set a segment's mode")?;
        let id = initialise(&file, layout)?;
        let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        rustix::fs::fcntl_add_seals(&file, seals).context("seal a segment")?;
        Ok(Self::map_new(file, layout, id)?.publish(None))
    }

    /// A new segment in an unlinked, held `file`, which is then linked at `path(id)`.
    pub fn named(
        file: File,
        layout: Layout,
        path: impl FnOnce(u64) -> PathBuf,
    ) -> Result<Arc<Self>, Error> {
        let id = initialise(&file, layout)?;
        let segment = Self::map_new(file, layout, id)?;
        let path = path(id);
        name::link(&segment.file(), &path)?;
        Ok(segment.publish(Some(Name(path))))
    }

    /// The anonymous segment behind a descriptor from elsewhere.
    pub fn from_descriptor(file: File) -> Result<Arc<Self>, Error> {
        if !is_dependable(&file) {
            return Err(Refusal::Unsealed.into());
        }
        Self::attach(file, None)
    }

    /// Checks a file that another process made, and maps it unless it is mapped already.
    pub fn attach(file: File, name: Option<Name>) -> Result<Arc<Self>, Error> {
        // Bound in this order, an early return closes the file before it sweeps the name.
        let name = name;
        let file = file;
        let header = Header::read(&file)?;
        let metadata = file.metadata().context("examine a segment")?;
        check_length(&metadata, header.layout)?;
        // Its ledgers take memory in proportion to its size, even if the file has none.
        if header.layout.kind == Kind::Recycled
            && header.layout.capacity > mapping::machine_memory().saturating_add(2 * MAX_SEGMENT)
        {
            return Err(Refusal::Foreign.into());
        }
        if let Some(segment) = table::find(Identity::new(&metadata, header.id)) {
            return Ok(segment);
        }
        // A descriptor from a peer has that peer's lease, which a mapping of it would prolong.
        let is_leased = name.is_none() && header.layout.kind == Kind::Recycled;
        let file = if is_leased { lock::reopen(&file).unwrap_or(file) } else { file };
        Ok(Self::map(file, header.layout, header.id)?.publish(name))
    }

    fn map_new(file: File, layout: Layout, id: u64) -> Result<Self, Error> {
        let segment = Self::map(file, layout, id)?;
        if layout.kind == Kind::Recycled {
            Lease::open_pool_ledger(&segment.books, &segment.file())?;
        }
        Ok(segment)
    }

    fn map(file: File, layout: Layout, id: u64) -> Result<Self, Error> {
        let identity = Identity::new(&file.metadata().context("examine a segment")?, id);
        let books = Books::map(&file, layout)?;
        Ok(Self { books, holder: Holder::new(file), _locked: None, name: None, identity })
    }

    fn publish(mut self, name: Option<Name>) -> Arc<Self> {
        self._locked = name.is_some().then(|| self.file());
        self.name = name;
        let segment = Arc::new(self);
        table::insert(&segment);
        segment
    }

    /// The segment that a storage, or a view of one, lies in. An empty storage needs none.
    pub fn locate(storage: &Storage) -> Result<Option<(Arc<Self>, Extent)>, Error> {
        if storage.is_empty() {
            return Ok(None);
        }
        Self::containing(storage.as_ptr().addr(), storage.len()).ok_or(Error::NotShared).map(Some)
    }

    /// The segment whose data has `len` bytes at `address`.
    pub fn containing(address: usize, len: usize) -> Option<(Arc<Self>, Extent)> {
        let segment = table::at_or_below(address)?;
        let offset = address.checked_sub(segment.address())?;
        let extent = Extent { offset: offset as u64, len: len as u64 };
        segment.layout().check(extent).ok().map(|()| (segment, extent))
    }

    /// Takes the room for `extent`.
    pub fn commit(&self, extent: Extent) -> Result<(), Error> {
        self.layout().check(extent)?;
        mapping::commit(&self.file(), DATA_AT + extent.offset, extent.len)
    }

    /// Makes sure that the header and the counts can be touched. No seal stops a named segment's
    /// file from being cut short.
    pub fn verify_length(&self) -> Result<(), Error> {
        if self.name.is_some() {
            let metadata = self.file().metadata().context("examine a segment")?;
            check_length(&metadata, self.layout())?;
        }
        Ok(())
    }

    /// Makes sure that `extent` of a named segment can be touched too. A peer may point at a part
    /// that has no room yet.
    pub fn verify(&self, extent: Extent) -> Result<(), Error> {
        let metadata = self.file().metadata().context("examine a segment")?;
        check_length(&metadata, self.layout())?;
        let has_holes = metadata.blocks().saturating_mul(512) < metadata.len();
        if has_holes { self.commit(extent) } else { Ok(self.layout().check(extent)?) }
    }

    /// Checks `extent`, and adds a reference to all its chunks or to none.
    pub fn retain(&self, extent: Extent, weight: Weight) -> Result<(), Refusal> {
        self.layout().check(extent)?;
        let is_held =
            self.with_chunks(|chunks| chunks.retain(self.layout().chunks(extent), weight));
        if is_held { Ok(()) } else { Err(Refusal::Released) }
    }

    /// Takes a reference that is in no ledger off the chunks of an `extent` that is in bounds.
    pub fn release(&self, extent: Extent, weight: Weight) {
        self.with_chunks(|chunks| chunks.release(self.layout().chunks(extent), |_| Some(weight)));
    }

    /// Enters a storage's reference in this process's ledger, and says whether it could.
    pub fn enter(&self, chunks: Range<usize>) -> bool {
        self.layout().kind == Kind::Recycled && self.holder.enter(&self.books, chunks)
    }

    /// Takes off a reference that was entered.
    pub fn release_entered(&self, chunks: Range<usize>) {
        self.holder.release(&self.books, chunks);
    }

    /// Changes whenever a part of `extent`, which the caller holds, is handed out again.
    pub fn stamp(&self, extent: Extent) -> u64 {
        self.with_chunks(|chunks| chunks.stamp(self.layout().chunks(extent)))
    }

    /// Whether a pool may still hand out storages from it.
    pub fn is_open(&self) -> bool {
        lease::is_open(&self.books, POOL_LEDGER)
    }

    /// Takes off the references of processes that are gone.
    pub fn sweep(&self) {
        let own = self.holder.ledger();
        self.sweep_ledgers(|index| Some(index) != own);
    }

    /// As [`sweep`](Self::sweep), for the pool's references alone.
    pub fn sweep_pool(&self) {
        self.sweep_ledgers(|index| index == POOL_LEDGER);
    }

    fn sweep_ledgers(&self, wanted: impl Fn(usize) -> bool) {
        if self.verify_length().is_ok() {
            lease::sweep(&self.books, &self.file(), wanted);
        }
    }

    pub fn with_chunks<R>(&self, work: impl FnOnce(Chunks<'_>) -> R) -> R {
        self.books.with_chunks(&self.file(), work)
    }

    pub fn books(&self) -> &Books {
        &self.books
    }

    /// Where its data starts.
    pub fn address(&self) -> usize {
        self.books.data(0).addr().get()
    }

    pub fn layout(&self) -> Layout {
        self.books.layout()
    }

    pub fn file(&self) -> Arc<File> {
        self.holder.file()
    }

    pub fn identity(&self) -> Identity {
        self.identity
    }

    pub fn path(&self) -> Option<&Path> {
        self.name.as_ref().map(|name| name.0.as_path())
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        table::remove(self);
    }
}

/// Sizes a new file, writes its header, and returns its id. Takes the room for all of it but a
/// recycled segment's data and ledgers.
fn initialise(file: &File, layout: Layout) -> Result<u64, Error> {
    let len = layout.file_len();
    mapping::check_length_limit(len)?;
    if layout.kind == Kind::Recycled {
        let (start, end) = (layout.counts().start, layout.opened().end);
        mapping::commit(file, 0, DATA_AT)?;
        mapping::commit(file, start, end - start)?;
    } else {
        let (asked, available) = (layout.capacity, mapping::available(file));
        if asked > available {
            return Err(Error::NoSpace { asked, available });
        }
        mapping::commit(file, 0, len).map_err(|error| match error {
            Error::NoSpace { available, .. } => Error::NoSpace { asked, available },
            other => other,
        })?;
    }
    file.set_len(len).context("size a segment")?;
    let id = random()?;
    Header::write(file, layout, id)?;
    Ok(id)
}

/// Whether `file` is writable memory that no peer can take away from under a mapping.
fn is_dependable(file: &File) -> bool {
    let read_only = SealFlags::WRITE | SealFlags::FUTURE_WRITE;
    let sealed =
        |seals: SealFlags| seals.contains(SealFlags::SHRINK) && !seals.intersects(read_only);
    // A hugetlb memfd has seals too, but a hole punched in it may be impossible to fill again.
    #[allow(clippy::unnecessary_cast, reason = "the types vary with the target")]
    let tmpfs = |system: StatFs| system.f_type as u32 == libc::TMPFS_MAGIC as u32;
    rustix::fs::fcntl_get_seals(file).is_ok_and(sealed)
        && rustix::fs::fstatfs(file).is_ok_and(tmpfs)
        && rustix::fs::fcntl_getfl(file).is_ok_and(|flags| flags & OFlags::RWMODE == OFlags::RDWR)
}

fn check_length(metadata: &Metadata, layout: Layout) -> Result<(), Refusal> {
    let (expected, actual) = (layout.file_len(), metadata.len());
    if actual < expected { Err(Refusal::Truncated { expected, actual }) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On a full tmpfs, a write to a table that had no room would be SIGBUS.
    #[test]
    fn room_is_taken_for_each_table_before_it_is_written() {
        let file = File::from(rustix::fs::memfd_create("tables", MemfdFlags::CLOEXEC).unwrap());
        let (layout, room) =
            (Layout::recycled(1 << 16), || file.metadata().unwrap().blocks() * 512);
        let id = initialise(&file, layout).unwrap();
        assert!(room() >= layout.opened().end - layout.counts().start);
        let _segment = Segment::map_new(file.try_clone().unwrap(), layout, id).unwrap();
        assert!(room() >= layout.ledger(POOL_LEDGER).end - layout.counts().start);
    }
}
