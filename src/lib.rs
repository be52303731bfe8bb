#![doc = include_str!("../README.md")]

mod global;
mod sync;

pub use global::{Stats, Tensalloc, set_limit, stats, trim};
