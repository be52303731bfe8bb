//! What both examples share: the allocator, and a report that shows it at work.

/// This is all that a candle or hpt program needs: both take their tensors from the global
/// allocator.
#[global_allocator]
static ALLOC: tensalloc::Tensalloc = tensalloc::Tensalloc;

/// Prints what the heap holds after `stage`.
pub fn report(stage: &str) {
    let mib = |bytes: usize| bytes as f64 / f64::from(1 << 20);
    let stats = tensalloc::stats();
    println!(
        "{stage:<28} live {:6.1} MiB   cached {:6.1} MiB   peak {:6.1} MiB",
        mib(stats.live),
        mib(stats.cached),
        mib(stats.peak),
    );
}

/// Panics unless the heap holds at least the model's `weights`, in bytes.
pub fn assert_on_heap(weights: usize) {
    let live = tensalloc::stats().live;
    assert!(live >= weights, "{weights} bytes of weights, but only {live} live in the heap");
}

/// Panics unless two routes to the same values agree, up to rounding.
pub fn assert_close(left: &[f32], right: &[f32]) {
    assert_eq!(left.len(), right.len());
    assert!(left.iter().any(|value| value.abs() > 0.01), "the output is blank");
    for (left, right) in left.iter().zip(right) {
        assert!((left - right).abs() < 1e-3, "{left} and {right} differ");
    }
}
