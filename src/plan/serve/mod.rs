//! Allocators that serve a program from one block.
//!
//! All of them stand on a [`region`], which checks every slot against those in use as it hands it out.
//! So a plan or a recording decides where buffers go, and is never trusted to keep them apart.

mod arena;
mod cursor;
mod defragment;
mod error;
mod lease;
mod placed;
mod ranges;
mod recorder;
mod recording;
mod region;
mod replay;
mod run;
mod server;

pub use arena::Arena;
pub use defragment::{Compaction, defragment};
pub use error::LeaseError;
pub use lease::Lease;
pub use recording::Recording;
pub use replay::{Replay, ReplayStats};
pub use run::Run;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/arenas.md")]
struct Manual;
