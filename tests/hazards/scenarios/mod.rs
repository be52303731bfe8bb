//! The scenarios, a module for each kind of hazard.

mod failures;
mod footprint;
mod fork;
mod idle;
mod layouts;
mod limits;
mod placement;
mod platforms;
mod reuse;
mod settings;
mod stats;
mod threads;

use crate::support::runner::Scenario;

/// Those that wait come first, so that the others run meanwhile.
pub const GROUPS: &[&[Scenario]] = &[
    idle::SCENARIOS,
    fork::SCENARIOS,
    threads::SCENARIOS,
    layouts::SCENARIOS,
    platforms::SCENARIOS,
    failures::SCENARIOS,
    footprint::SCENARIOS,
    reuse::SCENARIOS,
    placement::SCENARIOS,
    stats::SCENARIOS,
    limits::SCENARIOS,
    settings::SCENARIOS,
];
