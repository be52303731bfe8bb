//! The planner, against plain and slow ways to get the same answers.

mod cases;
mod model;
mod properties;
mod search;
