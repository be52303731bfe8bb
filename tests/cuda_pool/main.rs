//! The device pool, on the simulator. Dropping a `Sim` fails its test if any access raced or any of
//! the driver's rules was broken.
#![cfg(all(target_os = "linux", not(miri)))]

mod addresses;
mod failures;
mod foreign;
mod graphs;
mod limits;
mod model;
mod order;
mod peers;
mod pointers;
mod process;
mod regions;
mod reuse;
mod sequences;
mod stitches;
mod support;
