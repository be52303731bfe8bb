//! See where memory goes: profile storages, record the heap, and read and write [traces](trace).
//!
//! ```
//! use tensalloc::Storage;
//! use tensalloc::profile::{self, Profiler};
//!
//! let profiler = Profiler::start()?;
//! for batch in 1..=3 {
//!     profile::step();
//!     let _scope = profile::scope("forward");
//!     let _activations = Storage::zeroed(batch * 4096)?;
//! }
//! let profile = profiler.stop();
//! let peak = profile.events.iter().max_by_key(|event| event.live).unwrap();
//! assert_eq!((peak.live, peak.tag.as_deref()), (3 * 4096, Some("forward")));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod call;
mod event;
mod hooks;
mod inbox;
mod ledger;
mod profiler;
mod record;
mod report;
pub mod sampled;
pub mod sampler;
mod scope;
pub mod trace;

pub use event::{Action, Block, Event};
pub use hooks::step;
pub use profiler::{AlreadyProfiling, Profile, Profiler};
pub use record::{start_recording, stop_recording};
pub use scope::{Scope, scope};

pub(crate) use call::Call;
#[cfg(target_os = "linux")]
pub(crate) use hooks::Reported;
pub(crate) use hooks::report_storage;
#[cfg(feature = "cuda")]
pub(crate) use hooks::{report_block, report_both};
pub(crate) use report::is_on;

pub(crate) mod internal {
    pub use super::call::Call;
    pub use super::hooks::report_storage;
    pub use super::inbox::Inbox;
    pub use super::record::{backed::Backed, cursor::Cursor, platform as recorder};
    pub use super::sampler::{platform as sampler, switch::Switch, tables};
    pub use crate::sync::AtomicU64;
}
