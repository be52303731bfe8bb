//! The small-object suite.

pub mod crates;
pub mod patterns;
