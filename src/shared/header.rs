//! What lies where in a segment's file. `docs/shared-memory.md` specifies it.

use core::ops::Range;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use super::error::{Context, Error, Refusal};
use super::transit::Tickets;

/// The version of the header, of a channel's messages and of a ticket's text.
pub const VERSION: u32 = 1;

/// One cache line, which leaves the data aligned like any storage's.
const HEADER_LEN: usize = 64;
pub const DATA_AT: u64 = HEADER_LEN as u64;

/// The unit in which a pool's segment gives memory back: a multiple of every page size, and large
/// enough that the system call costs less than its pages did.
const CHUNK: u64 = 64 << 10;
const COUNT_LEN: u64 = 8;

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

/// The parts of a segment. Sums saturate, so that no file is long enough for a forged one.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// How many bytes of data follow the header.
    pub capacity: u64,
    /// Whether a count for each chunk follows the data.
    pub chunked: bool,
}

impl Layout {
    /// For one storage.
    pub fn whole(capacity: u64) -> Self {
        Self { capacity, chunked: false }
    }

    /// For many storages.
    pub fn chunked(capacity: u64) -> Self {
        Self { capacity, chunked: true }
    }

    pub fn file_len(self) -> u64 {
        if self.chunked { self.count_at(self.data_end().div_ceil(CHUNK)) } else { self.data_end() }
    }

    pub fn data_end(self) -> u64 {
        DATA_AT.saturating_add(self.capacity)
    }

    /// Where the count of `chunk` is in the file.
    pub fn count_at(self, chunk: u64) -> u64 {
        (self.data_end().div_ceil(COUNT_LEN) + chunk).saturating_mul(COUNT_LEN)
    }

    pub fn check(self, Extent { offset, len }: Extent) -> Result<(), Refusal> {
        match offset.checked_add(len) {
            Some(end) if end <= self.capacity => Ok(()),
            _ => Err(Refusal::OutOfBounds { offset, len, capacity: self.capacity }),
        }
    }

    /// The counted chunks that an `extent` in bounds touches. They divide the file, not the data,
    /// so that they are whole pages.
    pub fn chunks(self, extent: Extent) -> Range<u64> {
        if !self.chunked || extent.len == 0 {
            return 0..0;
        }
        let start = DATA_AT + extent.offset;
        start / CHUNK..(start + extent.len).div_ceil(CHUNK)
    }

    /// The bytes of the file that are data and lie in `chunks`.
    pub fn bytes_of(self, chunks: Range<u64>) -> Range<u64> {
        (chunks.start * CHUNK).max(DATA_AT)..(chunks.end * CHUNK).min(self.data_end())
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
        check_version(u32::from_ne_bytes(field(&bytes, VERSION_AT)))?;
        let chunked = match u32::from_ne_bytes(field(&bytes, FLAGS_AT)) {
            0 => false,
            CHUNKED => true,
            _ => return Err(Refusal::Foreign.into()),
        };
        let number = |at| u64::from_ne_bytes(field(&bytes, at));
        Ok(Self {
            layout: Layout { capacity: number(CAPACITY_AT), chunked },
            id: number(ID_AT),
            tickets: Tickets { count: number(TRANSIT_AT), deadline: number(DEADLINE_AT) },
        })
    }

    /// Writes the header of a new segment, which has no tickets.
    pub fn write(file: &File, layout: Layout, id: u64) -> Result<(), Error> {
        let mut bytes = [0; HEADER_LEN];
        put(&mut bytes, 0, MAGIC);
        put(&mut bytes, VERSION_AT, VERSION.to_ne_bytes());
        let flags = u32::from(layout.chunked) * CHUNKED;
        put(&mut bytes, FLAGS_AT, flags.to_ne_bytes());
        put(&mut bytes, CAPACITY_AT, layout.capacity.to_ne_bytes());
        put(&mut bytes, ID_AT, id.to_ne_bytes());
        file.write_all_at(&bytes, 0).context("write a segment's header")
    }
}

pub fn check_version(found: u32) -> Result<(), Refusal> {
    if found == VERSION { Ok(()) } else { Err(Refusal::Version { found }) }
}

pub fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    core::array::from_fn(|index| bytes[at + index])
}

pub fn put<const N: usize>(bytes: &mut [u8], at: usize, value: [u8; N]) {
    bytes[at..at + N].copy_from_slice(&value);
}
