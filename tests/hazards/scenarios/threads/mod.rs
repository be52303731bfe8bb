//! Threads that stop, exit, or outlive the library that they allocated from.

mod frozen;
mod libraries;
mod teardown;

use crate::support::runner::{Scenario, scenario};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(frozen_thread_stalls_no_other = frozen::run).holds(crate::support::GIB).portable(),
    scenario!(allocation_in_thread_local_destructors = teardown::run).portable(),
    scenario!(thirty_libraries_are_loaded_and_closed = libraries::run).portable(),
];
