//! Problems for the planner, checked against the tests' naive checker and brute force.

#![no_main]

#[path = "../../tests/planner/model/mod.rs"]
mod model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((&style, rest)) = bytes.split_first() {
        model::run(style, rest.as_chunks().0);
    }
});
