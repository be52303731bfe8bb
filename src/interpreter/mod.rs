//! The protocols by which this library's threads meet a Python interpreter and its extensions.
//!
//! They know nothing of Python's API, so that loom can run them. The Python package and the sampler supply
//! the calls.

mod exit_check;
mod exit_gate;
mod vtable_pointer;
mod wakeup;

pub use exit_check::read_before_exit;
pub use exit_gate::ExitGate;
pub use vtable_pointer::VtablePointer;
pub use wakeup::Wakeup;
