//! This process as a party to one segment: its descriptor, and the ledger of its storages there.

use core::ops::Range;
use std::fs::File;
use std::sync::Arc;

use rustix::mm::MapFlags;

use super::books::Books;
use super::lease::Lease;
use super::ledger::Ledger;
use super::mapping::Mapping;
use super::own_ledger::OwnLedger;
use super::weight::Weight;

pub struct Holder(OwnLedger<Description>);

/// The lease's description, if there is one, so that a segment costs one descriptor.
struct Description {
    file: Arc<File>,
    /// A page that is mapped from it. It keeps the lease in a forked daemon, which closes its descriptors
    /// and goes on using its storages.
    _anchor: Option<Mapping>,
}

impl Holder {
    pub fn new(file: File) -> Self {
        Self(OwnLedger::new(Description { file: Arc::new(file), _anchor: None }))
    }

    pub fn file(&self) -> Arc<File> {
        self.0.with_lease(|lease| Arc::clone(&lease.file))
    }

    /// The ledger that it has a lease on.
    pub fn ledger(&self) -> Option<usize> {
        self.0.index()
    }

    /// Enters a reference that is on the counts of `range`. It says whether it could.
    pub fn enter(&self, books: &Books, range: Range<usize>) -> bool {
        self.write(books, |ledger| ledger.enter(range.clone(), Weight::HOLDER)).is_some()
    }

    /// Strikes out a reference that was entered, and takes it off the counts. Without a ledger to write
    /// in, the reference lasts until this process lets go of the segment.
    pub fn release(&self, books: &Books, range: Range<usize>) {
        let strike = |ledger: Ledger<'_>| -> Vec<_> {
            range.clone().map(|chunk| ledger.strike(chunk, Weight::HOLDER)).collect()
        };
        if let Some(struck) = self.write(books, strike) {
            let weight = |chunk| struck[chunk - range.start];
            books.with_chunks(&self.file(), |chunks| chunks.release(range.clone(), weight));
        }
    }

    fn write<R>(&self, books: &Books, change: impl Fn(Ledger<'_>) -> R) -> Option<R> {
        let take = || {
            let lease = Lease::take(books, &self.file()).ok()?;
            let _anchor = Some(Mapping::new(lease.file(), 0, 1, MapFlags::SHARED).ok()?);
            Some((lease.index(), Description { file: Arc::clone(lease.file()), _anchor }))
        };
        let copy = |lease: &Description, new, old| {
            books.with_chunks(&lease.file, |it| books.ledger(new).copy(books.ledger(old), it));
        };
        self.0.write(take, copy, |index| change(books.ledger(index)))
    }
}

impl core::fmt::Debug for Holder {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Holder").finish_non_exhaustive()
    }
}
