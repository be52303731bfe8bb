//! Static plans: one block for a whole model.

mod planner;
mod serve;

#[allow(unused_imports)]
pub use self::{planner::*, serve::*};

/// For the models, the fuzzers and the command.
#[doc(hidden)]
pub mod internal {
    #[allow(unused_imports)]
    pub use super::{planner::hidden::*, serve::hidden::*};
}
