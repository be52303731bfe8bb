//! Sequences of calls to a heap, against the shadow model.

#![no_main]

#[expect(dead_code, reason = "the tests use more of the fake")]
#[path = "../../tests/heap/model/mod.rs"]
mod model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    model::run(bytes.as_chunks().0, false);
});
