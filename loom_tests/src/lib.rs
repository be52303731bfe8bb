//! What the loom models in `tests/` share. Run them with `cargo loom`.

#![cfg(tensalloc_loom)]

/// Explores `model` with at most `preemptions` forced switches in each execution, unless
/// `LOOM_MAX_PREEMPTIONS` gives another bound.
pub fn explore(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 100_000;
    builder.check(model);
}
