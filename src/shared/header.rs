//! The bytes at the start of every segment. `docs/shared-memory.md` specifies them.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use super::error::{Context, Error, Refusal};
use super::transit::Tickets;

/// The version of the header, of a channel's messages and of a ticket's text.
pub const VERSION: u32 = 1;

/// One cache line, which leaves the data aligned like any storage's.
pub const HEADER_LEN: usize = 64;

const MAGIC: [u8; 8] = *b"TNSALLOC";
const VERSION_AT: usize = 8;
const CAPACITY_AT: usize = 16;
const ID_AT: usize = 24;
pub const TRANSIT_AT: usize = 32;

/// A private copy of a header. Only copies are checked and used, so a peer that rewrites the
/// original afterwards changes nothing.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// How many bytes of data follow.
    pub capacity: u64,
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
        Ok(Self {
            capacity: u64::from_ne_bytes(field(&bytes, CAPACITY_AT)),
            id: u64::from_ne_bytes(field(&bytes, ID_AT)),
            tickets: Tickets::unpack(u64::from_ne_bytes(field(&bytes, TRANSIT_AT))),
        })
    }

    /// Writes the header of a new segment, which has no tickets.
    pub fn write(file: &File, capacity: u64, id: u64) -> Result<(), Error> {
        let mut bytes = [0; HEADER_LEN];
        put(&mut bytes, 0, MAGIC);
        put(&mut bytes, VERSION_AT, VERSION.to_ne_bytes());
        put(&mut bytes, CAPACITY_AT, capacity.to_ne_bytes());
        put(&mut bytes, ID_AT, id.to_ne_bytes());
        file.write_all_at(&bytes, 0)
            .context("write a segment's header")
    }
}

pub fn check_version(found: u32) -> Result<(), Refusal> {
    if found == VERSION {
        Ok(())
    } else {
        Err(Refusal::Version { found })
    }
}

pub fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    core::array::from_fn(|index| bytes[at + index])
}

pub fn put<const N: usize>(bytes: &mut [u8], at: usize, value: [u8; N]) {
    bytes[at..at + N].copy_from_slice(&value);
}
