//! The sampler's tables. Each is a view of zeroed words, and takes no lock and no memory.
//!
//! Invariant: no content of the words, not even what a crash or a restart leaves half written, makes a
//! table panic or reach outside them.

mod live;
mod log;
mod readiness;
mod site;
mod total;

pub use live::{LiveBlocks, Sample};
pub use log::{Header, Key, Kind, Log, Offset};
pub use readiness::Readiness;
pub use site::SiteRecord;
pub use total::TotalRecord;
