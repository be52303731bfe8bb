//! The `TENSALLOC_*` variables, and the calls that override them. The runner checks what each
//! scenario's heap says on stderr.

use std::time::Duration;

use tensalloc::HugePages;
use tensalloc::internal::heap::IS_POSIX_ONLY;

use super::platforms::use_every_mechanism;
use super::reuse::scattered_warm_pages_move_under_a_new_block as moves_pages;
use super::stats::trim_returns_free_memory_and_spares_live_blocks as trim_works;
use crate::support::block::{self, Block, LARGE_HEAP, Touch, layout};
use crate::support::kernel::{self, Call};
use crate::support::process::idle_until;
use crate::support::runner::{Scenario, scenario};
use crate::support::{GIB, MIB, assert_at_least, assert_shrinks_to, measure};

const LIMIT: &str = "TENSALLOC_LIMIT";
const HUGE_PAGES: &str = "TENSALLOC_HUGE_PAGES";
const MOVE_PAGES: &str = "TENSALLOC_MOVE_PAGES";
const RECLAIM: &str = "TENSALLOC_RECLAIM";
const DECAY_TIME: &str = "TENSALLOC_DECAY_TIME";

pub const SCENARIOS: &[Scenario] = &[
    scenario!(decay_time_never = keeps_memory_until_the_decay_time_is_short)
        .with(DECAY_TIME, "never"),
    scenario!(decay_time_long = keeps_memory_until_the_decay_time_is_short).with(DECAY_TIME, "600"),
    scenario!(decay_time_yields_to_set_decay_time).with(DECAY_TIME, "0"),
    scenario!(decay_time_short = decays_quickly).with(DECAY_TIME, "0.1"),
    scenario!(decay_time_zero = decays_quickly).with(DECAY_TIME, "0s"),
    scenario!(decay_time_that_is_negative = decays).with_bad(DECAY_TIME, "-1"),
    scenario!(limit_in_bytes = limited_to_64_mib).with(LIMIT, "67108864"),
    scenario!(limit_in_k = limited_to_64_mib).with(LIMIT, "65536K"),
    scenario!(limit_in_m = limited_to_64_mib).with(LIMIT, "64M").portable(),
    scenario!(limit_in_mb = limited_to_64_mib).with(LIMIT, "64MB"),
    scenario!(limit_in_mib = limited_to_64_mib).with(LIMIT, "64MiB"),
    scenario!(limit_in_gib = || limited_to(GIB)).with(LIMIT, "1GiB"),
    scenario!(limit_in_t = unlimited).with(LIMIT, "1T"),
    scenario!(limit_yields_to_set_limit).with(LIMIT, "64M"),
    scenario!(limit_that_is_no_number = unlimited).with_bad(LIMIT, "plenty").portable(),
    scenario!(limit_with_an_unknown_unit = unlimited).with_bad(LIMIT, "64Q"),
    scenario!(limit_with_trailing_text = unlimited).with_bad(LIMIT, "64MiBs"),
    scenario!(limit_that_is_negative = unlimited).with_bad(LIMIT, "-1"),
    scenario!(limit_that_overflows = unlimited).with_bad(LIMIT, "16777216T"),
    scenario!(huge_pages_by_default = huge_pages_once_large),
    scenario!(huge_pages_auto = huge_pages_once_large).with(HUGE_PAGES, "auto"),
    scenario!(huge_pages_never).linux_only().with(HUGE_PAGES, "never"),
    scenario!(huge_pages_always).linux_only().with(HUGE_PAGES, "always"),
    scenario!(huge_pages_misspelt = huge_pages_once_large).with_bad(HUGE_PAGES, "allways"),
    scenario!(set_huge_pages_never).linux_only().with(HUGE_PAGES, "always"),
    scenario!(set_huge_pages_always).linux_only().with(HUGE_PAGES, "never"),
    scenario!(set_huge_pages_auto).with(HUGE_PAGES, "never"),
    scenario!(move_pages_on = moves_pages).linux_only().with(MOVE_PAGES, "on"),
    scenario!(move_pages_off).with(MOVE_PAGES, "off").portable(),
    scenario!(move_pages_misspelt = moves_pages).linux_only().with_bad(MOVE_PAGES, "of"),
    scenario!(set_move_pages_off),
    scenario!(set_move_pages_on).linux_only().with(MOVE_PAGES, "off"),
    scenario!(reclaim_on = starts_a_reclaimer).with(RECLAIM, "on"),
    scenario!(reclaim_off).with(RECLAIM, "off"),
    scenario!(reclaim_misspelt = starts_a_reclaimer).with_bad(RECLAIM, "of"),
    scenario!(set_reclaim_off_and_on_again),
    scenario!(set_reclaim_on_waits_for_a_large_heap).with(RECLAIM, "off"),
];

fn grants(size: usize) -> bool {
    Block::try_new(layout(size, 8), Touch::Nothing).is_some()
}

fn limited_to(limit: usize) {
    assert!(grants(limit - 6 * MIB), "refused a block under the limit");
    assert!(!grants(limit + 1), "granted a block over the limit");
}

fn limited_to_64_mib() {
    limited_to(64 * MIB);
}

fn unlimited() {
    assert!(grants(2 * GIB));
}

/// The call comes before the heap's first use, when it may not have read the variable yet.
fn limit_yields_to_set_limit() {
    tensalloc::set_limit(Some(128 * MIB));
    limited_to(128 * MIB);
    tensalloc::set_limit(None);
    unlimited();
}

fn huge_pages_once_large() {
    let _first = Block::written(MIB);
    assert_eq!(measure::huge(), 0, "bytes in huge pages, in a small heap");
    let _blocks = block::large_heap();
    if measure::huge_pages_available() {
        assert_at_least("in huge pages", measure::huge(), LARGE_HEAP / 2);
    }
}

fn huge_pages_never() {
    kernel::use_huge_pages_by_default();
    let _blocks = block::large_heap();
    assert_eq!(measure::huge(), 0, "bytes in huge pages");
}

fn huge_pages_always() {
    let _first = Block::written(6 * MIB);
    if measure::huge_pages_available() {
        assert_at_least("in huge pages", measure::huge(), 4 * MIB);
    }
}

fn set_huge_pages_never() {
    tensalloc::set_huge_pages(HugePages::Never);
    huge_pages_never();
}

fn set_huge_pages_always() {
    tensalloc::set_huge_pages(HugePages::Always);
    huge_pages_always();
}

fn set_huge_pages_auto() {
    tensalloc::set_huge_pages(HugePages::Auto);
    huge_pages_once_large();
}

fn set_move_pages_off() {
    tensalloc::set_move_pages(false);
    move_pages_off();
}

fn set_move_pages_on() {
    tensalloc::set_move_pages(true);
    moves_pages();
}

fn move_pages_off() {
    use_every_mechanism();
    assert_eq!(kernel::count(Call::Move), 0, "calls to mremap");
}

fn starts_a_reclaimer() {
    let _blocks = block::large_heap();
    assert_eq!(measure::threads(), 2);
}

fn reclaim_off() {
    trim_works();
    assert_eq!(kernel::count(Call::StartThread), 0, "threads started");
}

fn set_reclaim_off_and_on_again() {
    let blocks = block::large_heap();
    assert_eq!(measure::threads(), 2);
    tensalloc::set_reclaim(false);
    // POSIX cannot wait for the kernel to stop listing a thread that has finished.
    let patience = if IS_POSIX_ONLY { 5 } else { 0 };
    assert!(idle_until(patience, || measure::threads() == 1), "the reclaimer outlived the call");
    tensalloc::set_decay_time(Duration::ZERO);
    drop(blocks);
    drop(block::large_heap());
    assert_keeps_a_large_heap_for(1);
    assert_eq!(kernel::count(Call::StartThread), 1, "threads started");
    tensalloc::set_reclaim(true);
    assert_shrinks_to(32 * MIB);
}

fn set_reclaim_on_waits_for_a_large_heap() {
    tensalloc::set_reclaim(true);
    assert_eq!(measure::threads(), 1, "a small heap has a reclaimer");
    starts_a_reclaimer();
}

#[track_caller]
fn assert_keeps_a_large_heap_for(seconds: u32) {
    let has_shrunk = idle_until(seconds, || measure::resident() < LARGE_HEAP - 16 * MIB);
    assert!(!has_shrunk, "free memory went back");
}

fn decays() {
    drop(block::large_heap());
    assert_shrinks_to(32 * MIB);
}

/// By default, the heap first looks for idleness for four seconds.
fn decays_quickly() {
    drop(block::large_heap());
    assert!(idle_until(3, || measure::resident() < 32 * MIB), "free memory stayed");
}

fn keeps_memory_until_the_decay_time_is_short() {
    drop(block::large_heap());
    assert_keeps_a_large_heap_for(11);
    tensalloc::set_decay_time(Duration::from_millis(100));
    assert_shrinks_to(32 * MIB);
}

fn decay_time_yields_to_set_decay_time() {
    tensalloc::set_decay_time(Duration::MAX);
    drop(block::large_heap());
    assert_keeps_a_large_heap_for(1);
    assert_at_least("what trim returns", tensalloc::trim(), LARGE_HEAP);
}
