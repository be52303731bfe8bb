//! The checker. It works on the buffers as they were given, and is the only maker of a [`Plan`].

use std::collections::BTreeMap;

use super::{Buffer, Flaw, PlanError, Problem};

/// An offset for every buffer of a [`Problem`], which has passed [the checker](Problem::check).
///
/// Offsets count from the start of the block, which must itself be aligned for every buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    offsets: Vec<u64>,
    total: u64,
    lower_bound: u64,
    pub(super) optimal: bool,
}

impl Plan {
    /// Where each buffer starts, in the order of [`Problem::buffers`].
    pub fn offsets(&self) -> &[u64] {
        &self.offsets
    }

    /// The size of the block: where the highest buffer ends, with its padding.
    pub fn total(&self) -> u64 {
        self.total
    }

    /// The [lower bound](Problem::lower_bound) of its problem.
    pub fn lower_bound(&self) -> u64 {
        self.lower_bound
    }

    /// Whether it is known that no plan is smaller by a whole unit of the alignment that all the
    /// buffers share. Either this one is at the lower bound, or a search has ruled out the rest.
    pub fn is_optimal(&self) -> bool {
        self.optimal
    }

    pub(super) fn checked(problem: &Problem, offsets: Vec<u64>) -> Result<Self, PlanError> {
        let buffers = problem.buffers();
        if offsets.len() != buffers.len() {
            return Err(PlanError::OffsetCount { buffers: buffers.len(), offsets: offsets.len() });
        }
        let mut total = 0;
        for (index, (buffer, &offset)) in buffers.iter().zip(&offsets).enumerate() {
            total = total.max(end(buffer, offset, &offsets).map_err(|flaw| flaw.of(index))?);
        }
        check_overlaps(buffers, &offsets)?;
        Ok(Self { offsets, total, lower_bound: problem.lower_bound(), optimal: false })
    }
}

/// Where `buffer` ends, if `offset` suits it.
fn end(buffer: &Buffer, offset: u64, offsets: &[u64]) -> Result<u64, Flaw> {
    let end = offset.saturating_add(buffer.size).saturating_add(buffer.padding);
    if end > Problem::MAX_BYTES {
        return Err(Flaw::TotalOverflow);
    }
    if !offset.is_multiple_of(buffer.alignment) {
        return Err(Flaw::Misaligned);
    }
    match buffer.overwrites {
        Some(older) if offsets[older.buffer].checked_add(older.offset) != Some(offset) => {
            Err(Flaw::NotInPlace)
        }
        _ => Ok(end),
    }
}

/// Runs through time, keeping the live buffers in order of address.
fn check_overlaps(buffers: &[Buffer], offsets: &[u64]) -> Result<(), PlanError> {
    let (mut starts, mut ends) = (Vec::new(), Vec::new());
    for (index, buffer) in buffers.iter().enumerate() {
        // An overwrite is inside the older buffer for as long as that one lasts.
        let start = buffer.overwrites.map_or(buffer.lower, |older| buffers[older.buffer].upper);
        if start < buffer.upper && buffer.size + buffer.padding > 0 {
            starts.push((start, index));
            ends.push((buffer.upper, offsets[index]));
        }
    }
    starts.sort_unstable();
    ends.sort_unstable();
    let mut ends = ends.into_iter().peekable();
    let mut live = BTreeMap::<u64, (u64, usize)>::new();
    for (now, index) in starts {
        while let Some((_, offset)) = ends.next_if(|&(time, _)| time <= now) {
            live.remove(&offset);
        }
        let offset = offsets[index];
        let end = offset + buffers[index].size + buffers[index].padding;
        // The live buffers are disjoint, so the last to begin before `end` reaches furthest.
        match live.range(..end).next_back() {
            Some((_, &(reach, other))) if reach > offset => {
                return Err(PlanError::Overlap(other, index));
            }
            _ => live.insert(offset, (end, index)),
        };
    }
    Ok(())
}
