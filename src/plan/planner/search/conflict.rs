//! Why a descent met a dead end.

/// Pieces that cannot all be packed from where they now stand, whatever is done with the others.
pub struct Conflict(Vec<bool>);

impl Conflict {
    /// A conflict of `members`, out of so many `pieces`.
    pub fn new(pieces: usize, members: impl IntoIterator<Item = u32>) -> Self {
        let mut conflict = Self(vec![false; pieces]);
        members.into_iter().for_each(|index| conflict.add(index));
        conflict
    }

    pub fn has(&self, index: u32) -> bool {
        self.0[index as usize]
    }

    pub fn add(&mut self, index: u32) {
        self.0[index as usize] = true;
    }

    pub fn join(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own |= other);
    }
}
