//! Long random schedules of many threads over the code that ships. Run them with `cargo shuttle`.

#![cfg(all(test, tensalloc_shuttle, target_os = "linux"))]

mod models;
mod runner;

/// The fake kernel of `tests/heap`, and the caller that checks each block on it.
#[path = "../../tests/heap/model"]
#[allow(dead_code, reason = "the other tests of the heap use the rest")]
mod heap_model {
    pub mod caller;
    pub mod fake;
}
