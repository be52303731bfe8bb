//! Offsets for buffers whose lifetimes are known.

pub(super) mod hidden {}
