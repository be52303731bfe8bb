//! The scenarios, a module for each kind of hazard.

mod addresses;
mod back_end;
mod cgroup;
mod cliffs;
mod failures;
mod footprint;
mod fork;
mod hooks;
mod idle;
mod layouts;
mod leftovers;
mod limits;
mod misuse;
mod placement;
mod platforms;
mod privileges;
mod reclaimer;
mod reuse;
mod sandbox;
mod settings;
mod stats;
mod threads;
mod untouched;

use crate::support::runner::Scenario;

/// Those that wait come first, so that the others run meanwhile.
pub const GROUPS: &[&[Scenario]] = &[
    idle::SCENARIOS,
    reclaimer::SCENARIOS,
    privileges::SCENARIOS,
    sandbox::SCENARIOS,
    hooks::SCENARIOS,
    fork::SCENARIOS,
    threads::SCENARIOS,
    layouts::SCENARIOS,
    misuse::SCENARIOS,
    platforms::SCENARIOS,
    back_end::SCENARIOS,
    failures::SCENARIOS,
    addresses::SCENARIOS,
    cgroup::SCENARIOS,
    footprint::SCENARIOS,
    untouched::SCENARIOS,
    leftovers::SCENARIOS,
    cliffs::SCENARIOS,
    reuse::SCENARIOS,
    placement::SCENARIOS,
    stats::SCENARIOS,
    limits::SCENARIOS,
    settings::SCENARIOS,
];
