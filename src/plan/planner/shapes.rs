//! The buffers as the packers see them: time in sections, memory in units, overwrites joined.
//!
//! A *section* is a moment just before an end that follows a start. Two lifetimes meet exactly if
//! they share a section. A *piece* is what moves as one: a buffer, and the chain of those that
//! overwrite it. It is made of a *slab* for each, no larger than the one before.

use std::cmp::Reverse;
use std::ops::Range;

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

    pub fn meets(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }

    pub fn has(self, section: usize) -> bool {
        self.sections().contains(&section)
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
    pub slabs: Range<u32>,
}

impl Piece {
    /// Whether it can go at any offset.
    pub fn is_free(&self) -> bool {
        self.alignment == 1
    }

    /// The logarithm of its size: of its length if `tilt` is 0, of its height if 1, or in between.
    pub fn bulk(&self, tilt: f64) -> f64 {
        (self.height as f64).ln() * tilt + f64::from(self.span.len()).ln() * (1. - tilt)
    }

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

#[derive(Clone, Debug, Default)]
pub struct Shapes {
    pub pieces: Vec<Piece>,
    pub slabs: Vec<Slab>,
    pub sections: usize,
}

impl Shapes {
    pub fn slabs(&self, piece: &Piece) -> &[Slab] {
        &self.slabs[piece.slabs.start as usize..piece.slabs.end as usize]
    }

    /// Whether it fills its enclosing rectangle.
    pub fn is_rectangle(&self, piece: &Piece) -> bool {
        self.slabs(piece).iter().all(|slab| slab.top - slab.bottom == piece.height)
    }

    /// The pieces, highest key first.
    pub fn order_by<K: Ord>(&self, mut key: impl FnMut(&Piece) -> K) -> Vec<u32> {
        let mut keyed: Vec<_> = self.pieces.iter().map(|p| Reverse(key(p))).zip(0..).collect();
        keyed.sort_unstable();
        keyed.into_iter().map(|(_, index)| index).collect()
    }

    pub fn packing(&self, offsets: Vec<u64>) -> Packing {
        let tops = self.pieces.iter().zip(&offsets).map(|(p, at)| at.saturating_add(p.height));
        Packing { height: tops.max().unwrap_or(0), offsets }
    }

    /// Just the `members`, which all lie within `span`, with its start as section 0.
    pub fn select(&self, members: &[u32], span: Span) -> Self {
        let shift = |old: Span| Span { start: old.start - span.start, end: old.end - span.start };
        let mut new = Self { sections: span.len() as usize, ..Self::default() };
        for piece in members.iter().map(|&index| &self.pieces[index as usize]) {
            let first = new.slabs.len() as u32;
            let slabs = self.slabs(piece).iter();
            new.slabs.extend(slabs.map(|slab| Slab { span: shift(slab.span), ..*slab }));
            let slabs = first..new.slabs.len() as u32;
            new.pieces.push(Piece { span: shift(piece.span), slabs, ..*piece });
        }
        new
    }

    /// Cuts `members`, which are in order of start, wherever none of them is live.
    pub fn groups<'a>(&self, mut members: &'a [u32]) -> impl Iterator<Item = (&'a [u32], Span)> {
        std::iter::from_fn(move || {
            let mut span = self.pieces[*members.first()? as usize].span;
            let count = members.iter().position(|&index| {
                let next = self.pieces[index as usize].span;
                let apart = next.start >= span.end;
                if !apart {
                    span.end = span.end.max(next.end);
                }
                apart
            });
            Some((members.split_off(..count.unwrap_or(members.len()))?, span))
        })
    }
}

pub fn gcd(a: u64, b: u64) -> u64 {
    if a == 0 { b } else { gcd(b % a, a) }
}

pub fn lcm(a: u64, b: u64) -> Option<u64> {
    a.checked_mul(b / gcd(a, b))
}
