//! Pool memory in the hands of cudarc, the host and PyTorch.

pub(super) mod hidden {}
