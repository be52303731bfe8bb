#![doc = include_str!("../README.md")]

mod device;
mod global;
mod sync;

pub use device::{Device, ParseDeviceError};
pub use global::{Stats, Tensalloc, set_limit, stats, trim};
