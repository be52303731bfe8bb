//! What each thread keeps to itself: bins of small blocks, large blocks, and pages for new spans.
//!
//! Any thread can take all of it away, but for the top block of each bin. So memory is never stuck with
//! a thread that sleeps, and the owner's fast paths still make no atomic write.

mod bins;
mod cache;
mod large_cache;
pub mod mark;
mod registry;
mod slots;
mod span_reserve;
mod stats;
mod traps;
mod window;

pub use self::bins::move_down;
pub use self::cache::{Cache, Local, OwnBins, Reason};
pub use self::registry::Registry;
pub use self::slots::RunSlot;
pub use self::stats::{Figure, ThreadStats};
