//! What a descent can tell of the pieces still to place: whether they may fit, and which is next.

use super::conflict::Conflict;
use crate::plan::planner::meter::Meter;
use crate::plan::planner::shapes::{Shapes, Span};

/// Sections that can be updated in the time of one step of work.
const SECTIONS_PER_STEP: usize = 16;

/// Where a piece stands in a descent.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct State {
    /// Its offset, if it were laid on what is placed.
    pub rest: u64,
    /// Whether that offset has been ruled out.
    pub barred: bool,
}

pub struct Outlook<'a> {
    pub shapes: &'a Shapes,
    capacity: u64,
    /// For each piece, how much it is preferred to others that could take its place.
    appeal: &'a [f32],
    /// For each section, about how often it has overflowed of late.
    blame: &'a mut [f32],
    // The rest is what the last survey found.
    /// The lowest offset that each piece can still get.
    lowest: Vec<u64>,
    /// The group's pieces, as (lowest offset, index), in order.
    rising: Vec<(u64, u32)>,
    /// For each section, the least of those offsets, and the sum of the pieces' heights.
    floor: Vec<u64>,
    load: Vec<u64>,
}

impl<'a> Outlook<'a> {
    pub fn new(shapes: &'a Shapes, capacity: u64, appeal: &'a [f32], blame: &'a mut [f32]) -> Self {
        let (floor, load) = (vec![0; shapes.sections], vec![0; shapes.sections]);
        let lowest = vec![0; shapes.pieces.len()];
        Self { shapes, capacity, appeal, blame, lowest, rising: Vec::new(), floor, load }
    }

    pub fn worst_blame(&self, span: Span) -> f32 {
        self.blame[span.sections()].iter().copied().fold(0., f32::max)
    }

    /// Looks for a reason why `group`, which covers `span`, cannot be packed.
    pub fn survey(
        &mut self,
        group: &[u32],
        span: Span,
        states: &[State],
        meter: &mut Meter,
    ) -> Result<(), Conflict> {
        let pieces = &self.shapes.pieces;
        let alone = |index| Conflict::new(pieces.len(), [index]);
        self.find_lowest(group, states, meter).map_err(alone)?;
        // In each section, the pieces that start at some height or above must fit above it.
        self.load[span.sections()].fill(0);
        for &(lowest, index) in self.rising.iter().rev() {
            let piece = &pieces[index as usize];
            let room = self.capacity - lowest;
            // Neither is over 2^63, so a difference has its top bit set if it is negative. Unlike
            // a comparison of 64 bits, this is vectorised on every target.
            let mut differences = 0;
            for load in &mut self.load[piece.span.sections()] {
                *load += piece.height;
                differences |= room.wrapping_sub(*load);
            }
            self.floor[piece.span.sections()].fill(lowest);
            meter.charge(piece.span.len() as usize / SECTIONS_PER_STEP);
            if differences >> 63 == 1 {
                return Err(self.overflow(group, piece.span, lowest));
            }
        }
        // If nothing can fill the place from which a piece is barred, it would fall back there.
        let hangs = |&index: &u32| {
            let (piece, state) = (&pieces[index as usize], states[index as usize]);
            let is_empty = |&floor: &u64| floor >= state.rest + piece.height;
            state.barred && self.floor[piece.span.sections()].iter().all(is_empty)
        };
        group.iter().copied().find(hangs).map_or(Ok(()), |index| Err(alone(index)))
    }

    /// Fills `lowest` and `rising`, or returns a piece that must start above the capacity.
    fn find_lowest(
        &mut self,
        group: &[u32],
        states: &[State],
        meter: &mut Meter,
    ) -> Result<(), u32> {
        let piece = |index: u32| &self.shapes.pieces[index as usize];
        let mut barred = Vec::new();
        self.rising.clear();
        for &index in group {
            let state = states[index as usize];
            (if state.barred { &mut barred } else { &mut self.rising }).push((state.rest, index));
        }
        meter.charge(group.len() * (3 + barred.len() / 4));
        // A barred piece lies on another, which may be barred too: these are shortest paths.
        let top_under = |upper: u32, (offset, lower): (u64, u32)| {
            let meets = piece(upper).span.meets(piece(lower).span);
            if meets { offset.saturating_add(piece(lower).height) } else { u64::MAX }
        };
        for (offset, index) in &mut barred {
            let tops = self.rising.iter().map(|&support| top_under(*index, support));
            *offset = tops.min().unwrap_or(u64::MAX);
        }
        while let Some(next) = (0..barred.len()).min_by_key(|&next| barred[next]) {
            let (offset, index) = barred.swap_remove(next);
            let settled = (piece(index).align(offset), index);
            self.rising.push(settled);
            for (offset, index) in &mut barred {
                *offset = top_under(*index, settled).min(*offset);
            }
        }
        self.rising.sort_unstable();
        for &(offset, index) in &self.rising {
            self.lowest[index as usize] = offset;
        }
        let too_high = self.rising.last().filter(|&&(offset, _)| offset > self.capacity);
        too_high.map_or(Ok(()), |&(_, index)| Err(index))
    }

    /// The pieces from `height` up in the fullest section of `span`.
    fn overflow(&mut self, group: &[u32], span: Span, height: u64) -> Conflict {
        let section = span.sections().max_by_key(|&s| self.load[s]).expect("no span is empty");
        self.blame[section] += 1.;
        let pieces = &self.shapes.pieces;
        let members = group.iter().copied().filter(|&index| {
            pieces[index as usize].span.has(section) && self.lowest[index as usize] >= height
        });
        Conflict::new(pieces.len(), members)
    }

    /// A piece that can be placed at no loss, because it lies under the whole group.
    pub fn forced(&self, group: &[u32], span: Span, states: &[State]) -> Option<u32> {
        let piece = |index: u32| &self.shapes.pieces[index as usize];
        let bottom = self.rising.iter().take_while(|(offset, _)| *offset == self.rising[0].0);
        let mut bottom = bottom.map(|&(_, index)| index);
        let found = bottom.find(|&i| piece(i).span == span && !states[i as usize].barred);
        found.filter(|_| group.iter().all(|&index| piece(index).is_free()))
    }

    /// The most appealing piece that can lie on the floor of the most pressing section.
    pub fn choose(&self, group: &[u32], span: Span, states: &[State]) -> u32 {
        let section = self.most_pressing(span, states);
        let fits = |index: &usize| {
            let on_floor = !states[*index].barred && self.lowest[*index] == self.floor[section];
            on_floor && self.shapes.pieces[*index].span.has(section)
        };
        let candidates = group.iter().map(|&index| index as usize).filter(fits);
        let best = candidates.max_by(|&a, &b| self.appeal[a].total_cmp(&self.appeal[b]));
        best.expect("a barred piece lies on a lower one, so it is never a valley's floor") as u32
    }

    /// Of the sections in valleys, the one with the fewest ways to go on and the most blame.
    fn most_pressing(&self, span: Span, states: &[State]) -> usize {
        let (first, floor) = (span.start as usize, &self.floor[span.sections()]);
        // About how many pieces could lie on each section's floor.
        let mut ways = vec![0_i32; floor.len() + 1];
        for &(offset, index) in &self.rising {
            let sections = self.shapes.pieces[index as usize].span.sections();
            if !states[index as usize].barred && self.floor[sections.start] == offset {
                ways[sections.start - first] += 1;
                ways[sections.end - first] -= 1;
            }
        }
        for section in 1..ways.len() {
            ways[section] += ways[section - 1];
        }
        let (mut best, mut start) = ((f32::INFINITY, first), 0_usize);
        for level in floor.chunk_by(|a, b| a == b) {
            let (end, height) = (start + level.len(), level[0]);
            let mut walls = floor[..start].last().into_iter().chain(floor.get(end));
            if walls.all(|&wall| wall > height) {
                for (section, &ways) in (first + start..).zip(&ways[start..end]) {
                    // With room to spare, leaving the floor bare is one more way.
                    let spare = height + self.load[section] < self.capacity;
                    let score = (ways + i32::from(spare)) as f32 / (1. + self.blame[section]);
                    if score < best.0 {
                        best = (score, section);
                    }
                }
            }
            start = end;
        }
        best.1
    }
}
