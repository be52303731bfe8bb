//! Patterns of allocation with next to no other work.

use std::collections::{LinkedList, VecDeque};
use std::hint::black_box;
use std::{mem, thread};

use fastrand::Rng;

use crate::block::Object;
use crate::harness::{in_pairs, log_uniform, on_threads};

/// An object of 8 bytes to 1 KiB.
#[inline]
fn object(rng: &mut Rng) -> Object {
    Object::tagged(log_uniform(rng, 8, 1024), rng.u8(..))
}

fn objects(rng: &mut Rng, count: usize) -> Vec<Object> {
    (0..count).map(|_| object(rng)).collect()
}

fn finish_all(objects: impl IntoIterator<Item = Object>) -> u64 {
    objects.into_iter().map(Object::finish).sum()
}

/// Allocates 16 to 256 Ki objects and frees them all, oldest or newest first, over and over.
pub fn bursts(threads: usize) -> u64 {
    const BURSTS: usize = 180;
    on_threads(threads, |rng| {
        let mut burst = Vec::new();
        let mut sum = 0;
        for _ in 0..BURSTS {
            let count = log_uniform(rng, 16, 1 << 18);
            burst.extend((0..count).map(|_| object(rng)));
            sum += match rng.bool() {
                true => finish_all(burst.drain(..)),
                false => finish_all(burst.drain(..).rev()),
            };
        }
        sum
    })
}

/// Replaces objects at random, such that lifetimes range from a few calls to the whole run.
pub fn lifetimes(threads: usize) -> u64 {
    const LIVE: usize = 1 << 18;
    const REPLACEMENTS: usize = 2_500_000;
    on_threads(threads, |rng| {
        let mut live = objects(rng, LIVE);
        let mut sum = 0;
        for _ in 0..REPLACEMENTS {
            let slot = log_uniform(rng, 1, LIVE);
            sum += mem::replace(&mut live[slot], object(rng)).finish();
        }
        sum + finish_all(live)
    })
}

/// Larson's server: a thread replaces some objects and exits, and a new thread inherits them all.
pub fn inherited(threads: usize) -> u64 {
    const LIVE: usize = 100_000;
    const GENERATIONS: usize = 60;
    const REPLACEMENTS: usize = 50_000;
    on_threads(threads, |rng| {
        let mut live = objects(rng, LIVE);
        let mut sum = 0;
        for _ in 0..GENERATIONS {
            let generation = || {
                (0..REPLACEMENTS)
                    .map(|_| mem::replace(&mut live[rng.usize(..LIVE)], object(rng)).finish())
                    .sum::<u64>()
            };
            sum += thread::scope(|scope| scope.spawn(generation).join().unwrap());
        }
        sum + finish_all(live)
    })
}

/// A producer allocates every object. A consumer holds the latest ones and frees the rest.
pub fn pipeline(threads: usize) -> u64 {
    const BATCH: usize = 1000;
    const BATCHES: usize = 6000;
    const QUEUED: usize = 64;
    const HELD: usize = 128;
    in_pairs(
        threads,
        QUEUED,
        |rng, queue| (0..BATCHES).for_each(|_| queue.send(objects(rng, BATCH)).unwrap()),
        |queue| {
            let mut held = VecDeque::new();
            let mut sum = 0;
            for batch in queue {
                held.push_back(batch);
                if held.len() > HELD {
                    sum += finish_all(held.pop_front().unwrap());
                }
            }
            sum + finish_all(held.into_iter().flatten())
        },
    )
}

/// Frees a million nodes in random order, then builds a list of as many and walks it.
///
/// The walk is fast only if the allocator has restored address order.
pub fn aged(threads: usize) -> u64 {
    type Payload = [u64; 4];
    /// The size of a node of `LinkedList<Payload>`.
    const NODE: usize = size_of::<Payload>() + 2 * size_of::<usize>();
    const NODES: u64 = 1_000_000;
    const ROUNDS: usize = 2;
    const WALKS: usize = 4;
    on_threads(threads, |rng| {
        let mut sum = 0;
        for _ in 0..ROUNDS {
            let mut nodes: Vec<_> = (0..NODES).map(|i| Object::tagged(NODE, i as u8)).collect();
            rng.shuffle(&mut nodes);
            sum += finish_all(nodes);
            let list: LinkedList<Payload> = (0..NODES).map(|i| [i; 4]).collect();
            for _ in 0..WALKS {
                sum += black_box(&list).iter().map(|node| node[0]).sum::<u64>();
            }
        }
        sum
    })
}
