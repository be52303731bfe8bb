//! Gives each piece in turn the lowest offset that is free throughout its life.
//!
//! Unlike the skyline it fills holes, and follows the outline of a chain. What is taken is kept in
//! a segment tree over time, as sets of ranges in which neighbours merge, so that a thousand
//! weights side by side are stepped over as one. It is quadratic at worst: callers limit its work.

use std::ops::Range;

use super::meter::Meter;
use super::shapes::{Packing, Piece, Shapes, Span};

/// Ranges that can be moved in the time of one step of work.
const MOVES_PER_STEP: usize = 16;

/// A piece takes at least this many steps, so a packing that could not end is not begun.
const LEAST_WORK_PER_PIECE: u64 = 64;

/// Disjoint ranges of addresses, in order, none touching the next.
#[derive(Clone, Default)]
struct Taken(Vec<Range<u64>>);

impl Taken {
    /// Returns whether anything was new.
    fn insert(&mut self, new: Range<u64>, meter: &mut Meter) -> bool {
        let ranges = &mut self.0;
        let first = ranges.partition_point(|range| range.end < new.start);
        let touched = ranges[first..].iter().take_while(|range| range.start <= new.end).count();
        meter.charge(2 + (ranges.len() - first) / MOVES_PER_STEP);
        if touched == 0 {
            ranges.insert(first, new);
            return true;
        }
        let merged =
            new.start.min(ranges[first].start)..new.end.max(ranges[first + touched - 1].end);
        let grew = merged != ranges[first];
        ranges[first] = merged;
        ranges.drain(first + 1..first + touched);
        grew
    }
}

#[derive(Clone, Default)]
struct Node {
    /// By the slabs that cover this node's time, but not its parent's.
    throughout: Taken,
    /// By the slabs in `throughout`, here or in any node below.
    sometime: Taken,
}

/// Ranges that a slab must avoid, less those already known to be under it.
struct Obstacles<'a> {
    ranges: &'a [Range<u64>],
    slab: Range<u64>,
}

/// The lowest offset at which `piece` clears every obstacle, unless the meter stops the search.
fn lowest_fit(piece: &Piece, mut obstacles: Vec<Obstacles<'_>>, meter: &mut Meter) -> Option<u64> {
    let (mut offset, mut moved) = (0_u64, true);
    while std::mem::take(&mut moved) {
        obstacles.retain_mut(|Obstacles { ranges, slab }| {
            meter.charge(1);
            while let Some((range, rest)) = ranges.split_first() {
                if range.start >= offset.saturating_add(slab.end) {
                    return true;
                }
                if range.end > offset.saturating_add(slab.start) {
                    (offset, moved) = (piece.align(range.end - slab.start), true);
                }
                *ranges = rest;
                meter.charge(1);
            }
            false
        });
        meter.go_on()?;
    }
    Some(offset)
}

/// Packs the pieces in `order`, unless the meter stops it.
pub fn pack(shapes: &Shapes, order: &[u32], meter: &mut Meter) -> Option<Packing> {
    meter.affords(order.len() as u64 * LEAST_WORK_PER_PIECE).then_some(())?;
    let width = shapes.sections.next_power_of_two();
    let mut nodes = vec![Node::default(); 2 * width];
    let mut packing = Packing { offsets: vec![0; order.len()], height: 0 };
    let (mut inner, mut outer) = (Vec::new(), Vec::new());
    for &index in order {
        let piece = &shapes.pieces[index as usize];
        let mut obstacles = Vec::with_capacity(32);
        for slab in shapes.slabs(piece) {
            split(slab.span, width, &mut inner, &mut outer);
            let sets = inner.iter().map(|&node| &nodes[node].sometime.0);
            let sets = sets.chain(outer.iter().map(|&node| &nodes[node].throughout.0));
            let sets = sets.filter(|ranges| !ranges.is_empty());
            obstacles.extend(sets.map(|ranges| Obstacles { ranges, slab: slab.bottom..slab.top }));
        }
        let offset = lowest_fit(piece, obstacles, meter)?;
        packing.offsets[index as usize] = offset;
        packing.height = packing.height.max(offset.checked_add(piece.height)?);
        for slab in shapes.slabs(piece) {
            let range = offset + slab.bottom..offset + slab.top;
            split(slab.span, width, &mut inner, &mut outer);
            for &node in &inner {
                if node < width {
                    nodes[node].throughout.insert(range.clone(), meter);
                }
                let mut node = node;
                // What a node already has, so do all above it.
                while node > 0 && nodes[node].sometime.insert(range.clone(), meter) {
                    node /= 2;
                }
            }
        }
    }
    Some(packing)
}

/// Finds the `inner` nodes that make up `span`, and the `outer` ones that reach past it.
fn split(span: Span, width: usize, inner: &mut Vec<usize>, outer: &mut Vec<usize>) {
    inner.clear();
    outer.clear();
    let (start, end) = (width + span.start as usize, width + span.end as usize);
    for level in (1..=width.ilog2()).rev() {
        let cut = |edge: usize| !edge.is_multiple_of(1 << level);
        if cut(start) {
            outer.push(start >> level);
        }
        if cut(end) && outer.last() != Some(&(end >> level)) {
            outer.push(end >> level);
        }
    }
    let (mut left, mut right) = (start, end);
    while left < right {
        if left % 2 == 1 {
            inner.push(left);
        }
        if right % 2 == 1 {
            inner.push(right - 1);
        }
        (left, right) = (left.div_ceil(2), right / 2);
    }
}
