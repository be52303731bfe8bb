//! Counted blocks that tensors share, and the allocators behind them.
//!
//! | To | Use |
//! |---|---|
//! | Make, share, view, resize or copy memory | [`Storage`], [`Builder`], [`WeakStorage`] |
//! | Write a new storage from many threads, with no zeroing | [`Builder::write_with`], [`Writer`] |
//! | Change one storage from many threads | [`Storage::as_mut_slice`], [`ViewMut`] |
//! | Append while what is written is shared | [`Appender`] |
//! | Read a file with no copy | [`Storage::map_read_only`] |
//! | Wrap memory that something else owns | [`Storage::from_vec`], [`Storage::from_owner`], [`Builder::foreign`], [`DropQueue`] |
//! | Lend memory to other code | [`Export`], [`by_pointer`] |
//! | Choose where memory comes from | [`Allocator`], [`registry`], [`Scope`] |
//! | React when it runs out | [`set_out_of_memory_hook`], [`OutOfMemory`] |
//!
//! Safe code never races on a storage's bytes. It reads them while nothing can write them, and
//! writes them through the only reference there is.
//!
//! A weak reference also prevents writing and resizing. A call that is refused returns an error and
//! changes nothing.
//!
//! # Out of memory
//!
//! When an allocator has no room, the storage empties every cache of that device and tries again. It
//! then calls the hook from [`set_out_of_memory_hook`] and tries once more, before it returns
//! [`Error::OutOfMemory`]. These steps need no memory.
//!
//! A few small records come from the global allocator, and abort as a `Box` does if that is exhausted:
//! those of the registry and of each thread that looks in it, a [`Scope`], a new `host::Cache`, a hook,
//! [`DropQueue::defer`] and the adapters.

mod access;
mod allocation;
pub(crate) mod allocator;
mod appender;
pub(crate) mod block;
mod builder;
pub mod by_pointer;
mod counts;
mod deferred;
mod error;
mod export;
mod file;
mod foreign;
mod handle;
mod header;
pub(crate) mod lock;
mod memory;
mod modify;
pub(crate) mod out_of_memory;
mod plain;
pub mod registry;
mod scope;
pub(crate) mod shortage;
mod slices;
mod stream;
#[cfg(any(feature = "cuda", feature = "plan"))]
pub(crate) mod use_set;
mod view_mut;
mod weak;
mod writer;

pub use access::Access;
pub use allocator::{Allocator, Usage};
pub use appender::Appender;
pub use block::Block;
pub use builder::Builder;
pub use deferred::{Deferred, DropQueue};
pub use error::Error;
pub use export::Export;
pub use handle::{IntoError, Storage};
pub use out_of_memory::{clear_out_of_memory_hook, set_out_of_memory_hook};
pub use scope::Scope;
pub use shortage::OutOfMemory;
pub use stream::Stream;
pub use view_mut::ViewMut;
pub use weak::WeakStorage;
pub use writer::Writer;

#[cfg(doctest)]
#[doc = include_str!("../../docs/storage.md")]
struct Manual;

/// The least alignment of an allocated storage: a cache line, and the widest SIMD register.
pub const ALIGN: usize = 64;
