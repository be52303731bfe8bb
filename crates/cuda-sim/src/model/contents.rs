//! What device memory holds. A fill of any size is one entry, so 80 GiB costs nothing.

use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeMap;

/// What memory holds until it is written. It is not zero, so that a missing fill shows.
const FRESH: Piece = Piece::Pattern([0xcd; 4]);

/// Gives a byte for each position. Cutting a piece's range does not change the piece.
#[derive(Clone, Debug)]
pub enum Piece {
    /// Position `p` holds byte `p % 4`.
    Pattern([u8; 4]),
    /// Position `origin` holds the first byte. Positions wrap.
    Bytes { bytes: Arc<[u8]>, origin: u64 },
}

impl PartialEq for Piece {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Pattern(mine), Self::Pattern(theirs)) => mine == theirs,
            (Self::Bytes { bytes, origin }, Self::Bytes { bytes: theirs, origin: at }) => {
                Arc::ptr_eq(bytes, theirs) && origin == at
            }
            _ => false,
        }
    }
}

impl Eq for Piece {}

impl Piece {
    fn byte(&self, position: u64) -> u8 {
        match self {
            Self::Pattern(pattern) => pattern[position as usize % 4],
            Self::Bytes { bytes, origin } => bytes[position.wrapping_sub(*origin) as usize],
        }
    }

    /// The part of this piece in `range`, with position `from` moved to `to`.
    fn moved(&self, range: Range<u64>, from: u64, to: u64) -> (Range<u64>, Self) {
        let shift = to.wrapping_sub(from);
        let mut piece = self.clone();
        match &mut piece {
            Self::Pattern(pattern) => pattern.rotate_right(shift as usize % 4),
            Self::Bytes { origin, .. } => *origin = origin.wrapping_add(shift),
        }
        (range.start.wrapping_add(shift)..range.end.wrapping_add(shift), piece)
    }
}

/// Bytes in flight: pieces that tile the positions from 0, in order.
#[derive(Clone, Debug, Default)]
pub struct Data(Vec<(Range<u64>, Piece)>);

impl Data {
    pub fn repeat(pattern: [u8; 4], len: u64) -> Self {
        Self(vec![(0..len, Piece::Pattern(pattern))])
    }

    pub fn of(bytes: &[u8]) -> Self {
        Self(vec![(0..bytes.len() as u64, Piece::Bytes { bytes: bytes.into(), origin: 0 })])
    }

    pub fn copy_to(&self, out: &mut [u8]) {
        for (range, piece) in &self.0 {
            let out = &mut out[range.start as usize..range.end as usize];
            match piece {
                Piece::Pattern(pattern) if pattern[1..] == pattern[..3] => out.fill(pattern[0]),
                Piece::Pattern(_) => {
                    out.iter_mut().zip(range.clone()).for_each(|(out, at)| *out = piece.byte(at))
                }
                Piece::Bytes { bytes, origin } => {
                    out.copy_from_slice(
                        &bytes[range.start.wrapping_sub(*origin) as usize..][..out.len()],
                    );
                }
            }
        }
    }

    /// How many 32-bit words differ from `word`.
    pub fn words_other_than(&self, word: [u8; 4]) -> u64 {
        // A word may span pieces, so `counted` is the last one that was found to differ.
        let (mut count, mut counted) = (0, None);
        for (range, piece) in &self.0 {
            let mut at = range.start;
            while at < range.end {
                let whole = (range.end - at) / 4;
                if let (Piece::Pattern(pattern), 0, 1..) = (piece, at % 4, whole) {
                    count += if *pattern == word { 0 } else { whole };
                    at += whole * 4;
                    continue;
                }
                if piece.byte(at) != word[at as usize % 4]
                    && counted.replace(at / 4) != Some(at / 4)
                {
                    count += 1;
                }
                at += 1;
            }
        }
        count
    }
}

/// The contents of all devices, by physical address.
#[derive(Default)]
pub struct Contents(RangeMap<u64, Piece>);

impl Contents {
    pub fn read(&self, extents: &[Range<u64>]) -> Data {
        let (mut pieces, mut position) = (Vec::new(), 0);
        for extent in extents {
            let written =
                self.0.overlapping(extent).map(|(range, piece)| (overlap(range, extent), piece));
            let fresh = self.0.gaps(extent).map(|range| (range, &FRESH));
            pieces.extend(
                written
                    .chain(fresh)
                    .map(|(range, piece)| piece.moved(range, extent.start, position)),
            );
            position += extent.end - extent.start;
        }
        pieces.sort_unstable_by_key(|(range, _)| range.start);
        Data(pieces)
    }

    pub fn write(&mut self, extents: &[Range<u64>], data: &Data) {
        let mut position = 0;
        for extent in extents {
            let window = position..position + (extent.end - extent.start);
            let first = data.0.partition_point(|(range, _)| range.end <= window.start);
            let pieces = data.0[first..].iter().take_while(|(range, _)| range.start < window.end);
            self.0.extend(pieces.map(|(range, piece)| {
                piece.moved(overlap(range, &window), position, extent.start)
            }));
            position = window.end;
        }
    }

    pub fn forget(&mut self, extent: Range<u64>) {
        self.0.remove(extent);
    }
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contents_agree_with_an_array() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut contents, mut array) = (Contents::default(), [0xcd; 256]);
        for _ in 0..5000 {
            let len = random.usize(2..64);
            let [from, to, cut] =
                [random.usize(..256 - len), random.usize(..256 - len), random.usize(1..len)];
            let extents =
                |at: usize| [at as u64..(at + cut) as u64, (at + cut) as u64..(at + len) as u64];
            let word = [(); 4].map(|()| random.u8(..2));
            let (data, bytes): (_, Vec<u8>) = match random.u8(..3) {
                0 => (Data::repeat(word, len as u64), word.into_iter().cycle().take(len).collect()),
                1 => (contents.read(&extents(from)), array[from..][..len].into()),
                _ => {
                    let bytes: Vec<u8> = (0..len).map(|_| random.u8(..2)).collect();
                    (Data::of(&bytes), bytes)
                }
            };
            let wrong = bytes.chunks(4).filter(|chunk| **chunk != word[..chunk.len()]).count();
            assert_eq!(data.words_other_than(word), wrong as u64);

            contents.write(&extents(to), &data);
            array[to..][..len].copy_from_slice(&bytes);
            let mut all = [0; 256];
            contents.read(&[0..100, 100..256]).copy_to(&mut all);
            assert_eq!(all, array);
        }
    }
}
