//! Bare pairs of an allocation and its free, whose instructions callgrind counts.

use std::hint::black_box;

use fastrand::Rng;

use crate::block::{Buffer, Object};
use crate::harness::MIB;

/// A name, and what makes at least that many pairs and returns a checksum.
pub type Pattern = (&'static str, fn(usize) -> u64);

/// The compiler sees no size but that of `boxed`, as it does in most programs.
pub const PATTERNS: &[Pattern] = &[
    ("boxed", |count| repeat(count, || black_box(Box::new([1u64; 8]))[0])),
    ("object", |count| repeat(count, || Object::tagged(black_box(64), 1).finish())),
    ("zeroed", |count| repeat(count, || black_box(vec![0u64; black_box(8)])[0])),
    ("batch", |count| batches(count, 1000)),
    ("cold", |count| batches(count, 100_000)),
    ("tensor", |count| repeat(count, || Buffer::tagged(black_box(MIB), 1).finish())),
];

fn repeat(count: usize, mut step: impl FnMut() -> u64) -> u64 {
    (0..count).map(|_| step()).sum()
}

/// Allocates `live` blocks of 16 to 512 bytes and frees them in a random order, over and over.
fn batches(count: usize, live: usize) -> u64 {
    let mut rng = Rng::with_seed(0);
    let sizes: Vec<_> = (0..live).map(|_| rng.usize(16..=512)).collect();
    let mut order: Vec<_> = (0..live).collect();
    rng.shuffle(&mut order);
    let mut blocks = Vec::with_capacity(live);
    repeat(count.div_ceil(live), || {
        blocks.clear();
        blocks.extend(sizes.iter().map(|&size| Some(Object::tagged(size, 1))));
        order.iter().filter_map(|&nth| blocks[nth].take()).map(Object::finish).sum()
    })
}
