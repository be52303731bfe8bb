//! The tensor suite, apart from the traces.

pub mod buffers;
pub mod models;
