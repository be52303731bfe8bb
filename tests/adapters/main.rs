//! The bridges to other crates. The package depends on itself to turn their features on.

mod allocator_api2;
mod bytes;
mod dlpack;
mod ndarray;
