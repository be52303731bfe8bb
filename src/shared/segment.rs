//! A segment: a header and data in one file, mapped once in each process that holds it.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{MemfdFlags, Mode, OFlags, SealFlags, StatFs};
use rustix::io::retry_on_intr;
use rustix::mm::MapFlags;
use rustix::rand::{GetRandomFlags, getrandom};

use super::error::{Context, Error, Refusal};
use super::header::{HEADER_LEN, Header, TRANSIT_AT};
use super::mapping::{self, Mapping};
use super::name::{self, Name};
use super::table;
use super::transit::Transit;
use crate::storage::Storage;

const DATA_AT: u64 = HEADER_LEN as u64;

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
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            id,
        }
    }

    pub fn id(self) -> u64 {
        self.id
    }
}

/// A range of a segment's data, as a peer states it: not yet checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
}

/// This process's hold on a segment. The fields drop in order: the mapping and the descriptor each
/// keep the file's lock, which must be gone before the name is swept.
#[derive(Debug)]
pub struct Segment {
    mapping: Mapping,
    file: File,
    name: Option<Name>,
    identity: Identity,
    capacity: u64,
}

impl Segment {
    /// A new anonymous segment, with room taken for its first `committed` bytes.
    pub fn anonymous(capacity: u64, committed: u64) -> Result<Arc<Self>, Error> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file =
            File::from(rustix::fs::memfd_create("tensalloc", flags).context("make a memfd")?);
        rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR).context("set a segment's mode")?;
        let id = initialise(&file, capacity, committed)?;
        let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        rustix::fs::fcntl_add_seals(&file, seals).context("seal a segment")?;
        Ok(Self::map(file, capacity, id)?.publish(None))
    }

    /// A new segment in an unlinked, held `file`, which is then linked at `path(id)`.
    pub fn named(
        file: File,
        capacity: u64,
        committed: u64,
        path: impl FnOnce(u64) -> PathBuf,
    ) -> Result<Arc<Self>, Error> {
        let id = initialise(&file, capacity, committed)?;
        let segment = Self::map(file, capacity, id)?;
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
        check_length(&metadata, header.capacity)?;
        match table::find(Identity::new(&metadata, header.id)) {
            Some(segment) => Ok(segment),
            None => Ok(Self::map(file, header.capacity, header.id)?.publish(name)),
        }
    }

    fn map(file: File, capacity: u64, id: u64) -> Result<Self, Error> {
        let identity = Identity::new(&file.metadata().context("examine a segment")?, id);
        let mapping = Mapping::new(&file, 0, DATA_AT.saturating_add(capacity), MapFlags::SHARED)?;
        Ok(Self {
            mapping,
            file,
            name: None,
            identity,
            capacity,
        })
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
            let offset = address.checked_sub(segment.address() + HEADER_LEN)?;
            let extent = Extent {
                offset: offset as u64,
                len: storage.len() as u64,
            };
            segment.check(extent).ok().map(|()| (segment, extent))
        });
        located.ok_or(Error::NotShared).map(Some)
    }

    /// A storage over `extent`, which keeps the segment alive.
    pub fn storage(self: Arc<Self>, extent: Extent) -> Result<Storage, Error> {
        self.check(extent)?;
        let start = self.mapping.at(HEADER_LEN + extent.offset as usize);
        // SAFETY: the extent was checked against the mapping, which `self` keeps.
        unsafe { mapping::storage(start, extent.len as usize, self) }
    }

    fn check(&self, Extent { offset, len }: Extent) -> Result<(), Refusal> {
        match offset.checked_add(len) {
            Some(end) if end <= self.capacity => Ok(()),
            _ => Err(Refusal::OutOfBounds {
                offset,
                len,
                capacity: self.capacity,
            }),
        }
    }

    /// Takes the room for `extent`.
    pub fn commit(&self, extent: Extent) -> Result<(), Error> {
        self.check(extent)?;
        mapping::commit(&self.file, DATA_AT + extent.offset, extent.len)
    }

    /// Makes sure that the header and `extent` of a named segment can be touched. No seal stops
    /// its file from being cut short, and a peer may point at a part that has no room yet.
    pub fn verify(&self, extent: Extent) -> Result<(), Error> {
        let metadata = self.file.metadata().context("examine a segment")?;
        check_length(&metadata, self.capacity)?;
        let has_holes = metadata.blocks().saturating_mul(512) < metadata.len();
        if has_holes {
            self.commit(extent)
        } else {
            Ok(self.check(extent)?)
        }
    }

    /// The header's count of tickets: the only shared bytes that this module touches in place.
    pub fn transit(&self) -> &Transit {
        // SAFETY: the word is aligned and within the mapping, and no storage covers it. It is an
        // atomic of which every value is valid, so nothing that a peer writes there does harm.
        unsafe { self.mapping.at(TRANSIT_AT).cast().as_ref() }
    }

    pub fn address(&self) -> usize {
        self.mapping.at(0).addr().get()
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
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

/// Sizes a new file, takes room for the start of it, writes its header, and returns its id.
fn initialise(file: &File, capacity: u64, committed: u64) -> Result<u64, Error> {
    let len = DATA_AT.saturating_add(capacity);
    mapping::check_length_limit(len)?;
    let available = mapping::available(file);
    let no_space = |available| Error::NoSpace {
        asked: committed,
        available,
    };
    if committed > available {
        return Err(no_space(available));
    }
    mapping::commit(file, 0, DATA_AT.saturating_add(committed)).map_err(|error| match error {
        Error::NoSpace { available, .. } => no_space(available),
        other => other,
    })?;
    file.set_len(len).context("size a segment")?;

    let mut id = [0; 8];
    retry_on_intr(|| getrandom(&mut id, GetRandomFlags::empty())).context("draw a segment's id")?;
    let id = u64::from_ne_bytes(id);
    Header::write(file, capacity, id)?;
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

fn check_length(metadata: &Metadata, capacity: u64) -> Result<(), Refusal> {
    let (expected, actual) = (DATA_AT.saturating_add(capacity), metadata.len());
    if actual < expected {
        Err(Refusal::Truncated { expected, actual })
    } else {
        Ok(())
    }
}
