//! Pool memory in the hands of cudarc, the host and PyTorch.

pub use super::driver::{DriverError, DriverErrorKind};

pub(super) mod hidden {}
