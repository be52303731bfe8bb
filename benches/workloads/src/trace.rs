//! Replays traces that the driver has parsed and packed.
//!
//! Parsing ahead of time keeps the parser's time and memory out of the measurement, and keeps
//! tensalloc, which has the parser, out of the peers' binaries.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use crate::block::Buffer;

/// The size that marks a packed event as a free.
const FREE: u64 = u64::MAX;

/// Where the packed trace `name` lies, given the directory of the binaries.
pub fn packed_path(binaries: &Path, name: &str) -> PathBuf {
    binaries.join(name).with_extension("events")
}

/// Packs the allocation of `size` bytes as block `id`, or its free if there is no size.
pub fn pack(id: u64, size: Option<u64>, packed: &mut Vec<u8>) {
    packed.extend([id, size.unwrap_or(FREE)].map(u64::to_le_bytes).concat());
}

/// Allocates each block at 64-byte alignment and writes all of it. Returns a checksum.
pub(crate) fn replay(path: &Path) -> io::Result<u64> {
    let mut events = BufReader::new(File::open(path)?);
    let mut live = BTreeMap::new();
    let mut sum = 0;
    while !events.fill_buf()?.is_empty() {
        let id = read_word(&mut events)?;
        match read_word(&mut events)? {
            FREE => sum += live.remove(&id).map_or(0, Buffer::finish),
            size => drop(live.insert(id, Buffer::filled(size as usize, id as u8))),
        }
    }
    Ok(sum + live.into_values().map(Buffer::finish).sum::<u64>())
}

fn read_word(events: &mut impl Read) -> io::Result<u64> {
    let mut word = [0; 8];
    events.read_exact(&mut word)?;
    Ok(u64::from_le_bytes(word))
}
