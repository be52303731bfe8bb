//! The planner's front door.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::meter::Meter;
use super::reduction::Reduction;
use super::shapes::Packing;
use super::{Buffer, Plan, PlanError, Progress, first_fit, search, skyline};

/// The greedy pass gives first fit this many steps, about a third of a second.
const FIRST_FIT_WORK: u64 = 20_000_000;

/// Buffers to be placed in one block, so that those live at the same time do not overlap.
///
/// The planner aborts if memory runs out, as `Vec` does.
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
    reduction: Reduction,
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
        Ok(Self { reduction: Reduction::new(&buffers)?, buffers })
    }

    /// The buffers, as they were given.
    pub fn buffers(&self) -> &[Buffer] {
        &self.buffers
    }

    /// A size that no plan is below: the most bytes live at once, with their padding and with
    /// what the alignment that they share must waste. Not every problem has a plan this small.
    pub fn lower_bound(&self) -> u64 {
        self.reduction.bound
    }

    /// Makes a plan in O(n log n) time, on this thread. It is the same plan every time.
    pub fn greedy(&self) -> Result<Plan, PlanError> {
        let Reduction { shapes, peak, .. } = &self.reduction;
        let longest_first = shapes.order_by(|piece| (piece.span.len(), piece.height));
        let mut best = skyline::pack(shapes, &longest_first, &mut Meter::new(u64::MAX))
            .expect("the meter has no limit");
        if best.height > *peak {
            let largest_first = shapes.order_by(|piece| (piece.height, piece.span.len()));
            let other = first_fit::pack(shapes, &largest_first, &mut Meter::new(FIRST_FIT_WORK));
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

    /// Searches for a plan smaller than `plan`, and puts the best there. It stops when that is
    /// [optimal](Plan::is_optimal), when `budget` is spent, or when `watch` breaks.
    ///
    /// `watch` is called on this thread, at the start and at least twenty times a second. The search
    /// has a rayon pool of its own, with a thread for each core or `RAYON_NUM_THREADS`. Its course
    /// does not depend on timing, so an optimal plan is the same one each time on a given machine.
    /// On an error, such as a plan that does not fit these buffers, `plan` is left as it was.
    ///
    /// Branch and bound, which can prove a plan optimal, runs only on independent parts of up to 2,000
    /// buffers, and treats a chain of overwrites as one rectangle. So larger parts, and chains whose
    /// buffers shrink, improve more slowly.
    ///
    /// ```
    /// use std::ops::ControlFlow;
    /// use std::time::Duration;
    /// use tensalloc::plan::{Buffer, Problem};
    ///
    /// let buffers = (0..200).map(|i| Buffer::new(i..i + 1 + i % 7, 1 + i * i % 13));
    /// let problem = Problem::new(buffers.collect())?;
    /// let mut plan = problem.greedy()?;
    /// let good_enough = problem.lower_bound() * 21 / 20;
    /// problem.improve(&mut plan, Duration::from_secs(2), |progress| {
    ///     if progress.total <= good_enough { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    /// })?;
    /// println!("{} bytes", plan.total());
    /// # Ok::<(), tensalloc::plan::PlanError>(())
    /// ```
    pub fn improve(
        &self,
        plan: &mut Plan,
        budget: Duration,
        mut watch: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(), PlanError> {
        if budget.is_zero() {
            return Ok(());
        }
        let started = Instant::now();
        // It may be the plan of another problem.
        let mut best = self.check(plan.offsets().to_vec())?;
        let mut watch = |height: u64| {
            let total = best.total().min(height.saturating_mul(self.reduction.unit));
            let elapsed = started.elapsed();
            watch(Progress { total, elapsed })?;
            if elapsed < budget { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        if !best.optimal && watch(u64::MAX).is_continue() {
            let Reduction { shapes, peak, .. } = &self.reduction;
            let outcome =
                search::run(shapes, *peak, self.reduction.packing(best.offsets()), watch)?;
            let found = self.plan(&outcome.packing)?;
            if found.total() < best.total() {
                best = found;
            }
            best.optimal |= outcome.optimal;
        }
        *plan = best;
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
        plan.optimal = plan.total().saturating_sub(plan.lower_bound()) < self.reduction.grain;
        Ok(plan)
    }

    fn plan(&self, packing: &Packing) -> Result<Plan, PlanError> {
        self.check(self.reduction.buffer_offsets(packing))
    }
}
