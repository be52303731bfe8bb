//! The pieces yet to be placed, indexed for one question: which comes first of those in a span?
//!
//! This is a k-d tree of the points (start, end), stored like a binary heap.

use super::meter::Meter;
use super::shapes::{Piece, Span};

/// A query settles for the best so far once it has seen this many nodes. It takes O(log n) to find
/// some piece, so this keeps every query at that. Few queries get this far.
const MOST_VISITS: u32 = 256;

/// What is known of the waiting pieces under a node.
#[derive(Clone, Copy, PartialEq)]
struct Node {
    /// The rank of the first of them, and its span.
    rank: u32,
    span: Span,
    latest_start: u32,
    earliest_end: u32,
}

impl Node {
    const EMPTY: Self = Self::leaf(u32::MAX, Span { start: 0, end: u32::MAX });

    const fn leaf(rank: u32, span: Span) -> Self {
        Self { rank, span, latest_start: span.start, earliest_end: span.end }
    }

    fn join(self, other: Self) -> Self {
        Self {
            latest_start: self.latest_start.max(other.latest_start),
            earliest_end: self.earliest_end.min(other.earliest_end),
            ..if self.rank < other.rank { self } else { other }
        }
    }
}

pub struct Waiting {
    nodes: Vec<Node>,
    /// The leaf of each rank.
    leaves: Vec<u32>,
}

impl Waiting {
    /// A piece's rank is its place in `order`.
    pub fn new(pieces: &[Piece], order: &[u32]) -> Self {
        let mut points: Vec<_> =
            (0..).zip(order).map(|(rank, &piece)| (pieces[piece as usize].span, rank)).collect();
        let width = points.len().next_power_of_two();
        arrange(&mut points, width, true);
        let mut nodes = vec![Node::EMPTY; 2 * width];
        let mut leaves = vec![0; points.len()];
        for (leaf, (span, rank)) in (width..).zip(points) {
            nodes[leaf] = Node::leaf(rank, span);
            leaves[rank as usize] = leaf as u32;
        }
        for node in (1..width).rev() {
            nodes[node] = nodes[2 * node].join(nodes[2 * node + 1]);
        }
        Self { nodes, leaves }
    }

    /// Removes the first piece that lies within `span`, and returns its rank.
    pub fn take(&mut self, span: Span, meter: &mut Meter) -> Option<usize> {
        let (mut best, mut visits) = (u32::MAX, 0);
        self.find(1, span, &mut best, &mut visits);
        meter.charge(visits as usize + self.nodes.len().ilog2() as usize);
        let mut node = *self.leaves.get(best as usize)? as usize;
        let mut value = Node::EMPTY;
        while node > 0 && self.nodes[node] != value {
            self.nodes[node] = value;
            value = value.join(self.nodes[node ^ 1]);
            node /= 2;
        }
        Some(best as usize)
    }

    fn find(&self, index: usize, within: Span, best: &mut u32, visits: &mut u32) {
        *visits += 1;
        let node = &self.nodes[index];
        if node.rank >= *best
            || node.latest_start < within.start
            || node.earliest_end > within.end
            || (*visits > MOST_VISITS && *best != u32::MAX)
        {
            return;
        }
        // A leaf that gets here is within the span, so what follows sees no leaves.
        if node.span.start >= within.start && node.span.end <= within.end {
            *best = node.rank;
            return;
        }
        let better = 2 * index + usize::from(self.nodes[2 * index].rank != node.rank);
        self.find(better, within, best, visits);
        self.find(better ^ 1, within, best, visits);
    }
}

/// Orders the points of a subtree of `width` leaves, halving them by start and by end in turn.
fn arrange(points: &mut [(Span, u32)], width: usize, by_start: bool) {
    if points.len() < 2 {
        return;
    }
    let half = width / 2;
    if points.len() <= half {
        return arrange(points, half, by_start);
    }
    points.select_nth_unstable_by_key(half, |(Span { start, end }, _)| {
        let (major, minor) = if by_start { (start, end) } else { (end, start) };
        u64::from(*major) << 32 | u64::from(*minor)
    });
    let (left, right) = points.split_at_mut(half);
    arrange(left, half, !by_start);
    arrange(right, half, !by_start);
}
