//! What allocates and frees without the device's lock.
//!
//! The invariant: an allocated block has one holder at a time, which is the program or one [`Cache`]. Only
//! the holder writes its [`BlockHeader`], and each change of holder is a release that the next acquires. A
//! cache gives a block only to the stream that freed it, so stream order needs no event.

mod directory;
mod headers;
mod stacks;

pub use directory::Directory;
pub use headers::{BlockHeader, BlockId, Headers};
pub use stacks::{Cache, Drain, SharedCaches};

/// The size of a table, which shrinks under loom and shuttle so that a few blocks fill it.
const fn scaled(shipped: usize, shuttle: usize, loom: usize) -> usize {
    match (cfg!(tensalloc_loom), cfg!(tensalloc_shuttle)) {
        (true, _) => loom,
        (_, true) => shuttle,
        _ => shipped,
    }
}
