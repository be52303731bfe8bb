//! What survivors and sleeping threads leave free really goes back, or serves others.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Barrier;
use std::thread;

use crate::support::block::{self, Block};
use crate::support::chain::Chain;
use crate::support::churn::ladder;
use crate::support::process::{is_root, sleep_for_good};
use crate::support::runner::{Scenario, scenario};
use crate::support::{KIB, MIB, PAGE, assert_under, measure};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(trim_breaks_up_the_huge_pages_under_survivors).linux_only(),
    scenario!(trim_empties_the_bins_of_sleeping_threads).linux_only(),
    scenario!(batches_of_changing_sizes_with_scattered_survivors),
    scenario!(workers_that_take_turns_share_their_room),
];

fn word_at(file: &File, index: usize) -> u64 {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes, 8 * index as u64).unwrap();
    u64::from_ne_bytes(bytes)
}

/// Purging part of a huge page lowers the resident set, but frees nothing until the page is split.
fn trim_breaks_up_the_huge_pages_under_survivors() {
    const IN_HUGE_PAGE: u64 = 1 << 22;
    const FRAME_NUMBER: u64 = (1 << 55) - 1;
    let (true, Ok(flags)) = (is_root(), File::open("/proc/kpageflags")) else { return };
    let survivors: Vec<_> = block::written(256 * MIB, 90_000).into_iter().step_by(12).collect();
    tensalloc::trim();
    assert_under("resident", measure::resident(), 48 * MIB);
    let pagemap = File::open("/proc/self/pagemap").unwrap();
    let is_in_huge_page = |block: &&Block| {
        let frame = word_at(&pagemap, block.start().addr() / measure::page_size()) & FRAME_NUMBER;
        word_at(&flags, frame as usize) & IN_HUGE_PAGE != 0
    };
    let in_huge_pages = survivors.iter().filter(is_in_huge_page);
    let whole: HashSet<_> = in_huge_pages.map(|block| block.start().addr() / (2 * MIB)).collect();
    assert_under("in huge pages that are still whole", whole.len() * 2 * MIB, 32 * MIB);
}

fn trim_empties_the_bins_of_sleeping_threads() {
    const THREADS: usize = 24;
    static FREED: Barrier = Barrier::new(2);
    for _ in 0..THREADS {
        thread::spawn(|| {
            // Enough of each class to fill its bin, which makes megabytes for each thread.
            let sizes = ladder(16 * KIB, 4).filter(|&size| size > 256);
            sizes.for_each(|size| (0..3).for_each(|_| drop(Chain::fill(512 * KIB, size))));
            FREED.wait();
            sleep_for_good();
        });
        FREED.wait();
    }
    tensalloc::trim();
    assert_under(
        "resident",
        measure::resident(),
        THREADS * MIB / 2 * (measure::page_size() / PAGE),
    );
}

const BATCH: usize = 40 * MIB;

/// A batch of small objects, of which one in `period` survives.
fn survivors(size: usize, period: usize) -> Chain {
    let mut batch = Chain::fill(BATCH, size);
    batch.keep_one_in(period);
    batch
}

fn batches_of_changing_sizes_with_scattered_survivors() {
    // Every span has a survivor, and a batch cannot use the spans of another size.
    let sizes = [48, 64, 80, 96, 112, 128, 160, 192];
    let _kept = sizes.map(|size| survivors(size, 32 * KIB / size));
    let pinned = sizes.len() * BATCH / (32 * KIB) * measure::page_size();
    assert_under("peak", measure::peak(), pinned + 2 * BATCH);
}

fn workers_that_take_turns_share_their_room() {
    static TURN_ENDS: Barrier = Barrier::new(2);
    for _ in 0..8 {
        thread::spawn(|| {
            // Every page has a survivor, so no purge can help.
            let _kept = survivors(64, 40);
            TURN_ENDS.wait();
            loop {
                drop(Chain::fill(64 * KIB, 64));
                thread::sleep(std::time::Duration::from_millis(5));
            }
        });
        TURN_ENDS.wait();
    }
    assert_under("peak", measure::peak(), 5 * BATCH / 2);
}
