//! Private heaps on a fake operating system, with a fake clock.

#![cfg(has_heap)]

mod limits;
mod model;
mod moving;
mod reclaim;
mod sequences;
mod stress;
mod support;
