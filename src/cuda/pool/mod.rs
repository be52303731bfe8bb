//! One device's pool.

pub(super) mod hidden {}
