//! Sequences of calls to storages, views and owners, checked against the tests' shadow model.

#![no_main]

#[path = "../../tests/storage/model/mod.rs"]
mod model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| model::run(bytes.as_chunks().0));
