//! Cuts a problem into parts that can be packed apart, at no loss.
//!
//! Pieces fall into groups wherever none is live. A piece that lasts throughout its group can go
//! at the bottom, and with it gone the group may fall apart again. So weights sink, and each step
//! of a model becomes a part. Only the parts that reach above the peak need any more work.

use crate::plan::planner::shapes::{Packing, Shapes, lcm};

/// Cutting ends once it has looked at this many pieces, since deep nesting makes it quadratic.
const MOST_VISITS: usize = 20_000_000;

pub struct Part {
    /// In order of start.
    pub shapes: Shapes,
    pub packing: Packing,
    /// The height of the pieces that were sunk under it.
    pub base: u64,
    /// Which pieces of the whole problem these are.
    members: Vec<u32>,
}

impl Part {
    pub fn top(&self) -> u64 {
        self.base + self.packing.height
    }

    /// Puts its packing into that of the whole problem.
    pub fn write(&self, offsets: &mut [u64]) {
        for (&member, offset) in self.members.iter().zip(&self.packing.offsets) {
            offsets[member as usize] = self.base + offset;
        }
    }
}

/// Returns the parts that reach above `peak`. `offsets` stay a packing, and no higher.
pub fn split(shapes: &Shapes, peak: u64, offsets: &mut [u64]) -> Vec<Part> {
    let piece = |index: u32| &shapes.pieces[index as usize];
    let mut pending = vec![(shapes.order_by(|piece| std::cmp::Reverse(piece.span.start)), 0)];
    let (mut parts, mut visits) = (Vec::new(), 0);
    while let Some((members, base)) = pending.pop() {
        visits += members.len();
        for (group, span) in shapes.groups(&members) {
            if group.iter().all(|&index| offsets[index as usize] + piece(index).height <= peak) {
                continue;
            }
            // Sinking moves the others by its height, which must not undo their alignment.
            let period = group.iter().try_fold(1, |period, &i| lcm(period, piece(i).alignment));
            let period = period.filter(|_| visits < MOST_VISITS);
            let (sunk, rest): (Vec<_>, Vec<_>) = group.iter().partition(|&&index| {
                let piece = piece(index);
                let keeps_alignment = period.is_some_and(|p| piece.height.is_multiple_of(p));
                piece.span == span && shapes.is_rectangle(piece) && keeps_alignment
            });
            if sunk.is_empty() {
                let shapes = shapes.select(&rest, span);
                let local = rest.iter().map(|&index| offsets[index as usize] - base).collect();
                parts.push(Part { packing: shapes.packing(local), shapes, base, members: rest });
            } else {
                let base = sink(shapes, sunk, &rest, base, offsets);
                pending.push((rest, base));
            }
        }
    }
    parts
}

/// Stacks `sunk` on `base`, and lifts each of `rest` by those that were above it. Returns the top
/// of the stack.
fn sink(shapes: &Shapes, mut sunk: Vec<u32>, rest: &[u32], base: u64, offsets: &mut [u64]) -> u64 {
    sunk.sort_unstable_by_key(|&index| offsets[index as usize]);
    let mut top = base;
    let mut moves = Vec::with_capacity(sunk.len());
    for index in sunk {
        moves.push((std::mem::replace(&mut offsets[index as usize], top), top));
        top += shapes.pieces[index as usize].height;
    }
    for &index in rest {
        let offset = &mut offsets[index as usize];
        let first_above = moves.get(moves.partition_point(|&(old, _)| old < *offset));
        *offset += first_above.map_or(0, |&(_, new)| top - new);
    }
    top
}
