//! Packs from the bottom up, in O(n log n) whatever the lifetimes.
//!
//! The skyline is the top of what is placed. Each step takes a valley of it and lays there the
//! first piece that fits between its walls, or, if none does, fills it up to the lower wall.

use super::meter::Meter;
use super::shapes::{Packing, Shapes, Span};
use super::waiting::Waiting;

/// A level stretch of the skyline.
#[derive(Clone, Copy)]
struct Ledge {
    span: Span,
    height: u64,
}

/// Packs the pieces, preferring those early in `order`. A chain takes its enclosing rectangle.
/// Gives up if the meter says so.
pub fn pack(shapes: &Shapes, order: &[u32], meter: &mut Meter) -> Option<Packing> {
    let mut waiting = Waiting::new(&shapes.pieces, order);
    let mut packing = Packing { offsets: vec![0; order.len()], height: 0 };
    // The skyline is `left`, which descends, and then `right` backwards.
    let mut left = Vec::<Ledge>::new();
    let mut right = vec![Ledge { span: Span { start: 0, end: shapes.sections as u32 }, height: 0 }];
    while let Some(mut ledge) = right.pop() {
        while let Some(next) = right.pop_if(|next| next.height == ledge.height) {
            ledge.span.end = next.span.end;
        }
        if let Some(previous) = left.pop_if(|previous| previous.height == ledge.height) {
            ledge.span.start = previous.span.start;
        }
        if let Some(previous) = left.pop_if(|previous| previous.height < ledge.height) {
            right.extend([ledge, previous]);
        } else if right.last().is_some_and(|next| next.height < ledge.height) {
            left.push(ledge);
        } else if let Some(rank) = waiting.take(ledge.span, meter) {
            meter.go_on()?;
            let index = order[rank] as usize;
            let piece = &shapes.pieces[index];
            packing.offsets[index] = piece.align(ledge.height);
            let top = packing.offsets[index].saturating_add(piece.height);
            packing.height = packing.height.max(top);
            let parts = [
                Ledge { span: Span { start: piece.span.end, ..ledge.span }, ..ledge },
                Ledge { span: piece.span, height: top },
                Ledge { span: Span { end: piece.span.start, ..ledge.span }, ..ledge },
            ];
            right.extend(parts.into_iter().filter(|part| part.span.len() > 0));
        } else if let Some(height) =
            left.last().into_iter().chain(right.last()).map(|wall| wall.height).min()
        {
            right.push(Ledge { height, ..ledge });
        }
    }
    Some(packing)
}
