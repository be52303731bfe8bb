//! The figures that are kept for a stack.

/// What a stack or a place has allocated. Each figure is an estimate of the whole, not a count of samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Bytes held at the moment when its kind of memory was at its peak.
    pub peak: u64,
    /// Bytes gained in a second, if it kept growing. Otherwise 0.
    ///
    /// A stack *kept growing* if it went on setting new highs through at least two thirds of its life,
    /// by more than sampling could explain. The rate is a least-squares slope.
    pub growth: u64,
    /// Bytes held at the end.
    pub live: u64,
    /// Blocks held at the end.
    pub live_blocks: u64,
    /// Bytes of all allocations, freed or not.
    pub allocated: u64,
    /// The number of those allocations.
    pub allocated_blocks: u64,
}

/// One of the figures in bytes, to rank by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Measure {
    /// [`Usage::peak`].
    Peak,
    /// [`Usage::growth`].
    Growth,
    /// [`Usage::live`].
    Live,
    /// [`Usage::allocated`].
    Allocated,
}

impl Usage {
    /// The figure that `measure` names.
    pub fn get(&self, measure: Measure) -> u64 {
        match measure {
            Measure::Peak => self.peak,
            Measure::Growth => self.growth,
            Measure::Live => self.live,
            Measure::Allocated => self.allocated,
        }
    }
}

/// Saturates, since the figures may come from a damaged file.
impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.peak = self.peak.saturating_add(other.peak);
        self.growth = self.growth.saturating_add(other.growth);
        self.live = self.live.saturating_add(other.live);
        self.live_blocks = self.live_blocks.saturating_add(other.live_blocks);
        self.allocated = self.allocated.saturating_add(other.allocated);
        self.allocated_blocks = self.allocated_blocks.saturating_add(other.allocated_blocks);
    }
}
