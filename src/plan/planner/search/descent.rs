//! Branch and bound: is there a packing within a given capacity?
//!
//! Any packing can be let fall until each piece rests on another or on the floor, so it is enough
//! to build from the bottom up. Each step takes a piece in a valley. Either it *rests* there, and
//! lifts all that it meets, or it is *barred* from there, and must wait for a piece under it.
//!
//! A dead end yields a [`Conflict`], the pieces that cannot be packed even alone. Steps that
//! touched none of them are undone without trying their other branch. Whenever the remaining
//! pieces fall into groups that do not meet, each group is packed apart.

use std::cmp::Reverse;

use super::conflict::Conflict;
use super::outlook::{Outlook, State};
use crate::plan::planner::meter::Meter;
use crate::plan::planner::shapes::{Shapes, Span};

pub enum Verdict {
    Packed(Vec<u64>),
    /// There is no packing of the pieces' enclosing rectangles.
    Impossible,
    Unknown,
}

enum Halt {
    Conflict(Conflict),
    /// The dead ends or the meter ran out.
    Spent,
}

/// One depth-first search. The pieces must be in order of start.
pub struct Descent<'a, 'm> {
    shapes: &'a Shapes,
    outlook: Outlook<'a>,
    /// How many more it may meet.
    dead_ends: u64,
    meter: &'a mut Meter<'m>,
    states: Vec<State>,
    /// The states that were overwritten, oldest first.
    trail: Vec<(u32, State)>,
}

impl<'a, 'm> Descent<'a, 'm> {
    pub fn new(outlook: Outlook<'a>, dead_ends: u64, meter: &'a mut Meter<'m>) -> Self {
        let shapes = outlook.shapes;
        let states = vec![State::default(); shapes.pieces.len()];
        Self { shapes, outlook, dead_ends, meter, states, trail: Vec::new() }
    }

    pub fn run(mut self) -> Verdict {
        let all: Vec<_> = (0..self.states.len() as u32).collect();
        match self.pack(&all) {
            // Nothing lifts a piece once it is placed.
            Ok(()) => Verdict::Packed(self.states.iter().map(|state| state.rest).collect()),
            Err(Halt::Conflict(_)) => Verdict::Impossible,
            Err(Halt::Spent) => Verdict::Unknown,
        }
    }

    /// On a conflict, the caller undoes the trail.
    fn pack(&mut self, members: &[u32]) -> Result<(), Halt> {
        let mut groups: Vec<_> = self.shapes.groups(members).collect();
        // The one most likely to fail goes first, so that less work is lost when it does.
        groups.sort_by_cached_key(|&(_, span)| Reverse(self.outlook.worst_blame(span).to_bits()));
        groups.into_iter().try_for_each(|(group, span)| self.pack_group(group, span))
    }

    fn pack_group(&mut self, group: &[u32], span: Span) -> Result<(), Halt> {
        // The pieces barred here, each time with the reason.
        let mut bars = Vec::new();
        let mut conflict = loop {
            self.meter.go_on().ok_or(Halt::Spent)?;
            if let Err(mut conflict) = self.outlook.survey(group, span, &self.states, self.meter) {
                self.dead_ends = self.dead_ends.checked_sub(1).ok_or(Halt::Spent)?;
                self.add_supports(&mut conflict, group);
                break conflict;
            }
            let forced = self.outlook.forced(group, span, &self.states);
            let chosen = forced.unwrap_or_else(|| self.outlook.choose(group, span, &self.states));
            let others: Vec<_> = group.iter().copied().filter(|&index| index != chosen).collect();
            let mark = self.trail.len();
            self.lift(&others, chosen);
            let lifted = mark..self.trail.len();
            let mut conflict = match self.pack(&others) {
                Err(Halt::Conflict(conflict)) => conflict,
                done => return done,
            };
            let mattered = self.trail[lifted].iter().any(|&(index, _)| conflict.has(index));
            for (index, state) in self.trail.drain(mark..).rev() {
                self.states[index as usize] = state;
            }
            if !mattered {
                break conflict;
            }
            conflict.add(chosen);
            self.add_supports(&mut conflict, group);
            if forced.is_some() {
                break conflict;
            }
            bars.push((self.bar_with_twins(chosen, group), conflict));
        };
        for (barred, reason) in bars.iter().rev() {
            if barred.iter().any(|&index| conflict.has(index)) {
                conflict.join(reason);
            }
        }
        Err(Halt::Conflict(conflict))
    }

    /// Raises over `placed` all of `others` that meet it.
    fn lift(&mut self, others: &[u32], placed: u32) {
        let pieces = &self.shapes.pieces;
        let (below, offset) = (&pieces[placed as usize], self.states[placed as usize].rest);
        for &index in others {
            let (piece, old) = (&pieces[index as usize], self.states[index as usize]);
            let rest = piece.align(offset + below.height);
            if piece.span.meets(below.span) && rest > old.rest {
                // Two pieces of one span can change places, and the other order has failed.
                let swappable = piece.span == below.span && piece.is_free() && below.is_free();
                let barred = old.barred && old.rest == offset && swappable;
                self.set(index, State { rest, barred });
            }
        }
    }

    /// Bars `failed`, and those that would fail likewise. Returns them all.
    fn bar_with_twins(&mut self, failed: u32, group: &[u32]) -> Vec<u32> {
        let likeness = |index: u32| {
            let piece = &self.shapes.pieces[index as usize];
            (piece.span, piece.height, piece.alignment, self.states[index as usize])
        };
        let twins: Vec<_> =
            group.iter().copied().filter(|&index| likeness(index) == likeness(failed)).collect();
        for &index in &twins {
            self.set(index, State { barred: true, ..self.states[index as usize] });
        }
        twins
    }

    /// How high a barred piece must go depends on all that it could rest on, so those share in
    /// any conflict that it is in.
    fn add_supports(&self, conflict: &mut Conflict, group: &[u32]) {
        let span = |index: u32| self.shapes.pieces[index as usize].span;
        let is_barred = |index: u32| self.states[index as usize].barred;
        let mut open: Vec<_> =
            group.iter().copied().filter(|&i| conflict.has(i) && is_barred(i)).collect();
        while let Some(barred) = open.pop() {
            for &index in group {
                if !conflict.has(index) && span(index).meets(span(barred)) {
                    conflict.add(index);
                    open.extend(is_barred(index).then_some(index));
                }
            }
        }
    }

    fn set(&mut self, index: u32, state: State) {
        self.trail.push((index, std::mem::replace(&mut self.states[index as usize], state)));
    }
}
