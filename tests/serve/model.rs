//! Random steps that stray from their recordings, against a shadow of what is live.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread;

use fastrand::Rng;
use tensalloc::plan::{Arena, Buffer, LeaseError, Problem, Run, defragment};
use tensalloc::storage::{Allocator, Builder, Stream};
use tensalloc::{Device, Storage, Tensalloc};

use crate::support::{GPU, KIB, Mock, counts, peek, planned};

/// Where the model runs, and the shadow: each live storage's end, by its start.
pub struct World<'a> {
    allocator: Arc<dyn Allocator>,
    streams: &'a [Stream],
    read: &'a (dyn Fn(&Storage) -> Vec<u8> + Sync),
    live: Mutex<BTreeMap<usize, usize>>,
}

/// A storage that is in the shadow, and holds one byte throughout.
struct Tracked<'a> {
    world: &'a World<'a>,
    storage: Option<Storage>,
    byte: u8,
}

impl Tracked<'_> {
    fn get(&self) -> &Storage {
        self.storage.as_ref().unwrap()
    }

    fn untrack(&mut self) -> Storage {
        let storage = self.storage.take().unwrap();
        self.world.live.lock().unwrap().remove(&storage.as_ptr().addr()).unwrap();
        assert_eq!((self.world.read)(&storage), vec![self.byte; storage.len()]);
        storage
    }
}

impl Drop for Tracked<'_> {
    fn drop(&mut self) {
        if self.storage.is_some() && !thread::panicking() {
            self.untrack();
        }
    }
}

/// Few sizes, so that a request that strays often looks like a recorded one.
fn size(rng: &mut Rng) -> usize {
    [1, 64, 100, 256, 1000][rng.usize(..5)]
}

impl<'a> World<'a> {
    fn track(&'a self, storage: Storage, byte: u8) -> Tracked<'a> {
        let (start, mut live) = (storage.as_ptr().addr(), self.live.lock().unwrap());
        let below = live.range(..start + storage.len()).next_back();
        assert!(below.is_none_or(|(_, &end)| end <= start), "{storage:?} aliases {below:x?}");
        live.insert(start, start + storage.len());
        Tracked { world: self, storage: Some(storage), byte }
    }

    fn scribble(&'a self, mut storage: Storage, rng: &mut Rng) -> Tracked<'a> {
        let byte = rng.u8(1..);
        storage.fill(byte).unwrap();
        self.track(storage, byte)
    }

    fn stream(&self, rng: &mut Rng) -> Stream {
        rng.choice(self.streams).unwrap().clone()
    }

    fn builder(&self, rng: &mut Rng) -> Builder {
        let builder = Storage::builder().device(self.allocator.device());
        builder.stream(self.stream(rng)).align(if rng.u8(..8) == 0 { 256 } else { 64 })
    }

    fn act(&'a self, held: &mut Vec<Tracked<'a>>, rng: &mut Rng) {
        let Some(index) = rng.choice(0..held.len()).filter(|_| rng.u8(..3) != 0) else {
            return held.push(self.track(self.builder(rng).zeroed(size(rng)).unwrap(), 0));
        };
        let (mut old, mut other) = (held.swap_remove(index), None);
        match rng.u8(..7) {
            0 => other = Some(self.builder(rng).copy_of(old.get()).unwrap()),
            1 => other.insert(old.get().clone()).make_unique().unwrap(),
            2 => old = self.scribble(old.untrack(), rng),
            3 => {
                let mut storage = old.untrack();
                storage.resize(size(rng)).unwrap();
                old = self.scribble(storage, rng);
            }
            _ => return,
        }
        held.extend(other.map(|other| self.track(other, old.byte)));
        held.push(old);
    }

    /// The actions of `seed`, of which `strays` in 100 are left out or have another put in.
    fn work(&'a self, held: &mut Vec<Tracked<'a>>, seed: u64, strays: u8, noise: &mut Rng) {
        let mut seeds = Rng::with_seed(seed);
        for mut rng in (0..25).map(|_| seeds.fork()) {
            if noise.u8(..200) < strays {
                self.act(held, noise);
            }
            if noise.u8(..200) >= strays {
                self.act(held, &mut rng);
            }
        }
    }

    /// Three threads at once, then the first alone with what they all left.
    fn step(&'a self, run: &Run, seed: u64, strays: u8, noise: &mut Rng) -> Vec<Tracked<'a>> {
        let mut held = Vec::new();
        thread::scope(|scope| {
            let workers = [1, 2].map(|worker| {
                let (mut held, mut noise) = (Vec::new(), noise.fork());
                scope.spawn(move || {
                    let work = || self.work(&mut held, seed + worker, strays, &mut noise);
                    run.enter(worker as usize, work);
                    held
                })
            });
            self.work(&mut held, seed, strays, noise);
            held.extend(workers.into_iter().flat_map(|worker| worker.join().unwrap()));
        });
        self.work(&mut held, seed + 3, strays, noise);
        held.truncate(3);
        held
    }

    /// Takes a plan's buffers with no regard for their lifetimes.
    fn lease(&'a self, arena: &mut Arena, rng: &mut Rng) -> Vec<Tracked<'a>> {
        let buffer = |at| Buffer::new(at..at + rng.u64(1..4), size(rng) as u64);
        let problem = Problem::new((0..10).map(buffer).collect()).unwrap();
        let plan = problem.greedy().unwrap();
        let (lease, mut held) = (arena.lease(&problem, &plan).unwrap(), Vec::new());
        for _ in 0..20 {
            match lease.on_stream(self.stream(rng)).zeroed(rng.usize(..10)) {
                Ok(storage) => held.push(self.scribble(storage, rng)),
                Err(LeaseError::Occupied(_)) => held.retain(|_| rng.bool()),
                Err(error) => panic!("{error}"),
            }
        }
        held
    }

    fn defragment(&'a self, kept: &mut [Tracked<'a>]) {
        let mut storages: Vec<_> = kept.iter_mut().map(Tracked::untrack).collect();
        defragment(self.allocator.clone(), &mut storages).unwrap();
        kept.iter_mut().zip(storages).for_each(|(it, storage)| *it = self.track(storage, it.byte));
    }
}

/// Two recorded models and random leases share an arena, and keep their storages for a random time.
pub fn run(
    allocator: Arc<dyn Allocator>,
    streams: &[Stream],
    read: &(dyn Fn(&Storage) -> Vec<u8> + Sync),
    seeds: u64,
) {
    let world = &World { allocator, streams, read, live: Mutex::default() };
    let mut totals = [0; 3];
    for seed in 0..seeds {
        let rng = &mut Rng::with_seed(seed);
        let new_arena =
            |rng: &mut Rng| Arena::on_stream(world.allocator.clone(), world.stream(rng));
        let (mut arena, mut kept) = (new_arena(rng), Vec::new());
        let models = [8 * seed, 8 * seed + 4].map(|seed| {
            let replay = planned(&arena, |run| world.step(run, seed, 0, rng));
            arena.replay(&replay, |run| world.step(run, seed, 0, rng)).unwrap();
            assert_eq!(counts(&replay)[1..], [0, 0], "seed {seed}");
            (seed, replay)
        });
        for _ in 0..12 {
            let ((seed, replay), strays) = (&models[rng.usize(..2)], rng.u8(..3) * 10);
            match rng.u8(..8) {
                0 => kept.extend(world.lease(&mut arena, rng)),
                1 => world.defragment(&mut kept),
                2 => arena = new_arena(rng),
                _ => {
                    let step = |run: &Run| world.step(run, *seed, strays, rng);
                    kept.extend(arena.replay(replay, step).unwrap());
                }
            }
            kept.retain(|_| rng.u8(..3) != 0);
        }
        for (_, replay) in &models {
            totals.iter_mut().zip(counts(replay)).for_each(|(total, count)| *total += count);
        }
    }
    assert!(totals.iter().all(|&total| total > seeds), "some path was hardly taken: {totals:?}");
}

#[test]
fn nothing_aliases_on_the_heap() {
    run(Arc::new(Tensalloc), &[Stream::DEFAULT], &peek, 30);
}

#[test]
fn nothing_aliases_races_or_leaks_on_streams() {
    for device in [GPU, Device::Host] {
        let mock = Mock::new(device, 512 * KIB);
        run(mock.clone(), &mock.streams, &peek, 30);
        assert_eq!(mock.live(), 0);
    }
}
