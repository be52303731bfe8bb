//! From buffers to [`Shapes`], and from a packing of those back to offsets.

use std::ops::Range;

use super::shapes::{Packing, Piece, Shapes, Slab, Span, gcd, lcm};
use super::{Buffer, Flaw, PlanError, Problem};

#[derive(Clone, Debug)]
pub struct Reduction {
    pub shapes: Shapes,
    /// The most units live in one section.
    pub peak: u64,
    /// The lower bound, in bytes.
    pub bound: u64,
    /// Bytes in a unit. Nothing is gained by an offset that is not a multiple of this.
    pub unit: u64,
    /// The alignment that all buffers share, in bytes. It divides `unit`.
    pub grain: u64,
    /// For each buffer, its piece and how many bytes into that it lies.
    seats: Vec<(u32, u64)>,
}

/// The piece of a buffer whose chain takes no memory.
const NO_PIECE: u32 = u32::MAX;

impl Reduction {
    /// Each of `buffers` has passed [`Buffer::validate`].
    pub fn new(buffers: &[Buffer]) -> Result<Self, PlanError> {
        let grain = buffers.iter().fold(0, |grain, buffer| gcd(grain, buffer.alignment)).max(1);
        let mut reduction = Self {
            shapes: Shapes::default(),
            peak: 0,
            bound: 0,
            unit: 1,
            grain,
            seats: vec![(NO_PIECE, 0); buffers.len()],
        };
        let owners = reduction.join_chains(buffers)?;
        reduction.cut_sections(buffers, &owners)?;
        reduction.divide_into_units();
        Ok(reduction)
    }

    /// The offset of each buffer, in bytes.
    pub fn buffer_offsets(&self, packing: &Packing) -> Vec<u64> {
        let base = |piece: u32| packing.offsets.get(piece as usize).copied().unwrap_or(0);
        let offset = |&(piece, inset)| base(piece).saturating_mul(self.unit).saturating_add(inset);
        self.seats.iter().map(offset).collect()
    }

    /// Makes the pieces and slabs, in bytes and as yet without spans. Returns each slab's buffer.
    fn join_chains(&mut self, buffers: &[Buffer]) -> Result<Vec<u32>, PlanError> {
        let mut owners = Vec::with_capacity(buffers.len());
        self.shapes.pieces.reserve(buffers.len());
        self.shapes.slabs.reserve(buffers.len());
        let mut heirs = vec![None; buffers.len()];
        for (index, buffer) in buffers.iter().enumerate() {
            let Some(older) = buffer.overwrites else { continue };
            if heirs[older.buffer].replace(index as u32).is_some() {
                return Err(Flaw::OverwriteTaken.of(index));
            }
        }
        for (first, root) in buffers.iter().enumerate() {
            if root.overwrites.is_some() {
                continue;
            }
            let height = root.extent().next_multiple_of(self.grain);
            let piece = if height == 0 { NO_PIECE } else { self.shapes.pieces.len() as u32 };
            let (first_slab, mut bottom, mut alignment) = (self.shapes.slabs.len() as u32, 0, 1);
            let heir = |&index: &usize| heirs[index].map(|heir| heir as usize);
            for index in std::iter::successors(Some(first), heir) {
                let buffer = &buffers[index];
                bottom += buffer.overwrites.map_or(0, |older| older.offset);
                if !bottom.is_multiple_of(buffer.alignment) {
                    return Err(Flaw::Misaligned.of(index));
                }
                alignment = lcm(alignment, buffer.alignment).ok_or(Flaw::TooLarge.of(index))?;
                self.seats[index] = (piece, bottom);
                if buffer.extent() > 0 && !own_time(buffers, index).is_empty() {
                    let top = bottom + buffer.extent().next_multiple_of(self.grain);
                    self.shapes.slabs.push(Slab { span: Span::default(), bottom, top });
                    owners.push(index as u32);
                }
            }
            if height > 0 {
                let slabs = first_slab..self.shapes.slabs.len() as u32;
                self.shapes.pieces.push(Piece { span: Span::default(), height, alignment, slabs });
            }
        }
        Ok(owners)
    }

    /// Runs through time, to find the spans, the peak and the bound.
    fn cut_sections(&mut self, buffers: &[Buffer], owners: &[u32]) -> Result<(), PlanError> {
        let mut events = Vec::with_capacity(2 * self.shapes.slabs.len());
        for (slab, &owner) in (0_u32..).zip(owners) {
            let time = own_time(buffers, owner as usize);
            events.extend([(time.start, true, slab), (time.end, false, slab)]);
        }
        events.sort_unstable();
        let (mut load, mut bytes, mut rising, mut fullest) = (0_u64, 0, false, 0);
        for (_, starts, slab) in events {
            let owner = owners[slab as usize] as usize;
            let slab = &mut self.shapes.slabs[slab as usize];
            if starts {
                slab.span.start = self.shapes.sections as u32;
                load = load.saturating_add(slab.top - slab.bottom);
                if load > Problem::MAX_BYTES.next_multiple_of(self.grain) {
                    return Err(Flaw::TotalOverflow.of(owner));
                }
                bytes += buffers[owner].extent();
                self.bound = self.bound.max(bytes);
                if load > self.peak {
                    (self.peak, fullest) = (load, self.shapes.sections);
                }
            } else {
                self.shapes.sections += usize::from(rising);
                slab.span.end = self.shapes.sections as u32;
                load -= slab.top - slab.bottom;
                bytes -= buffers[owner].extent();
            }
            rising = starts;
        }
        for piece in &mut self.shapes.pieces {
            let span = |slab: u32| self.shapes.slabs[slab as usize].span;
            let (first, last) = (span(piece.slabs.start), span(piece.slabs.end - 1));
            piece.span = Span { start: first.start, end: last.end };
        }
        // Rounding up to the grain is lost for every buffer but the highest.
        let rounding = (self.shapes.slabs.iter().zip(owners))
            .filter(|(slab, _)| slab.span.has(fullest))
            .map(|(slab, &owner)| slab.top - slab.bottom - buffers[owner as usize].extent());
        self.bound = self.bound.max(self.peak - rounding.max().unwrap_or(0));
        Ok(())
    }

    /// A packing from offsets that have passed the checker. Rounding them down to whole
    /// units makes no overlap, because every height is a whole number of units.
    pub fn packing(&self, buffer_offsets: &[u64]) -> Packing {
        let mut offsets = vec![0; self.shapes.pieces.len()];
        for (&(piece, inset), offset) in self.seats.iter().zip(buffer_offsets) {
            if piece != NO_PIECE {
                offsets[piece as usize] = (offset - inset) / self.unit;
            }
        }
        self.shapes.packing(offsets)
    }

    fn divide_into_units(&mut self) {
        let common =
            self.shapes.slabs.iter().fold(0, |unit, slab| gcd(gcd(unit, slab.top), slab.bottom));
        let aligns_all =
            self.shapes.pieces.iter().all(|piece| common.is_multiple_of(piece.alignment));
        self.unit = if aligns_all { common.max(self.grain) } else { self.grain };
        let unit = self.unit;
        for piece in &mut self.shapes.pieces {
            piece.height /= unit;
            piece.alignment = piece.alignment.div_ceil(unit);
        }
        for slab in &mut self.shapes.slabs {
            (slab.bottom, slab.top) = (slab.bottom / unit, slab.top / unit);
        }
        self.peak /= unit;
    }
}

/// When a buffer needs memory of its own, which is after the one that it overwrites.
fn own_time(buffers: &[Buffer], index: usize) -> Range<u64> {
    let buffer = &buffers[index];
    buffer.overwrites.map_or(buffer.lower, |older| buffers[older.buffer].upper)..buffer.upper
}
