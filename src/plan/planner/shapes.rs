//! The buffers as the packers see them: time in sections, memory in units, overwrites joined.
//!
//! A *section* is a moment just before an end that follows a start. Two lifetimes meet exactly if
//! they share a section. A *piece* is what moves as one: a buffer, and the chain of those that
//! overwrite it. It is made of a *slab* for each, no larger than the one before.

use std::ops::Range;

use super::{Buffer, Flaw, PlanError, Problem};

/// A run of sections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub start: u32,
    pub end: u32,
}

impl Span {
    pub fn len(self) -> u32 {
        self.end - self.start
    }

    pub fn sections(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

/// A rectangle of a piece. Its heights count from the piece's offset.
#[derive(Clone, Copy, Debug)]
pub struct Slab {
    pub span: Span,
    pub bottom: u64,
    pub top: u64,
}

/// What is placed. `span` and `height` enclose all its slabs.
#[derive(Clone, Debug)]
pub struct Piece {
    pub span: Span,
    pub height: u64,
    pub alignment: u64,
    slabs: Range<u32>,
}

impl Piece {
    /// Its lowest offset from `floor` up. Saturates, and the checker then refuses the plan.
    pub fn align(&self, floor: u64) -> u64 {
        match self.alignment {
            1 => floor,
            alignment => floor.checked_next_multiple_of(alignment).unwrap_or(u64::MAX),
        }
    }
}

/// An offset for each piece, in units.
#[derive(Clone, Debug)]
pub struct Packing {
    pub offsets: Vec<u64>,
    pub height: u64,
}

#[derive(Clone, Debug)]
pub struct Shapes {
    pub pieces: Vec<Piece>,
    slabs: Vec<Slab>,
    /// The units live in each section.
    pub loads: Vec<u64>,
    /// The highest load.
    pub peak: u64,
    /// The lower bound, in bytes.
    pub bound: u64,
    /// Bytes in a unit. Nothing is gained by an offset that is not a multiple of this.
    pub unit: u64,
    /// The alignment that all buffers share, in bytes. It divides `unit`.
    pub grain: u64,
    /// For each buffer, its piece and how many bytes into that it lies.
    seats: Vec<(u32, u64)>,
    /// For each slab, its buffer.
    owners: Vec<u32>,
}

/// The piece of a buffer whose chain takes no memory.
const NO_PIECE: u32 = u32::MAX;

impl Shapes {
    /// Each of `buffers` has passed [`Buffer::validate`].
    pub fn new(buffers: &[Buffer]) -> Result<Self, PlanError> {
        let grain = buffers.iter().fold(0, |grain, buffer| gcd(grain, buffer.alignment)).max(1);
        let mut shapes = Self {
            pieces: Vec::with_capacity(buffers.len()),
            slabs: Vec::with_capacity(buffers.len()),
            loads: Vec::new(),
            peak: 0,
            bound: 0,
            unit: 1,
            grain,
            seats: vec![(NO_PIECE, 0); buffers.len()],
            owners: Vec::with_capacity(buffers.len()),
        };
        shapes.join_chains(buffers)?;
        shapes.cut_sections(buffers)?;
        shapes.divide_into_units();
        Ok(shapes)
    }

    pub fn slabs(&self, piece: &Piece) -> &[Slab] {
        &self.slabs[piece.slabs.start as usize..piece.slabs.end as usize]
    }

    /// The offset of each buffer, in bytes.
    pub fn buffer_offsets(&self, packing: &Packing) -> Vec<u64> {
        let base = |piece: u32| packing.offsets.get(piece as usize).copied().unwrap_or(0);
        let offset = |&(piece, inset)| base(piece).saturating_mul(self.unit).saturating_add(inset);
        self.seats.iter().map(offset).collect()
    }

    /// Makes the pieces and slabs, in bytes and as yet without spans.
    fn join_chains(&mut self, buffers: &[Buffer]) -> Result<(), PlanError> {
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
            let piece = if height == 0 { NO_PIECE } else { self.pieces.len() as u32 };
            let (first_slab, mut bottom, mut alignment) = (self.slabs.len() as u32, 0, 1);
            let heir = |&index: &usize| heirs[index].map(|heir| heir as usize);
            for index in std::iter::successors(Some(first), heir) {
                let buffer = &buffers[index];
                bottom += buffer.overwrites.map_or(0, |older| older.offset);
                if !bottom.is_multiple_of(buffer.alignment) {
                    return Err(Flaw::Misaligned.of(index));
                }
                let factor = buffer.alignment / gcd(alignment, buffer.alignment);
                alignment = alignment.checked_mul(factor).ok_or(Flaw::TooLarge.of(index))?;
                self.seats[index] = (piece, bottom);
                if buffer.extent() > 0 && !own_time(buffers, index).is_empty() {
                    let top = bottom + buffer.extent().next_multiple_of(self.grain);
                    self.slabs.push(Slab { span: Span::default(), bottom, top });
                    self.owners.push(index as u32);
                }
            }
            if height > 0 {
                let slabs = first_slab..self.slabs.len() as u32;
                self.pieces.push(Piece { span: Span::default(), height, alignment, slabs });
            }
        }
        Ok(())
    }

    /// Runs through time, to find the spans, the loads and the bound.
    fn cut_sections(&mut self, buffers: &[Buffer]) -> Result<(), PlanError> {
        let mut events = Vec::with_capacity(2 * self.slabs.len());
        for (slab, &owner) in (0_u32..).zip(&self.owners) {
            let time = own_time(buffers, owner as usize);
            events.extend([(time.start, true, slab), (time.end, false, slab)]);
        }
        events.sort_unstable();
        let (mut load, mut bytes, mut rising, mut fullest) = (0_u64, 0, false, 0);
        for (_, starts, slab) in events {
            let owner = self.owners[slab as usize] as usize;
            let slab = &mut self.slabs[slab as usize];
            if starts {
                slab.span.start = self.loads.len() as u32;
                load = load.saturating_add(slab.top - slab.bottom);
                if load > Problem::MAX_BYTES.next_multiple_of(self.grain) {
                    return Err(Flaw::TotalOverflow.of(owner));
                }
                bytes += buffers[owner].extent();
                self.bound = self.bound.max(bytes);
                if load > self.peak {
                    (self.peak, fullest) = (load, self.loads.len());
                }
            } else {
                if rising {
                    self.loads.push(load);
                }
                slab.span.end = self.loads.len() as u32;
                load -= slab.top - slab.bottom;
                bytes -= buffers[owner].extent();
            }
            rising = starts;
        }
        for piece in &mut self.pieces {
            let span = |slab: u32| self.slabs[slab as usize].span;
            let (first, last) = (span(piece.slabs.start), span(piece.slabs.end - 1));
            piece.span = Span { start: first.start, end: last.end };
        }
        // Rounding up to the grain is lost for every buffer but the highest.
        let rounding = (self.slabs.iter().zip(&self.owners))
            .filter(|(slab, _)| slab.span.sections().contains(&fullest))
            .map(|(slab, &owner)| slab.top - slab.bottom - buffers[owner as usize].extent());
        self.bound = self.bound.max(self.peak - rounding.max().unwrap_or(0));
        Ok(())
    }

    fn divide_into_units(&mut self) {
        let common = self.slabs.iter().fold(0, |unit, slab| gcd(gcd(unit, slab.top), slab.bottom));
        let aligns_all = self.pieces.iter().all(|piece| common.is_multiple_of(piece.alignment));
        self.unit = if aligns_all { common.max(self.grain) } else { self.grain };
        let unit = self.unit;
        for piece in &mut self.pieces {
            piece.height /= unit;
            piece.alignment = piece.alignment.div_ceil(unit);
        }
        for slab in &mut self.slabs {
            (slab.bottom, slab.top) = (slab.bottom / unit, slab.top / unit);
        }
        self.loads.iter_mut().for_each(|load| *load /= unit);
        self.peak /= unit;
    }
}

/// When a buffer needs memory of its own, which is after the one that it overwrites.
fn own_time(buffers: &[Buffer], index: usize) -> Range<u64> {
    let buffer = &buffers[index];
    buffer.overwrites.map_or(buffer.lower, |older| buffers[older.buffer].upper)..buffer.upper
}

fn gcd(a: u64, b: u64) -> u64 {
    if a == 0 { b } else { gcd(b % a, a) }
}
