//! Stream order: which streams have used some memory, and what must happen before another may.
//!
//! The invariant: all work that may touch a piece of memory is on a stream in the memory's [`UseSet`], or
//! precedes the [`SyncPoint`] that it was freed with. A stream gets the memory only once its later work is
//! ordered after all of that, and the host only once all of that is known to be complete. Whatever cannot be
//! found out, such as the result of a failed query, counts as not complete.
//!
//! | Type | What it is |
//! |---|---|
//! | [`UseSet`] | The streams that have used some live memory, and which of them follow its last write |
//! | [`Timeline`](timeline::Timeline) | One sequence of work, cut into epochs by events. [`Timelines`] has all of a pool's |
//! | [`SyncPoint`] | The work that a timeline had been given by the end of an epoch |
//! | [`StreamHandle`], [`StreamState`] | A stream that a pool keeps alive, and so may call at any time |
//!
//! Every owner of memory keeps a `UseSet`. They differ in how they can reach a stream's work later:
//!
//! | Owner | Knows a stream by | Follows its work with |
//! |---|---|---|
//! | A pool's block | Its timeline | A sync point |
//! | A `Buffer` or `PinnedBuffer`, in [`MarkedUses`] | Its id | An event that cudarc records behind each call |
//! | A pinned block, in [`HostUses`] | The stream itself | An event that is recorded after the free |
//! | An arena, for each range of bytes | The stream itself | Its allocator's `record_use` |

mod capture_gate;
mod device_events;
mod event_pool;
mod handle_reuse;
mod host_uses;
mod joins;
mod key;
pub mod lending;
mod markers;
mod resolve;
mod retirement;
mod stream;
mod sync_point;
mod timeline;
mod timelines;

pub use capture_gate::{CaptureGate, HeldOff};
pub use event_pool::EventPool;
pub use handle_reuse::HandleReuse;
pub use host_uses::{HostUses, Patience, no_stream};
pub use key::{HomeStream, Key, StreamName};
pub use markers::MarkedUses;
pub use resolve::{
    Legacy, context_of, driver_stream, global_contexts, is_capturing, is_legacy, of_cudarc,
    order_after, register_context,
};
pub use retirement::is_retired;
pub use stream::{StreamHandle, StreamOwner, StreamState};
pub use sync_point::{SyncPoint, TimelineId};
pub use timeline::Kind;
pub use timelines::{HostWait, Resolved, ReuseCost, Timelines};

// It makes no driver call, and lies outside this folder because arenas are built without `cuda` too.
pub use crate::storage::use_set::{UseKind, UseSet};
