//! Named segments.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::error::{Context, Error, Refusal};
use super::header::{Extent, Layout};
use super::hold::Hold;
use super::kept::Keeper;
use super::name::{self, Name, PREFIX};
use super::segment::{Identity, Segment};
use super::table;
use crate::storage::Storage;

/// Each use of a namespace pays for looking at this many directory entries. A small directory is
/// swept at every use, and a crowded one often enough, at no quadratic cost.
const SWEEP_CREDIT: usize = 32;

/// A directory of named segments, which any process of the same user can open.
///
/// A name lasts while some process holds a storage in its segment or a [`Ticket`](super::Ticket)
/// for it is live. The last holder removes it. If that one is killed, the next process to use the
/// namespace does.
///
/// The segment `NAME` is the file `tensalloc.NAME`. In `/dev/shm`, only its own user or root can remove
/// it.
///
/// ```
/// use tensalloc::shared::Namespace;
///
/// let namespace = Namespace::new();
/// let name = format!("weights-{}", std::process::id());
/// let made = namespace.create(&name, 4096)?;
/// let opened = namespace.open(&name)?; // Usually in another process.
/// assert_eq!(opened.len(), 4096);
///
/// drop((made, opened));
/// assert!(namespace.open(&name).is_err());
/// # Ok::<(), tensalloc::shared::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Namespace {
    directory: PathBuf,
    mode: u32,
    /// Entries that the last sweep looked at and uses have not yet paid for. Only a hint.
    debt: Arc<AtomicUsize>,
    keeper: Arc<Keeper>,
}

impl Namespace {
    /// The namespace in `/dev/shm`.
    pub fn new() -> Self {
        Self::at("/dev/shm")
    }

    /// The namespace in an existing `directory`, whose file system must be local and support
    /// `O_TMPFILE`, as tmpfs, ext4, XFS and Btrfs do.
    pub fn at(directory: impl AsRef<Path>) -> Self {
        let directory = directory.as_ref();
        Self {
            // Names are removed much later, when the working directory may be another.
            directory: std::path::absolute(directory).unwrap_or_else(|_| directory.to_owned()),
            mode: 0o600,
            debt: Arc::default(),
            keeper: Arc::default(),
        }
    }

    /// Sets the permissions of new segments, `0o600` by default. A mode that lets others in, such
    /// as `0o660`, also makes this namespace accept segments that other users made.
    #[must_use]
    pub fn mode(self, mode: u32) -> Self {
        Self { mode: mode & 0o666 | 0o600, ..self }
    }

    /// Makes a segment of `len` zero bytes, or fails with [`Error::AlreadyExists`].
    pub fn create(&self, name: &str, len: usize) -> Result<Storage, Error> {
        let (path, len) = (self.path(name)?, len as u64);
        let segment = self.create_segment(Layout::whole(len), |_| path.clone())?;
        Hold::join(segment, Extent { offset: 0, len })?.into_storage()
    }

    /// Opens the whole of a segment, or fails with [`Error::NotFound`].
    pub fn open(&self, name: &str) -> Result<Storage, Error> {
        let segment = self.attach(self.path(name)?)?;
        let extent = Extent { offset: 0, len: segment.layout().capacity };
        Hold::join_named(segment, extent, 0)?.into_storage()
    }

    /// Opens a segment whatever its length, or makes it with `len` zero bytes. Processes that race
    /// to do so all get the same one.
    pub fn open_or_create(&self, name: &str, len: usize) -> Result<Storage, Error> {
        loop {
            match self.open(name) {
                Err(Error::NotFound(_)) => {}
                result => return result,
            }
            match self.create(name, len) {
                Err(Error::AlreadyExists(_)) => {}
                result => return result,
            }
        }
    }

    /// Removes a name now. Holders keep their memory, but tickets lead nowhere.
    pub fn unlink(&self, name: &str) -> Result<(), Error> {
        name::unlink(&self.path(name)?)
    }

    /// Removes the segments that have no holder and no live ticket, and says how many. Making and
    /// opening segments does this too.
    ///
    /// Those calls sweep every time while the directory has under 32 entries, and otherwise once in
    /// every *entries* / 32 calls. A full file system causes a sweep too. A dead segment that has not
    /// been swept yet is never opened by mistake.
    pub fn sweep(&self) -> Result<usize, Error> {
        const ACTION: &str = "list the namespace's directory";
        let (mut kept, mut removed) = (0, 0);
        for entry in fs::read_dir(&self.directory).context(ACTION)? {
            let entry = entry.context(ACTION)?;
            let ours = entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes());
            if ours && name::sweep(&entry.path()) {
                removed += 1;
            } else {
                kept += 1;
            }
        }
        self.debt.store(kept, Relaxed);
        Ok(removed)
    }

    fn sweep_if_due(&self) {
        let pay = |debt: usize| debt.checked_sub(SWEEP_CREDIT);
        if self.debt.fetch_update(Relaxed, Relaxed, pay).is_err() {
            // The caller's own work will report a directory that cannot be used.
            let _ = self.sweep();
        }
    }

    /// Keeps the segments that tickets have led to.
    pub(super) fn keeper(&self) -> &Keeper {
        &self.keeper
    }

    pub(super) fn path(&self, name: &str) -> Result<PathBuf, Error> {
        name::check(name)?;
        Ok(self.directory.join(format!("{PREFIX}{name}")))
    }

    /// The size of the file system, if it has one.
    pub(super) fn size(&self) -> Option<u64> {
        let room = rustix::fs::statvfs(&self.directory).ok()?;
        (room.f_blocks > 0).then(|| room.f_blocks.saturating_mul(room.f_frsize))
    }

    /// Makes a segment for a pool, named after its id.
    pub(super) fn create_pooled(&self, layout: Layout) -> Result<Arc<Segment>, Error> {
        let path = |id| self.directory.join(format!("{PREFIX}pool-{id:016x}"));
        self.create_segment(layout, path)
    }

    fn create_segment(
        &self,
        layout: Layout,
        path: impl Fn(u64) -> PathBuf,
    ) -> Result<Arc<Segment>, Error> {
        self.sweep_if_due();
        let create = || {
            let file = name::create_unlinked(&self.directory, self.mode)?;
            Segment::named(file, layout, &path)
        };
        match create() {
            Err(Error::NoSpace { .. }) if self.sweep().is_ok_and(|removed| removed > 0) => create(),
            result => result,
        }
    }

    /// The segment at `path`, provided that it is still the one with this `id`.
    pub(super) fn find(&self, path: PathBuf, id: u64) -> Result<Arc<Segment>, Error> {
        if let Ok(metadata) = fs::symlink_metadata(&path) {
            self.check_owner(&metadata)?;
            if let Some(segment) = table::find(Identity::new(&metadata, id)) {
                return Ok(segment);
            }
        }
        let segment = self.attach(path.clone())?;
        if segment.identity().id() == id { Ok(segment) } else { Err(Error::NotFound(path)) }
    }

    fn attach(&self, path: PathBuf) -> Result<Arc<Segment>, Error> {
        self.sweep_if_due();
        // What killed holders left half written must not come back to life.
        name::sweep(&path);
        let file = name::hold(&path)?;
        self.check_owner(&file.metadata().context("examine a segment")?)?;
        Segment::attach(file, Some(Name(path)))
    }

    /// Another user could otherwise take a name first, and read what is then written there.
    fn check_owner(&self, metadata: &fs::Metadata) -> Result<(), Refusal> {
        let private = self.mode & 0o077 == 0;
        match metadata.uid() {
            uid if private && uid != rustix::process::geteuid().as_raw() => {
                Err(Refusal::OtherUser { uid })
            }
            _ => Ok(()),
        }
    }
}

impl Default for Namespace {
    fn default() -> Self {
        Self::new()
    }
}
