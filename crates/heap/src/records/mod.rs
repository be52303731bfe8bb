//! Metadata that is made on first use and never unmapped, so that a stale reference is safe to read.

mod chunked;
mod table;

pub use chunked::{Chunked, Lazy};
pub use table::{Id, Record, RecordTable, Stack};
