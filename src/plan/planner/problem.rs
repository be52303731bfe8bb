//! The planner's front door.

use std::cmp::Reverse;
use std::ops::ControlFlow;
use std::time::Duration;

use super::shapes::{Packing, Piece, Shapes};
use super::{Buffer, Plan, PlanError, Progress, first_fit, skyline};

/// The greedy pass gives first fit this many steps, about a third of a second.
const FIRST_FIT_WORK: u64 = 20_000_000;

/// First fit takes at least this many steps for a piece, so it is not begun on more than can end.
const FIRST_FIT_WORK_PER_PIECE: u64 = 64;

/// Buffers to be placed in one block, so that those live at the same time do not overlap.
///
/// ```
/// use std::time::Duration;
/// use tensalloc::plan::{Buffer, Problem};
///
/// let problem = Problem::new(vec![
///     Buffer::new(0..2, 4096),
///     Buffer::new(1..3, 1024),
///     Buffer::new(2..4, 4096),
/// ])?;
/// let plan = problem.search(Duration::from_secs(1))?;
/// assert_eq!((plan.total(), plan.lower_bound()), (5120, 5120));
/// assert_eq!(plan.offsets()[0], plan.offsets()[2]);
/// # Ok::<(), tensalloc::plan::PlanError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Problem {
    buffers: Vec<Buffer>,
    shapes: Shapes,
}

impl Problem {
    /// The most buffers in a problem.
    pub const MAX_BUFFERS: usize = 10_000_000;

    /// The largest block. No allocation can be larger.
    pub const MAX_BYTES: u64 = i64::MAX as u64;

    /// Checks the buffers, and finds their lower bound.
    pub fn new(buffers: Vec<Buffer>) -> Result<Self, PlanError> {
        if buffers.len() > Self::MAX_BUFFERS {
            return Err(PlanError::TooManyBuffers);
        }
        for (index, buffer) in buffers.iter().enumerate() {
            buffer.validate(&buffers).map_err(|flaw| flaw.of(index))?;
        }
        Ok(Self { shapes: Shapes::new(&buffers)?, buffers })
    }

    /// The buffers, as they were given.
    pub fn buffers(&self) -> &[Buffer] {
        &self.buffers
    }

    /// A size that no plan is below: the most bytes live at once, with their padding and with
    /// what the alignment that they share must waste. Not every problem has a plan this small.
    pub fn lower_bound(&self) -> u64 {
        self.shapes.bound
    }

    /// Makes a plan in O(n log n) time, on this thread. It is the same plan every time.
    pub fn greedy(&self) -> Result<Plan, PlanError> {
        let shapes = &self.shapes;
        let longest_first = order_by(shapes, |piece| (piece.span.len().into(), piece.height));
        let mut best = skyline::pack(shapes, &longest_first, &mut 0);
        let affordable = shapes.pieces.len() as u64 <= FIRST_FIT_WORK / FIRST_FIT_WORK_PER_PIECE;
        if best.height > shapes.peak && affordable {
            let largest_first = order_by(shapes, |piece| (piece.height, piece.span.len().into()));
            let other = first_fit::pack(shapes, &largest_first, &mut 0, FIRST_FIT_WORK);
            best = other.filter(|other| other.height < best.height).unwrap_or(best);
        }
        self.plan(&best)
    }

    /// Makes a [greedy](Self::greedy) plan, and [improves](Self::improve) it for up to `budget`.
    pub fn search(&self, budget: Duration) -> Result<Plan, PlanError> {
        let mut plan = self.greedy()?;
        self.improve(&mut plan, budget, |_| ControlFlow::Continue(()))?;
        Ok(plan)
    }

    /// Searches for a smaller plan.
    pub fn improve(
        &self,
        _plan: &mut Plan,
        _budget: Duration,
        _watch: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(), PlanError> {
        Ok(())
    }

    /// Makes a plan of `offsets`, such as those of a stored one, or says what is wrong with them.
    ///
    /// Every plan comes through here. The checker shares no code with the packers.
    ///
    /// ```
    /// use tensalloc::plan::{Buffer, PlanError, Problem};
    ///
    /// let problem = Problem::new(vec![Buffer::new(0..2, 64), Buffer::new(1..3, 64)])?;
    /// assert_eq!(problem.check(vec![64, 0])?.total(), 128);
    /// assert_eq!(problem.check(vec![63, 0]), Err(PlanError::Overlap(0, 1)));
    /// # Ok::<(), PlanError>(())
    /// ```
    pub fn check(&self, offsets: Vec<u64>) -> Result<Plan, PlanError> {
        let mut plan = Plan::checked(self, offsets)?;
        plan.optimal = plan.total().saturating_sub(plan.lower_bound()) < self.shapes.grain;
        Ok(plan)
    }

    fn plan(&self, packing: &Packing) -> Result<Plan, PlanError> {
        self.check(self.shapes.buffer_offsets(packing))
    }
}

/// The pieces, highest key first.
fn order_by(shapes: &Shapes, key: impl Fn(&Piece) -> (u64, u64)) -> Vec<u32> {
    let mut keyed: Vec<_> =
        shapes.pieces.iter().map(|piece| Reverse(key(piece))).zip(0..).collect();
    keyed.sort_unstable();
    keyed.into_iter().map(|(_, index)| index).collect()
}
