//! Host [allocators](crate::storage::Allocator) that add something to another, and NUMA binding.
//!
//! They nest. A block that a [`Cache`] reuses skips the allocators inside it, so put [`Fill`] and [`Padded`]
//! outside a cache, and `Numa` inside. Here every new block is filled with NaNs, cached or not:
//!
//! ```
//! use std::sync::Arc;
//! use tensalloc::host::{Cache, Fill};
//! use tensalloc::storage::Scope;
//! use tensalloc::{Storage, Tensalloc};
//!
//! let cache = Cache::new(Tensalloc, 1 << 20);
//! let _scope = Scope::enter(Arc::new(Fill::junk(cache.clone())));
//!
//! drop(Storage::zeroed(4096)?);
//! assert_eq!(cache.cached(), 4096);
//! # Ok::<(), tensalloc::storage::Error>(())
//! ```

mod cache;
mod fill;
mod lru;
#[cfg(target_os = "linux")]
mod numa;
mod padded;

pub use cache::Cache;
pub use fill::Fill;
#[cfg(target_os = "linux")]
pub use numa::Numa;
pub use padded::{GuardError, Padded};
