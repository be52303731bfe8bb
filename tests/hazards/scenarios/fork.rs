//! A fork at any moment, and what it does to the memory of both sides.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use crate::support::block::{self, Block, LARGE_HEAP, Touch};
use crate::support::chain::Chain;
use crate::support::churn::Churn;
use crate::support::process::{Fork, idle_until};
use crate::support::runner::{Scenario, emulated, scenario};
use crate::support::{GIB, KIB, MIB, PAGE, assert_at_least, assert_under, measure};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(child_drops_the_cache_and_parent_keeps_huge_pages).holds(GIB),
    scenario!(reclaimer_shares_no_descriptors),
    scenario!(fork_while_other_threads_allocate).holds(GIB),
    // qemu aborts when the child of a process with threads starts one.
    scenario!(
        fork_while_other_threads_allocate_with_no_reclaimer = fork_while_other_threads_allocate
    )
    .with("TENSALLOC_RECLAIM", "off")
    .holds(GIB)
    .portable(),
];

fn fork_while_other_threads_allocate() {
    drop(block::large_heap());
    let (started, stop) = (&Barrier::new(3), &AtomicBool::new(false));
    thread::scope(|scope| {
        for seed in 0..2 {
            scope.spawn(move || {
                let mut churn = Churn::new(seed, Touch::Ends);
                started.wait();
                // Relaxed: the flag publishes nothing.
                while !stop.load(Ordering::Relaxed) {
                    churn.run(100);
                    drop(Chain::fill(256 * KIB, 128));
                }
            });
        }
        started.wait();
        let mut inherited = Some(Churn::new(2, Touch::Ends));
        for seed in 0..if emulated() { 10 } else { 100 } {
            inherited.as_mut().unwrap().run(50);
            Fork::run(|| use_the_whole_heap(inherited.take().unwrap(), seed)).join();
        }
        stop.store(true, Ordering::Relaxed);
    });
}

fn use_the_whole_heap(mut inherited: Churn, seed: u64) -> u8 {
    inherited.run(50);
    let work = |seed| {
        let mut churn = Churn::new(seed, Touch::Ends);
        churn.run(60);
        (churn, Chain::fill(256 * KIB, 128))
    };
    let theirs = if emulated() {
        [seed, !seed].map(work)
    } else {
        [seed, !seed]
            .map(|seed| thread::spawn(move || work(seed)))
            .map(|thread| thread.join().unwrap())
    };
    tensalloc::trim();
    drop((inherited, theirs));
    0
}

fn child_drops_the_cache_and_parent_keeps_huge_pages() {
    const CACHE: usize = 512 * MIB;
    let expect_huge = measure::huge_pages_available();
    let survivor = Block::written(4 * MIB);
    let blocks = block::written(CACHE, 16 * MIB);
    let huge_before = measure::huge();
    drop(blocks);

    let (mut started, mut announce) = io::pipe().unwrap();
    let worker = Fork::run(move || {
        assert_under("resident in the new child", measure::resident(), 64 * MIB);
        announce.write_all(&[1]).unwrap();
        drop(block::written(LARGE_HEAP, MIB));
        idle_until(10, || measure::resident() < 64 * MIB);
        assert_under("resident in the idle child", measure::resident(), 64 * MIB);
        0
    });
    started.read_exact(&mut [0]).expect("the child failed");

    let faults_before = measure::faults();
    let _reused = block::written(CACHE, 16 * MIB);
    let faults = measure::faults() - faults_before;
    assert_under("the parent's peak", measure::peak(), CACHE + 64 * MIB);
    if expect_huge {
        assert_at_least("huge pages before the fork", huge_before, CACHE / 2);
        assert_at_least("huge pages after it", measure::huge(), huge_before / 10 * 9);
        // A fork write-protects every page, so each small one takes a fault.
        let bound = (CACHE.saturating_sub(huge_before) + CACHE / 10) / PAGE;
        assert!(faults < bound, "{faults} faults in the parent, not under {bound}");
    }
    worker.join();
    survivor.verify();
}

/// A new child replaces descriptors by number, just as its reclaimer starts and opens files.
fn reclaimer_shares_no_descriptors() {
    let _heap = block::large_heap();
    for _ in 0..300 {
        Fork::run(|| {
            let file = fs::File::open("/dev/null").unwrap();
            let lowest_free = file.as_raw_fd() + 1;
            drop(Block::written(MIB));
            for _ in 0..20 {
                // SAFETY: nothing in this process uses that number.
                unsafe {
                    assert_eq!(libc::dup2(file.as_raw_fd(), lowest_free), lowest_free);
                    thread::sleep(Duration::from_micros(10));
                    assert_eq!(libc::close(lowest_free), 0, "somebody else closed it");
                }
            }
            0
        })
        .join();
    }
}
