//! The sampler in a process whose global allocator is the heap. There is one, so each test has a process.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use tensalloc::cuda::{PinnedBuffer, PinnedPool, Pool};
use tensalloc::profile::sampled::{Measure, Memory, Summary, Usage};
use tensalloc::profile::{self, sampler};
use tensalloc::{Storage, shared};

use crate::process::rerun;

const MIB: usize = 1 << 20;

fn sampling(interval: usize, body: impl FnOnce()) {
    let (mut command, _folder) = rerun(|| {
        sampler::start(interval).unwrap();
        body();
    });
    assert!(command.status().unwrap().success());
}

/// The figures of each line of this file.
fn lines() -> HashMap<u32, Usage> {
    let places = sampler::snapshot().unwrap().places(Memory::Host, Measure::Allocated).into_iter();
    let own = places.filter(|place| place.frame.file.ends_with(file!()));
    own.map(|place| (place.frame.line, place.usage)).collect()
}

#[track_caller]
fn assert_near(estimate: u64, truth: usize) {
    assert!(estimate.abs_diff(truth as u64) <= truth as u64 / 10, "{estimate} for {truth}");
}

/// A new block, and the line that made it.
#[collapse_debuginfo(yes)]
macro_rules! block {
    ($size:expr) => {
        (black_box(Vec::<u8>::with_capacity($size)), line!())
    };
}

#[test]
fn a_growing_map_of_small_strings_is_the_top_place() {
    sampling(sampler::DEFAULT_INTERVAL, || {
        let (count, text) = (6 << 20, "x".repeat(200));
        let (mut map, mut line) = (HashMap::with_capacity(count), 0);
        for key in 0..count as u32 {
            drop(block!(200));
            (_, line) = (map.insert(key, Box::<str>::from(&*text)), line!());
        }
        drop(map);
        let profile = sampler::snapshot().unwrap();
        for measure in [Measure::Peak, Measure::Growth] {
            let top = &profile.places(Memory::Host, measure)[0];
            assert!(top.frame.file.ends_with(file!()), "{}", Summary(&profile));
            assert_eq!((top.frame.line, top.usage.live), (line, 0));
            assert_near(top.usage.peak, count * text.len());
        }
    });
}

/// A sampler that looked only at refills would blame one line for all four.
#[test]
fn lines_that_share_a_bin_are_counted_alike() {
    sampling(16 << 10, || {
        for size in [24, 600, 10_000] {
            let rounds = (80 * MIB) / size;
            let (mut kept, mut used) = (Vec::with_capacity(rounds), [0; 4]);
            let before = lines();
            for _ in 0..rounds {
                let outer = block!(size);
                let leaked = block!(size);
                let inner = block!(size);
                used = [outer.1, leaked.1, inner.1, 0];
                drop((outer, inner));
                used[3] = block!(size).1;
                kept.push(leaked);
            }
            let after = lines();
            for line in used {
                let earlier = before.get(&line).map_or(0, |usage| usage.allocated);
                assert_near(after[&line].allocated - earlier, rounds * size);
                assert_near(after[&line].live, if line == used[1] { rounds * size } else { 0 });
            }
        }
    });
}

#[test]
fn blocks_that_another_thread_frees_are_counted_and_forgotten() {
    sampling(16 << 10, || {
        let (send, receive) = mpsc::sync_channel(16);
        let consumer = thread::spawn(move || receive.into_iter().for_each(drop));
        let mut line = 0;
        for _ in 0..1000 {
            let batch: [_; 256] = std::array::from_fn(|_| block!(320));
            line = batch[0].1;
            send.send(batch).unwrap();
        }
        drop(send);
        consumer.join().unwrap();
        let usage = lines()[&line];
        assert_near(usage.allocated, 1000 * 256 * 320);
        assert_eq!(usage.live, 0);
    });
}

#[test]
fn large_blocks_are_exact_and_the_peak_is_one_moment() {
    sampling(MIB, || {
        let early = block!(30 * MIB).1;
        let held = block!(20 * MIB);
        let spike = block!(25 * MIB).1;
        let _scopes = (profile::scope("train"), profile::scope("step"));
        let late = block!(3 * MIB);
        let usage = lines();
        let figures = [early, held.1, spike, late.1]
            .map(|line| [usage[&line].peak, usage[&line].live].map(|bytes| bytes as usize / MIB));
        assert_eq!(figures, [[0, 0], [20, 20], [25, 0], [0, 3]]);
        let top = sampler::top_places(Memory::Host);
        let top: Vec<_> = top.iter().map(|place| (place.frame.line, &*place.scope)).collect();
        assert_eq!(top[..2], [(held.1, ""), (late.1, "train/step")]);
    });
}

#[test]
fn shared_pinned_and_gpu_memory_are_counted_apart() {
    sampling(MIB, || {
        let _simulator = cuda_sim::Sim::new(cuda_sim::Config::default());
        let (shared, pinned) = (shared::Pool::anonymous(), PinnedPool::new(0).unwrap());
        let gpu = Storage::builder().allocator(Arc::new(Pool::new(1).unwrap()));
        let first = line!() + 3;
        let make = || {
            (
                shared.zeroed(2 * MIB).unwrap(),
                PinnedBuffer::<u8>::zeroed(&pinned, 3 * MIB).unwrap(),
                gpu.zeroed(4 * MIB).unwrap(),
            )
        };
        let (_kept, dropped) = (make(), make());
        drop(dropped);
        let profile = sampler::snapshot().unwrap();
        for (memory, nth) in [Memory::Shared, Memory::Pinned, Memory::Cuda(1)].into_iter().zip(0..)
        {
            let [place] = &profile.places(memory, Measure::Peak)[..] else { panic!("{memory}") };
            let size = u64::from(2 + nth) << 20;
            let Usage { peak, live, .. } = place.usage;
            assert_eq!((place.frame.line, peak, live), (first + nth, 2 * size, size));
        }
    });
}

#[test]
fn a_block_that_cannot_grow_is_still_counted_and_a_full_heap_aborts_no_reader() {
    sampling(MIB, || {
        let (mut block, _) = block!(40 * MIB);
        tensalloc::set_limit(Some(64 * MIB));
        assert!(block.try_reserve(100 * MIB).is_err());
        assert_near(sampler::top_places(Memory::Host)[0].usage.live, 40 * MIB);
        tensalloc::set_limit(Some(0));
        let places = sampler::top_places(Memory::Host);
        tensalloc::set_limit(None);
        assert_eq!(places, []);
    });
}

#[test]
fn a_process_that_outlives_the_command_can_sample_for_itself() {
    let (mut command, folder) = rerun(|| {
        sampler::start(MIB).unwrap();
        let (_block, line) = block!(2 * MIB);
        assert_eq!(lines()[&line].live, 2 << 20);
    });
    let address = format!("{MIB}:1:{}", folder.path().join("gone").display());
    assert!(command.env("TENSALLOC_SAMPLE_TO", address).status().unwrap().success());
}

#[test]
fn only_what_keeps_growing_has_a_rate() {
    sampling(MIB, || {
        let (start, mut kept, mut leak) = (Instant::now(), Vec::with_capacity(200), 0);
        for step in 0..100 {
            let _temporary = block!(8 * MIB);
            kept.extend((step < 20).then(|| block!(4 * MIB)));
            kept.push(block!(MIB));
            leak = kept[kept.len() - 1].1;
            thread::sleep((step * Duration::from_millis(20)).saturating_sub(start.elapsed()));
        }
        let growing: Vec<_> = lines().into_iter().filter(|(_, usage)| usage.growth > 0).collect();
        assert!(matches!(growing[..], [(line, _)] if line == leak), "{growing:?}");
        // Wide, since a busy machine makes the steps uneven.
        assert!((25..100).contains(&(growing[0].1.growth as usize / MIB)), "{growing:?}");
    });
}

#[test]
fn a_sample_is_taken_while_another_thread_holds_the_loaders_lock() {
    static MEETING: Barrier = Barrier::new(2);
    unsafe extern "C" fn hold(_: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        MEETING.wait();
        MEETING.wait();
        1
    }
    sampling(MIB, || {
        // SAFETY: neither call has a precondition.
        thread::spawn(|| unsafe {
            libc::alarm(60);
            libc::dl_iterate_phdr(Some(hold), std::ptr::null_mut())
        });
        MEETING.wait();
        let (_block, line) = block!(2 * MIB);
        MEETING.wait();
        assert_eq!(lines()[&line].live, 2 << 20);
    });
}

#[test]
fn restarts_and_trims_under_busy_threads_corrupt_no_block() {
    sampling(64, || {
        assert_eq!(sampler::start(64).unwrap_err().kind(), ErrorKind::ResourceBusy);
        let is_done = AtomicBool::new(false);
        thread::scope(|threads| {
            for _ in 0..3 {
                threads.spawn(|| {
                    let mut blocks = vec![Vec::new(); 500];
                    while !is_done.load(Relaxed) {
                        let slot = fastrand::usize(..blocks.len());
                        assert!(blocks[slot].iter().all(|&word| word == slot));
                        blocks[slot].resize(fastrand::usize(..40), slot);
                        blocks[slot].shrink_to_fit();
                    }
                });
            }
            for round in 0..200 {
                sampler::stop();
                sampler::start(1 << (round % 20)).unwrap();
                tensalloc::trim();
                thread::sleep(Duration::from_millis(2));
            }
            is_done.store(true, Relaxed);
        });
        sampler::stop();
        assert_eq!((sampler::snapshot(), sampler::top_places(Memory::Host)), (None, vec![]));
        assert_eq!(sampler::start(0).unwrap_err().kind(), ErrorKind::InvalidInput);
    });
}

#[test]
fn a_child_that_is_forked_during_a_start_or_a_stop_can_stop_and_start() {
    sampling(MIB, || {
        thread::spawn(|| {
            loop {
                sampler::stop();
                sampler::start(MIB).unwrap();
            }
        });
        for _ in 0..100 {
            // SAFETY: the child uses only the heap and the sampler, and leaves by `_exit`.
            unsafe {
                let (child, mut status) = (libc::fork(), -1);
                if child == 0 {
                    sampler::stop();
                    libc::_exit(sampler::start(MIB).is_err().into());
                }
                assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
            }
        }
    });
}
