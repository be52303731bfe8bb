//! Large buffers with next to no arithmetic on them.

use std::collections::HashSet;
use std::hint::black_box;
use std::iter;

use fastrand::Rng;

use crate::block::{Buffer, Untouched};
use crate::harness::{KIB, MIB, log_uniform, on_threads, sample};

/// Replaces blocks of 4 KiB to 4 MiB at random, and never touches them.
pub fn calls(threads: usize) -> u64 {
    const LIVE: usize = 64;
    const REPLACEMENTS: usize = 600_000;
    on_threads(threads, |rng| {
        let block = |rng: &mut Rng| Untouched::<64>::new(log_uniform(rng, 4 * KIB, 4 * MIB));
        let mut live: Vec<_> = (0..LIVE).map(|_| block(rng)).collect();
        let mut sum = 0;
        for _ in 0..REPLACEMENTS {
            let slot = &mut live[rng.usize(..LIVE)];
            *slot = block(rng);
            sum += slot.checksum();
        }
        sum
    })
}

/// Replaces written buffers of 64 KiB to 64 MiB at random. No size comes twice.
pub fn varying(threads: usize) -> u64 {
    const BUFFERS: usize = 280;
    on_threads(threads, |rng| churn(rng, 0..BUFFERS))
}

/// One thread of [`varying`], which writes a buffer for each of `steps`.
pub fn churn(rng: &mut Rng, steps: impl Iterator) -> u64 {
    const LIVE: usize = 16;
    let mut live = [const { None }; LIVE];
    let mut seen = HashSet::new();
    let mut sum = 0;
    for _ in steps {
        let mut sizes = iter::repeat_with(|| log_uniform(rng, 64 * KIB, 64 * MIB));
        let size = sizes.find(|&size| seen.insert(size)).unwrap();
        let buffer = Buffer::filled(size, rng.u8(..));
        let old = live[rng.usize(..LIVE)].replace(buffer);
        sum += old.map_or(0, Buffer::finish);
    }
    sum
}

/// Replaces zeroed buffers of 64 KiB to 64 MiB at random, and adds a number to every element of each.
pub fn zeroed_sums(threads: usize) -> u64 {
    const LIVE: usize = 16;
    const BUFFERS: usize = 200;
    on_threads(threads, |rng| {
        let mut live = [const { Vec::new() }; LIVE];
        let mut sum = 0;
        for _ in 0..BUFFERS {
            let len = log_uniform(rng, 64 * KIB, 64 * MIB) / size_of::<f32>();
            let (mut buffer, term) = (black_box(vec![0.0; len]), rng.f32());
            buffer.iter_mut().for_each(|value| *value += term);
            sum += sample(&buffer);
            live[rng.usize(..LIVE)] = buffer;
        }
        sum
    })
}

/// Grows several `Vec`s side by side, each to between 256 KiB and 64 MiB, then starts it again.
pub fn vecs(threads: usize) -> u64 {
    const GROWING: usize = 6;
    const CHUNK: usize = 4096;
    const APPENDS: usize = 80_000;
    on_threads(threads, |rng| {
        let start = |rng: &mut Rng| {
            let target = log_uniform(rng, 256 * KIB, 64 * MIB) / size_of::<f32>();
            (Vec::new(), target)
        };
        let chunk: Vec<_> = (0..CHUNK).map(|_| rng.f32()).collect();
        let mut growing: Vec<_> = (0..GROWING).map(|_| start(rng)).collect();
        let mut sum = 0;
        for _ in 0..APPENDS {
            let which = rng.usize(..GROWING);
            let (values, target) = &mut growing[which];
            values.extend_from_slice(&chunk[..rng.usize(CHUNK / 2..CHUNK)]);
            if values.len() >= *target {
                sum += sample(values);
                growing[which] = start(rng);
            }
        }
        sum
    })
}
