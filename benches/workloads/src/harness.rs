//! What the workloads share: threads, sizes and checksums.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;

use fastrand::Rng;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Runs `work` on each of `threads` threads, with a seed of its own, and adds up the checksums.
pub fn on_threads(threads: usize, work: impl Fn(&mut Rng) -> u64 + Sync) -> u64 {
    let work = &work;
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads as u64)
            .map(|seed| scope.spawn(move || work(&mut Rng::with_seed(seed))))
            .collect();
        workers.into_iter().map(|w| w.join().unwrap()).sum()
    })
}

/// Splits the threads into pairs (at least one), each joined by a queue of `depth` messages.
pub fn in_pairs<T: Send>(
    threads: usize,
    depth: usize,
    produce: impl Fn(&mut Rng, SyncSender<T>) + Sync,
    consume: impl Fn(Receiver<T>) -> u64 + Sync,
) -> u64 {
    on_threads((threads / 2).max(1), |rng| {
        let (sender, receiver) = sync_channel(depth);
        thread::scope(|scope| {
            scope.spawn(|| produce(rng, sender));
            consume(receiver)
        })
    })
}

/// A number in `low..high`, both powers of two, with every octave equally likely.
#[inline]
pub fn log_uniform(rng: &mut Rng, low: usize, high: usize) -> usize {
    let octave = 1 << rng.u32(low.ilog2()..high.ilog2());
    rng.usize(octave..2 * octave)
}

/// A checksum of one value in every page.
pub fn sample(values: &[f32]) -> u64 {
    let sampled = values.iter().step_by(4 * KIB / size_of::<f32>());
    sampled.map(|value| u64::from(value.to_bits())).sum()
}
