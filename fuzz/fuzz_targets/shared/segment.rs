//! Where things lie in a segment's file, by `docs/formats.md` and not by the code under test.

use std::fs::File;
use std::os::unix::fs::FileExt;

pub const HEADER: u64 = 64;
pub const CHUNK: u64 = 64 << 10;
const CAPACITY_AT: u64 = 16;
const LEDGERS: u64 = 256;

/// The places of the words that follow the data.
#[derive(Clone, Copy)]
pub struct Books {
    start: u64,
    pub chunks: u64,
}

impl Books {
    pub fn after(capacity: u64) -> Self {
        let end = HEADER + capacity;
        Self { start: end.next_multiple_of(8), chunks: end.div_ceil(CHUNK) }
    }

    /// Where the `nth` of them is. The counts come first.
    pub fn word(self, nth: u64) -> u64 {
        self.start + 8 * nth
    }

    /// Where the last ledger ends.
    pub fn end(self) -> u64 {
        self.word(2 * self.chunks + LEDGERS + LEDGERS * self.chunks)
    }

    /// A word of the header, a count, a stamp, a ledger's number or an entry, of the first few or the last.
    pub fn choose(self, table: u8, index: u8) -> u64 {
        let (index, ledger) =
            (u64::from(index), [0, 1, 2, LEDGERS - 1][usize::from(table / 8 % 4)]);
        let chunk = index % self.chunks.min(16);
        match table % 8 {
            0 => index % (HEADER / 8) * 8,
            1..4 => self.word(chunk),
            4 => self.word(self.chunks + chunk),
            5 => self.word(2 * self.chunks + ledger),
            _ => self.word((2 + ledger) * self.chunks + LEDGERS + chunk),
        }
    }
}

/// Writes a word, if the file has that place.
pub fn poke(file: &File, at: u64, word: u64) {
    if at + 8 <= file.metadata().unwrap().len() {
        file.write_all_at(&word.to_ne_bytes(), at).unwrap();
    }
}

/// The capacity that the header states now.
pub fn capacity(file: &File) -> u64 {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes, CAPACITY_AT).map_or(0, |()| u64::from_ne_bytes(bytes))
}
