//! One device's pool. `docs/cuda-architecture.md` follows an allocation through it.
//!
//! The invariant: every free byte bears a sync point that follows all work that may use it. A stream gets the
//! byte only if its own later work follows that point, and the byte is unmapped only once the point is
//! complete. [`order`](super::order) has the timelines and sync points.
//!
//! Each layer uses only those below it:
//!
//! | Layer | Its job | Lock |
//! |---|---|---|
//! | `api` | [`Pool`], [`PoolStream`] and [`Graph`]: tries a cache, and then takes the lock | None |
//! | `uses` | The use sets of blocks that are on more than one timeline | The device's |
//! | `placer` | Finds a stream's timeline, and memory for it from the cheapest source | The device's |
//! | `space` | Keeps blocks and mappings in step: grows, stitches and releases memory | The device's |
//! | `blocks` | Splits, merges and lists blocks | The device's |
//! | `memory` | The driver's handles and their mappings | The device's |
//! | `cache` | Block headers, each stream's freed blocks, and the directory of pointers | None |
//! | `policy` | Decides, from figures alone | |

mod api;
mod blocks;
mod cache;
mod lock;
mod memory;
mod placer;
mod policy;
mod space;
mod stats;
mod uses;

pub use api::{Contents, Graph, Pool, PoolStream};
pub use stats::PoolStats;

pub(super) mod internal {
    pub use super::api::{Captures, Request};
    pub use super::cache::{BlockId, Cache, Directory, Drain, Headers};
    pub use super::stats::{BlockState, Segment, SegmentBlock};
}
