//! Static plans: one block for a whole model.
//!
//! A [`Problem`] gives buffers with known lifetimes a [`Plan`]. An [`Arena`] serves a plan, or a step
//! that it has recorded, from one block. [`defragment`] packs storages that had no plan.

mod planner;
mod serve;

pub use planner::{Buffer, Flaw, Overwrite, Plan, PlanError, Problem, Progress};
pub use serve::{
    Arena, Compaction, Lease, LeaseError, Recording, Replay, ReplayStats, Run, defragment,
};
