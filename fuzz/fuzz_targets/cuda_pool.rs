//! Streams, threads, captures and failures in a device pool, on the simulator and the shadow model.

#![no_main]

#[path = "../../tests/cuda_pool/model/mod.rs"]
mod model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((&style, rest)) = bytes.split_first() {
        model::run(style, rest.as_chunks().0, None);
    }
});
