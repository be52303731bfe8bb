//! The programs that every allocator runs.
//!
//! This crate names no allocator. It is compiled once and linked into one small binary for each,
//! so all of them run the same machine code.

mod block;
mod harness;
mod held_out;
pub mod pairs;
pub mod program;
mod small;
mod tensor;
pub mod trace;

use serde::{Deserialize, Serialize};

/// A group of workloads that is summarised together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Suite {
    /// Blocks of up to a few KiB.
    Small,
    /// Buffers of 4 KiB to tens of MiB.
    Tensor,
    /// Other people's programs, which the heap is never tuned on.
    HeldOut,
}

/// What a workload does.
#[derive(Clone, Copy)]
pub enum Job {
    /// Takes a thread count and returns a checksum. Each thread adds the same amount of work.
    Code(fn(usize) -> u64),
    /// Replays `traces/NAME.trace` on one thread.
    Trace,
}

/// A program whose result does not depend on the allocator.
pub struct Workload {
    pub name: &'static str,
    pub suite: Suite,
    pub job: Job,
}

impl Workload {
    const fn new(name: &'static str, suite: Suite, job: Job) -> Self {
        Self { name, suite, job }
    }
}

/// The one workload that never writes its blocks.
pub const CALLS_ALONE: &str = "calls";

/// Every workload, in the order of the report.
#[rustfmt::skip]
pub const ALL: &[Workload] = {
    use {Job::*, Suite::*};
    &[
        Workload::new("bursts", Small, Code(small::patterns::bursts)),
        Workload::new("lifetimes", Small, Code(small::patterns::lifetimes)),
        Workload::new("inherited", Small, Code(small::patterns::inherited)),
        Workload::new("pipeline", Small, Code(small::patterns::pipeline)),
        Workload::new("aged", Small, Code(small::patterns::aged)),
        Workload::new("json", Small, Code(small::crates::json)),
        Workload::new("btree", Small, Code(small::crates::btree)),
        Workload::new("parser", Small, Code(small::crates::parser)),
        Workload::new("index", Small, Code(small::crates::index)),
        Workload::new(CALLS_ALONE, Tensor, Code(tensor::buffers::calls)),
        Workload::new("varying", Tensor, Code(tensor::buffers::varying)),
        Workload::new("zeroed_sums", Tensor, Code(tensor::buffers::zeroed_sums)),
        Workload::new("vecs", Tensor, Code(tensor::buffers::vecs)),
        Workload::new("ndarray", Tensor, Code(tensor::models::ndarray)),
        Workload::new("loader", Tensor, Code(tensor::models::loader)),
        Workload::new("kv_cache", Tensor, Code(tensor::models::kv_cache)),
        Workload::new("gradients", Tensor, Code(tensor::models::gradients)),
        Workload::new("bert_infer_varying", Tensor, Trace),
        Workload::new("distilgpt2_train_varying", Tensor, Trace),
        Workload::new("gpt2_generate", Tensor, Trace),
        Workload::new("resnet50_infer", Tensor, Trace),
        Workload::new("manifests", HeldOut, Code(held_out::manifests)),
        Workload::new("graphs", HeldOut, Code(held_out::graphs)),
        Workload::new("spectra", HeldOut, Code(held_out::spectra)),
    ]
};
