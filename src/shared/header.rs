//! What lies where in a segment's file. `docs/formats.md` specifies it.

use core::ops::Range;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use super::error::{Context, Error, Refusal};
use super::transit::Tickets;

/// The newest version of the header and of a ticket's text. Each is written in the oldest that will do.
pub const VERSION: u32 = 2;

/// One cache line, which leaves the data aligned like any storage's.
const HEADER_LEN: usize = 64;
pub const DATA_AT: u64 = HEADER_LEN as u64;

/// The unit in which a pool's segment gives memory back: a multiple of every page size, and large
/// enough that the system call costs less than its pages did.
pub const CHUNK: u64 = 64 << 10;
const WORD: u64 = 8;

/// The largest recycled segment, unless one storage needs more. Addresses are all that its unused part takes,
/// but they may be limited too.
pub const MAX_SEGMENT: u64 = 1 << 30;

/// How many ledgers a recycled segment has. One takes memory only once it is used.
pub const LEDGERS: usize = 256;
/// The ledger of the references by which the segment's pool keeps chunks warm.
pub const POOL_LEDGER: usize = 0;

const MAGIC: [u8; 8] = *b"TNSALLOC";
const VERSION_AT: usize = 8;
const FLAGS_AT: usize = 12;
const CAPACITY_AT: usize = 16;
const ID_AT: usize = 24;
pub const TRANSIT_AT: usize = 32;
const DEADLINE_AT: usize = 40;

const CHUNKED: u32 = 1;

/// A range of a segment's data, as a peer states it: not yet checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
}

/// What follows a segment's data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Nothing. The segment is one storage.
    Whole,
    /// A count for each chunk. Pools of version 1 made these.
    Chunked,
    /// A count and a stamp for each chunk, and the ledgers.
    Recycled,
}

/// The parts of a segment. Sums saturate, so that no file is long enough for a forged one.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// How many bytes of data follow the header.
    pub capacity: u64,
    pub kind: Kind,
}

impl Layout {
    /// For one storage.
    pub fn whole(capacity: u64) -> Self {
        Self { capacity, kind: Kind::Whole }
    }

    /// For `chunks` chunks of storages, after the one that has the header.
    pub fn recycled(chunks: u64) -> Self {
        let capacity = chunks.saturating_add(1).saturating_mul(CHUNK) - DATA_AT;
        Self { capacity, kind: Kind::Recycled }
    }

    pub fn file_len(self) -> u64 {
        match self.kind {
            Kind::Whole => self.data_end(),
            Kind::Chunked => self.counts().end,
            Kind::Recycled => self.ledger(LEDGERS - 1).end,
        }
    }

    pub fn data_end(self) -> u64 {
        DATA_AT.saturating_add(self.capacity)
    }

    /// Where the counts are in the file. This and the other tables are empty if it has none.
    pub fn counts(self) -> Range<u64> {
        if self.kind == Kind::Whole { 0..0 } else { self.table(0, 0) }
    }

    pub fn stamps(self) -> Range<u64> {
        if self.kind == Kind::Recycled { self.table(1, 0) } else { 0..0 }
    }

    /// The word for each ledger that says whether it is in use.
    pub fn opened(self) -> Range<u64> {
        if self.kind == Kind::Recycled { self.stamps().end..self.ledger(0).start } else { 0..0 }
    }

    pub fn ledger(self, index: usize) -> Range<u64> {
        assert!(self.kind == Kind::Recycled && index < LEDGERS);
        self.table(2 + index as u64, LEDGERS as u64)
    }

    /// The table with a word for each chunk that comes after `tables` others and `words` more words.
    fn table(self, tables: u64, words: u64) -> Range<u64> {
        let (first, len) =
            (self.data_end().div_ceil(WORD) + words, self.data_end().div_ceil(CHUNK));
        let at = |tables: u64| (first + tables * len).saturating_mul(WORD);
        at(tables)..at(tables + 1)
    }

    pub fn check(self, Extent { offset, len }: Extent) -> Result<(), Refusal> {
        match offset.checked_add(len) {
            Some(end) if end <= self.capacity => Ok(()),
            _ => Err(Refusal::OutOfBounds { offset, len, capacity: self.capacity }),
        }
    }

    /// The counted chunks that an `extent` in bounds touches. They divide the file, not the data,
    /// so that they are whole pages.
    pub fn chunks(self, extent: Extent) -> Range<usize> {
        if self.kind == Kind::Whole || extent.len == 0 {
            return 0..0;
        }
        let start = DATA_AT + extent.offset;
        (start / CHUNK) as usize..(start + extent.len).div_ceil(CHUNK) as usize
    }

    /// The bytes of the file that are data and lie in `chunks`.
    pub fn bytes_of(self, chunks: Range<usize>) -> Range<u64> {
        let [start, end] = [chunks.start, chunks.end].map(|chunk| chunk as u64 * CHUNK);
        start.max(DATA_AT)..end.min(self.data_end())
    }
}

/// A private copy of a header. Only copies are checked and used, so a peer that rewrites the
/// original afterwards changes nothing.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub layout: Layout,
    /// Random; tells this segment from an earlier one with the same name or inode.
    pub id: u64,
    pub tickets: Tickets,
}

impl Header {
    /// Reads without a mapping, so that a short file is an error and not a signal.
    pub fn read(file: &File) -> Result<Self, Error> {
        let mut bytes = [0; HEADER_LEN];
        match file.read_exact_at(&mut bytes, 0) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                return Err(Refusal::Foreign.into());
            }
            result => result.context("read a segment's header")?,
        }
        if field(&bytes, 0) != MAGIC {
            return Err(Refusal::Foreign.into());
        }
        let version = check_version(u32::from_ne_bytes(field(&bytes, VERSION_AT)))?;
        let kind = match (version, u32::from_ne_bytes(field(&bytes, FLAGS_AT))) {
            (1, 0) => Kind::Whole,
            (1, CHUNKED) => Kind::Chunked,
            (2, CHUNKED) => Kind::Recycled,
            _ => return Err(Refusal::Foreign.into()),
        };
        let number = |at| u64::from_ne_bytes(field(&bytes, at));
        Ok(Self {
            layout: Layout { capacity: number(CAPACITY_AT), kind },
            id: number(ID_AT),
            tickets: Tickets { count: number(TRANSIT_AT), deadline: number(DEADLINE_AT) },
        })
    }

    /// Writes the header of a new segment, which has no tickets.
    pub fn write(file: &File, layout: Layout, id: u64) -> Result<(), Error> {
        let mut bytes = [0; HEADER_LEN];
        put(&mut bytes, 0, MAGIC);
        let (version, flags): (u32, u32) = match layout.kind {
            Kind::Whole => (1, 0),
            Kind::Chunked => (1, CHUNKED),
            Kind::Recycled => (2, CHUNKED),
        };
        put(&mut bytes, VERSION_AT, version.to_ne_bytes());
        put(&mut bytes, FLAGS_AT, flags.to_ne_bytes());
        put(&mut bytes, CAPACITY_AT, layout.capacity.to_ne_bytes());
        put(&mut bytes, ID_AT, id.to_ne_bytes());
        file.write_all_at(&bytes, 0).context("write a segment's header")
    }
}

pub fn check_version(found: u32) -> Result<u32, Refusal> {
    if (1..=VERSION).contains(&found) { Ok(found) } else { Err(Refusal::Version { found }) }
}

pub fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    core::array::from_fn(|index| bytes[at + index])
}

pub fn put<const N: usize>(bytes: &mut [u8], at: usize, value: [u8; N]) {
    bytes[at..at + N].copy_from_slice(&value);
}
