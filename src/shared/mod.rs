//! Storages that several processes share. Linux only.
//!
//! | To | Make it with | Pass it as |
//! |---|---|---|
//! | Stream tensors to a connected process | [`Pool::anonymous`] | [`Channel`], [`Descriptor`] |
//! | Stream tensors through any queue of text | [`Pool::named`] | [`Ticket`] |
//! | Meet at a well-known name | [`Namespace::create`] | the name |
//! | Use a file's bytes | [`map_file`] | the path |
//!
//! Each gives an ordinary [`Storage`](crate::Storage), except that its safe slices are refused:
//! another process can write the bytes, and only the caller knows when none does.
//!
//! The kernel counts a segment's holders, so a process that is killed leaks nothing, and a forked
//! child is a holder like any other.
//!
//! These storages also refuse copy-on-write and resizing. Sending a storage orders the sender's earlier
//! writes before the receiver's reads.
//!
//! # Fork
//!
//! A child inherits every storage. Its copy of a pool starts a new segment, so parent and child are
//! never given the same bytes. Give each worker its own channel.
//!
//! A child of `_Fork` or a raw `clone` runs no fork handlers, so a pool does not know that the child
//! holds its storages. The child may read zeros or newer data in a storage that its parent has dropped.
//! If a name's last holder lets go while a child is between `fork` and `exec`, the name stays until the
//! next [sweep](Namespace::sweep).

mod books;
mod channel;
mod chunk;
mod descriptor;
mod error;
mod file;
mod forks;
mod header;
mod hold;
mod holder;
mod janitor;
mod kept;
mod lease;
mod ledger;
mod lock;
mod mapping;
mod message;
mod name;
mod namespace;
mod outbox;
mod own_ledger;
mod parcel;
mod pool;
mod process;
mod segment;
mod socket;
mod table;
mod ticket;
mod transit;
mod weight;

pub use channel::Channel;
pub use descriptor::Descriptor;
pub use error::{Error, Refusal};
pub use file::{Sharing, map_file};
pub use namespace::Namespace;
pub use pool::Pool;
pub use ticket::Ticket;

#[cfg(doctest)]
#[doc = include_str!("../../docs/shared-memory.md")]
struct Manual;

/// For the loom models and the Python package.
pub(crate) mod internal {
    pub use super::chunk::{Chunks, Count, Stamp};
    pub use super::forks::Forks;
    pub use super::janitor::sweep;
    pub use super::kept::Keeper;
    pub use super::lease::LeaseId;
    pub use super::ledger::{Entry, Ledger};
    pub use super::own_ledger::OwnLedger;
    pub use super::parcel::{Parcel, Place, open_segment, recall_parcels, unclaimed_parcels};
    #[cfg(tensalloc_loom)]
    pub use super::process::forks;
    pub use super::transit::Transit;
    pub use super::weight::Weight;
}
