//! Threads on the process's own heap, with little to order them but the heap and the storages' counts.
//!
//! A lock in a test would order the threads too, and hide a missing acquire from `scripts/tsan.sh`. So
//! these threads share nothing, or pass values in one direction.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use tensalloc::{Storage, Tensalloc};

#[global_allocator]
static HEAP: Tensalloc = Tensalloc;

const THREADS: u64 = 8;
const TURNS: usize = 150;
const PAGE: usize = 4096;

/// Bytes with one mark at the start of each page and at the end. Dropping it checks them.
struct Block(Vec<u8>, u8);

impl Block {
    fn new(len: usize, mark: u8) -> Self {
        let mut bytes = vec![0; len];
        for at in Self::places(len) {
            assert_eq!(bytes[at], 0, "a zeroed block has old bytes");
        }
        Self::places(len).for_each(|at| bytes[at] = mark);
        Self(bytes, mark)
    }

    fn places(len: usize) -> impl Iterator<Item = usize> {
        (0..len).step_by(PAGE).chain([len - 1])
    }

    /// Many small blocks of one size, or one large block.
    fn batch(rng: &mut Rng) -> Vec<Self> {
        let (most, count) =
            [(64, 200), (1 << 10, 60), (16 << 10, 20), (256 << 10, 2), (4 << 20, 1)]
                [rng.usize(..5)];
        let len = rng.usize(most / 2..=most);
        let mut batch = Vec::from_iter((0..count).map(|_| Self::new(len, rng.u8(1..))));
        batch[0].0.reserve_exact(rng.usize(..len));
        batch
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let is_whole = Self::places(self.0.len()).all(|at| self.0[at] == self.1);
        assert!(is_whole || thread::panicking(), "a block was written by another's owner");
    }
}

/// Runs `work` on each of [`THREADS`] threads, and `chore` again and again until they have ended.
fn beside(mut chore: impl FnMut(), work: impl Fn(&mut Rng) + Sync) {
    thread::scope(|scope| {
        let work = &work;
        let spawn = |seed| scope.spawn(move || work(&mut Rng::with_seed(seed)));
        let workers = Vec::from_iter((0..THREADS).map(spawn));
        while !workers.iter().all(|worker| worker.is_finished()) {
            chore();
            thread::sleep(Duration::from_millis(2));
        }
    });
}

/// Keeps a few batches, and replaces one at each turn.
fn churn(rng: &mut Rng, turns: usize) {
    let mut held: [Vec<Block>; 4] = Default::default();
    (0..turns).for_each(|_| held[rng.usize(..4)] = Block::batch(rng));
}

#[test]
fn blocks_are_reused_by_other_threads_after_a_trim_takes_them() {
    beside(|| _ = tensalloc::trim(), |rng| churn(rng, TURNS));
}

#[test]
fn new_threads_take_over_the_caches_of_those_that_exit() {
    let short_lives = |rng: &mut Rng| {
        for mut rng in (0..TURNS / 10).map(|_| rng.fork()) {
            thread::spawn(move || churn(&mut rng, 6)).join().unwrap();
        }
    };
    beside(|| _ = tensalloc::stats(), short_lives);
}

#[test]
fn blocks_that_another_thread_frees_come_back_to_their_maker() {
    let produce = |rng: &mut Rng| {
        let (sender, receiver) = mpsc::channel();
        let consumer = thread::spawn(move || receiver.into_iter().for_each(drop));
        (0..TURNS / 2).for_each(|_| sender.send(Block::batch(rng)).unwrap());
        drop(sender);
        consumer.join().unwrap();
    };
    beside(|| (), produce);
}

#[test]
fn the_reclaimer_comes_and_goes_beside_busy_threads() {
    // A heap has a reclaimer only while it is large.
    let _ballast = Vec::<u8>::with_capacity(256 << 20);
    tensalloc::set_decay_time(Duration::from_millis(10));
    let mut chores = 0;
    let switch = || {
        tensalloc::set_reclaim(chores % 16 != 15);
        chores += 1;
    };
    beside(switch, |rng| churn(rng, TURNS));
}

#[test]
fn a_storage_is_freed_or_written_only_after_its_readers_on_other_threads() {
    let make = |len, byte| Storage::builder().filled(len, byte).unwrap();
    // If the reference was the last, the next storage gets its block.
    let read_and_replace = move |storage: Storage| {
        let len = storage.as_slice::<u8>().unwrap().iter().take_while(|&&byte| byte == 7).count();
        assert_eq!(len, storage.len());
        drop(storage);
        drop(make(len, 8));
    };
    for round in 0..TURNS {
        let mut storage = make([8, 1000, 20_000][round % 3], 7);
        thread::scope(|scope| {
            for weak in [storage.downgrade(), storage.downgrade()] {
                let clone = storage.clone();
                scope.spawn(move || read_and_replace(clone));
                scope.spawn(move || weak.upgrade().map(read_and_replace));
            }
            while round % 2 == 0 && storage.as_mut_slice::<u8>().map(|it| it.fill(9)).is_err() {
                thread::yield_now();
            }
            drop(storage);
        });
    }
}

/// `scripts/tsan.sh` requires a report of this race. Both threads use the heap between the writes, which
/// must not order them.
#[cfg(tensalloc_tsan)]
#[test]
#[ignore = "it races"]
fn control_race() {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    let storage = Storage::builder().zeroed(8).unwrap();
    assert!(HEAP.usable_size(storage.as_ptr()).is_some(), "storages do not come from the heap");
    let (addr, is_written) = (storage.as_ptr().expose_provenance(), AtomicBool::new(false));
    let write = || {
        let use_heap = || drop(std::hint::black_box(Box::new(0)));
        use_heap();
        // SAFETY: none. This is the race.
        unsafe { std::ptr::with_exposed_provenance_mut::<u64>(addr).write_volatile(1) };
        use_heap();
    };
    // A thread's first calls take slow paths, which can order it after another.
    let warm_up = || (0..100).for_each(|_| drop(std::hint::black_box(Box::new(0))));
    warm_up();
    let has_raced = AtomicBool::new(false);
    let wait_for = |flag: &AtomicBool| {
        while !flag.load(Relaxed) {
            thread::yield_now();
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            warm_up();
            write();
            is_written.store(true, Relaxed);
            wait_for(&has_raced);
        });
        wait_for(&is_written);
        write();
        has_raced.store(true, Relaxed);
    });
}
