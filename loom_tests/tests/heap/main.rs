//! The shipped heap, shrunk, on a kernel that loom can see into.
//!
//! A word of a page bitmap and a huge page are 8 pages here, a group is 16 and a region 32. Every
//! model ends with the heap's invariant checker.
//!
//! What a model does before its race happens before both sides. So a model of an ordering has one
//! side make, within the race, what the other side then comes upon.

#![cfg(tensalloc_loom)]

mod debt;
mod follower;
mod handover;
mod headcount;
mod holds;
mod levels;
mod moving;
mod observer;
mod pages;
mod reclaim;
mod spans;
mod theft;
mod threads;
