//! `set_limit`.

use std::sync::Barrier;
use std::thread;

use tensalloc::{set_limit, stats};

use crate::support::block::{self, Block, Touch, layout};
use crate::support::chain::Chain;
use crate::support::churn::Churn;
use crate::support::process::sleep_for_good;
use crate::support::runner::{Scenario, scenario};
use crate::support::{KIB, MIB, assert_at_least, assert_under, measure};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(limit_holds_at_every_size),
    scenario!(request_over_the_limit_fails_cleanly).portable(),
    scenario!(warm_pages_are_given_up_before_a_request_fails),
    scenario!(other_threads_caches_are_given_up_before_a_request_fails).portable(),
    scenario!(limit_below_live_memory_refuses_until_enough_is_freed).portable(),
    scenario!(limit_holds_when_threads_race_for_it).portable(),
];

const LIMIT: usize = 128 * MIB;

/// How many bytes the heap gives in blocks of `size`, up to twice the limit.
fn room(size: usize) -> usize {
    Chain::fill_until_null(2 * LIMIT, size).bytes()
}

fn grants(size: usize) -> bool {
    Block::try_new(layout(size, 8), Touch::Pages).is_some()
}

fn limit_holds_at_every_size() {
    set_limit(Some(LIMIT));
    for size in [64, 4 * KIB, 256 * KIB, 4 * MIB, 64] {
        let room = room(size);
        assert_under("granted", room, LIMIT + 1);
        assert_at_least(&format!("granted in blocks of {size}"), room, LIMIT / 10 * 9);
    }
    assert_under("peak", stats().peak, LIMIT + 1);
    assert_under("peak, by the kernel's count", measure::peak(), LIMIT + 16 * MIB);
    set_limit(None);
    assert_eq!(room(MIB), 2 * LIMIT, "granted once the limit is lifted");
}

fn request_over_the_limit_fails_cleanly() {
    set_limit(Some(LIMIT));
    let mut blocks = [100, 100 * KIB, LIMIT / 2].map(Block::written);
    let live = stats().live;
    for _ in 0..100 {
        assert!(!grants(LIMIT / 2));
        assert!(Block::try_zeroed(layout(LIMIT / 2, 8), Touch::Nothing).is_none());
        assert!(blocks.iter_mut().all(|block| !block.try_resize(LIMIT)));
    }
    assert_under("live after the refusals", stats().live, live + MIB);
    assert!(Vec::<u8>::new().try_reserve(LIMIT).is_err());
    assert!(grants(LIMIT / 8 * 3), "the refusals used up the limit");
}

fn warm_pages_are_given_up_before_a_request_fails() {
    set_limit(Some(LIMIT));
    let _kept = block::heap_with_holes(LIMIT - 16 * MIB);
    assert!(grants(LIMIT / 2));
    assert!(Block::try_zeroed(layout(LIMIT / 2, 8), Touch::Pages).is_some());
    assert_under("peak, by the kernel's count", measure::peak(), LIMIT + 16 * MIB);
}

fn other_threads_caches_are_given_up_before_a_request_fails() {
    const THREADS: usize = 8;
    static CACHED: Barrier = Barrier::new(2);
    set_limit(Some(LIMIT));
    let before = room(MIB);
    assert_under("granted", before, LIMIT + 1);
    for _ in 0..THREADS {
        thread::spawn(|| {
            for _ in 0..100 {
                drop([256 * KIB, MIB, 4 * MIB].map(|size| Block::new(size, Touch::Ends)));
            }
            CACHED.wait();
            sleep_for_good();
        });
        CACHED.wait();
    }
    // Each thread's few small blocks stay its own.
    assert_at_least("granted beside the sleeping threads", room(MIB), before - 4 * MIB);
}

fn limit_below_live_memory_refuses_until_enough_is_freed() {
    let mut blocks = block::large_heap();
    set_limit(Some(LIMIT));
    assert!(!grants(8 * MIB));
    blocks.truncate(4);
    assert!(grants(24 * MIB));
    assert_under("resident", stats().resident, LIMIT + 1);
}

fn limit_holds_when_threads_race_for_it() {
    const TIGHT: usize = 32 * MIB;
    const THREADS: usize = 4;
    let stage = &Barrier::new(THREADS + 1);
    // Threads start and end without the limit, because `std` aborts when it gets null.
    let (peak, refused) = thread::scope(|scope| {
        let threads: [_; THREADS] = std::array::from_fn(|seed| {
            scope.spawn(move || {
                let mut churn = Churn::new(seed as u64, Touch::Ends);
                stage.wait();
                stage.wait();
                let refused = churn.try_run(5000);
                stage.wait();
                stage.wait();
                refused
            })
        });
        stage.wait();
        set_limit(Some(TIGHT));
        stage.wait();
        stage.wait();
        let peak = stats().peak;
        set_limit(None);
        stage.wait();
        (peak, threads.map(|thread| thread.join().unwrap()).iter().sum::<usize>())
    });
    assert!(refused > 0, "the limit was never met");
    assert_under("peak", peak, TIGHT + 1);
    set_limit(Some(TIGHT));
    assert_at_least("granted afterwards", room(MIB), TIGHT - 4 * MIB);
}
