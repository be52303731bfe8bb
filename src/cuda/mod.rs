//! Stream-ordered pools of GPU memory.

mod driver;
mod interop;
mod pool;

#[allow(unused_imports)]
pub use self::{interop::*, pool::*};

/// For the models, the fuzzers and the command.
#[doc(hidden)]
pub mod internal {
    #[allow(unused_imports)]
    pub use super::{driver::*, interop::hidden::*, pool::hidden::*};
}
