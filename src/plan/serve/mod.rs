//! Allocators that serve a program from one block.

pub(super) mod hidden {}
