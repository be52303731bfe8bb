//! Zero-copy bridges to other crates, each behind the cargo feature of its name.
//!
//! | Feature | Gives |
//! |---|---|
//! | `allocator-api2` | That crate's `Allocator`, of 0.2 and of 0.4, for [`Tensalloc`](crate::Tensalloc) |
//! | `bytes` | `TryFrom` between [`Storage`](crate::Storage) and `Bytes`, and from `BytesMut` |
//! | `dlpack` | `dlpack::Tensor`, which goes to and from both DLPack ABIs |
//! | `ndarray` | `Storage::as_array`, `as_array_mut` and `from_array` |
//!
//! Memory that comes in from another crate keeps its own alignment, and cannot be resized. With
//! `allocator-api2`, a program that has another global allocator can write `Vec::new_in(Tensalloc)`.

#[cfg(feature = "bytes")]
mod bytes;
#[cfg(feature = "dlpack")]
pub mod dlpack;
#[cfg(feature = "ndarray")]
pub mod ndarray;
