//! Offsets for buffers whose lifetimes are known.
//!
//! A [`Problem`] reduces its buffers to `shapes`. Two packers place those, `skyline` and
//! `first_fit`, and `search` looks for better. None of them is trusted: their offsets become a
//! [`Plan`] only through `check`, which shares no code with them.

mod buffer;
mod check;
mod error;
mod first_fit;
mod meter;
mod problem;
mod reduction;
mod search;
mod shapes;
mod skyline;
mod waiting;

pub use buffer::{Buffer, Overwrite};
pub use check::Plan;
pub use error::{Flaw, PlanError};
pub use problem::Problem;
pub use search::Progress;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/plans.md")]
struct Manual;
