//! A segment: a header and data in one file, mapped once in each process that holds it.

use core::ptr::NonNull;
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{MemfdFlags, Mode, OFlags, SealFlags, StatFs};
use rustix::mm::MapFlags;

use super::chunk::Count;
use super::error::{Context, Error, Refusal};
use super::header::{DATA_AT, Extent, Header, Layout, TRANSIT_AT};
use super::mapping::{self, Mapping};
use super::name::{self, Name};
use super::table;
use super::transit::Transit;
use super::weight::random;
use crate::storage::Storage;

/// Which segment a file holds. The kernel vouches for the inode, so a peer cannot pass one segment
/// off as another; the id covers inode numbers that wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    device: u64,
    inode: u64,
    id: u64,
}

impl Identity {
    pub fn new(metadata: &Metadata, id: u64) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino(), id }
    }

    pub fn id(self) -> u64 {
        self.id
    }
}

/// This process's hold on a segment. The fields drop in order: the mapping and the descriptor each
/// keep the file's lock, which must be gone before the name is swept.
#[derive(Debug)]
pub struct Segment {
    mapping: Mapping,
    file: File,
    name: Option<Name>,
    identity: Identity,
    layout: Layout,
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
        Ok(Self::map(file, layout, id)?.publish(None))
    }

    /// A new segment in an unlinked, held `file`, which is then linked at `path(id)`.
    pub fn named(
        file: File,
        layout: Layout,
        path: impl FnOnce(u64) -> PathBuf,
    ) -> Result<Arc<Self>, Error> {
        let id = initialise(&file, layout)?;
        let segment = Self::map(file, layout, id)?;
        let path = path(id);
        name::link(&segment.file, &path)?;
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
        match table::find(Identity::new(&metadata, header.id)) {
            Some(segment) => Ok(segment),
            None => Ok(Self::map(file, header.layout, header.id)?.publish(name)),
        }
    }

    fn map(file: File, layout: Layout, id: u64) -> Result<Self, Error> {
        let identity = Identity::new(&file.metadata().context("examine a segment")?, id);
        let mapping = Mapping::new(&file, 0, layout.file_len(), MapFlags::SHARED)?;
        Ok(Self { mapping, file, name: None, identity, layout })
    }

    fn publish(mut self, name: Option<Name>) -> Arc<Self> {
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
        let address = storage.as_ptr().addr();
        let located = table::at_or_below(address).and_then(|segment| {
            let offset = address.checked_sub(segment.data(0).addr().get())?;
            let extent = Extent { offset: offset as u64, len: storage.len() as u64 };
            segment.layout.check(extent).ok().map(|()| (segment, extent))
        });
        located.ok_or(Error::NotShared).map(Some)
    }

    /// Takes the room for `extent`.
    pub fn commit(&self, extent: Extent) -> Result<(), Error> {
        self.layout.check(extent)?;
        mapping::commit(&self.file, DATA_AT + extent.offset, extent.len)
    }

    /// Makes sure that the header and the counts can be touched. No seal stops a named segment's
    /// file from being cut short.
    pub fn verify_length(&self) -> Result<(), Error> {
        if self.name.is_some() {
            let metadata = self.file.metadata().context("examine a segment")?;
            check_length(&metadata, self.layout)?;
        }
        Ok(())
    }

    /// Makes sure that `extent` of a named segment can be touched too. A peer may point at a part
    /// that has no room yet.
    pub fn verify(&self, extent: Extent) -> Result<(), Error> {
        let metadata = self.file.metadata().context("examine a segment")?;
        check_length(&metadata, self.layout)?;
        let has_holes = metadata.blocks().saturating_mul(512) < metadata.len();
        if has_holes { self.commit(extent) } else { Ok(self.layout.check(extent)?) }
    }

    /// The header's count of tickets.
    pub fn transit(&self) -> &Transit {
        // SAFETY: the words are aligned and within the mapping, and no storage covers them. They are
        // atomics of which every value is valid, whatever a peer writes there.
        unsafe { self.mapping.at(TRANSIT_AT).cast().as_ref() }
    }

    /// The count of references to `chunk`.
    pub fn count(&self, chunk: u64) -> &Count {
        let at = self.layout.count_at(chunk);
        assert!(self.layout.chunked && at < self.layout.file_len());
        // SAFETY: as for `transit`. The counts are aligned, and end where the mapping does.
        unsafe { self.mapping.at(at as usize).cast().as_ref() }
    }

    /// The address `offset` bytes into the data.
    pub fn data(&self, offset: u64) -> NonNull<u8> {
        self.mapping.at((DATA_AT + offset) as usize)
    }

    pub fn address(&self) -> usize {
        self.mapping.at(0).addr().get()
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn file(&self) -> &File {
        &self.file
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
/// chunked segment's data.
fn initialise(file: &File, layout: Layout) -> Result<u64, Error> {
    let len = layout.file_len();
    mapping::check_length_limit(len)?;
    if layout.chunked {
        let counts_at = layout.count_at(0);
        mapping::commit(file, 0, DATA_AT)?;
        mapping::commit(file, counts_at, len - counts_at)?;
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
