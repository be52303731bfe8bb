//! Memory goes back when the program is idle or leaves it unused, unless the program returns for it.

use std::time::{Duration, Instant};
use std::{fs, hint, iter};

use crate::support::block::{self, Block, LARGE_HEAP};
use crate::support::chain::Chain;
use crate::support::churn::mixed_size;
use crate::support::process::idle_until;
use crate::support::runner::{Scenario, scenario};
use crate::support::{GIB, KIB, MIB, assert_at_least, assert_shrinks_to, assert_under, measure};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(reclaimer_exits_when_nothing_is_left_and_starts_again),
    scenario!(busy_program_keeps_the_memory_that_it_returns_for),
    scenario!(program_that_is_never_idle_returns_what_it_leaves_unused),
    scenario!(freed_memory_returns_without_another_call).holds(2 * GIB + 256 * MIB),
    scenario!(survivors_do_not_pin_their_spans).holds(GIB + 128 * MIB),
    scenario!(memory_freed_after_a_long_pause_returns),
    scenario!(reclaimer_blocks_every_signal),
];

fn freed_memory_returns_without_another_call() {
    let mut rng = fastrand::Rng::with_seed(1);
    let small = [48, 400, 3000].map(|size| Chain::fill(64 * MIB, size));
    let mut total = small.iter().map(Chain::bytes).sum::<usize>();
    let next = || {
        let block = Block::written(mixed_size(&mut rng));
        total += block.size();
        (total < 2 * GIB).then_some(block)
    };
    let mut mixed: Vec<_> = iter::from_fn(next).collect();
    assert_at_least("resident when full", measure::resident(), 2 * GIB - 32 * MIB);
    rng.shuffle(&mut mixed);
    drop((small, mixed));
    assert_shrinks_to(64 * MIB);
}

fn survivors_do_not_pin_their_spans() {
    let mut blocks = Chain::fill(GIB, 64);
    blocks.keep_one_in(1000);
    // Each survivor pins one kernel page.
    assert_shrinks_to(128 * MIB * (measure::page_size() / crate::support::PAGE));
    // The purged pages between the survivors serve again, and the survivors are intact.
    drop(Chain::fill(64 * MIB, 64));
}

fn memory_freed_after_a_long_pause_returns() {
    let blocks = block::large_heap();
    idle_until(11, || measure::threads() == 1);
    drop(blocks);
    assert_shrinks_to(32 * MIB);
}

fn compute(seconds: u64) {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(seconds) {
        hint::spin_loop();
    }
}

/// The decay time is cut to a second, so that a pause of two stands for a long one.
fn busy_program_keeps_the_memory_that_it_returns_for() {
    tensalloc::set_decay_time(Duration::from_secs(1));
    // The reclaimer stays for these.
    let _weights = block::written(16 * MIB, 8 * MIB);
    drop(block::large_heap());
    let has_gone = || measure::resident() < 48 * MIB;
    assert!(
        (0..10).any(|_| {
            compute(1);
            has_gone()
        }),
        "memory that was used once stayed"
    );
    compute(1);
    drop(block::large_heap());
    compute(2);
    assert_at_least("resident after the computation", measure::resident(), LARGE_HEAP);
    let _next_step = block::large_heap();
    assert_under("peak", measure::peak(), LARGE_HEAP + 48 * MIB);
}

fn program_that_is_never_idle_returns_what_it_leaves_unused() {
    drop(block::large_heap());
    let poll = || {
        drop([40 * KIB, 300, 64].map(Block::written));
        measure::resident() < 32 * MIB
    };
    assert!(idle_until(12, poll), "{} bytes stayed resident", measure::resident());
}

fn reclaimer_exits_when_nothing_is_left_and_starts_again() {
    drop(block::large_heap());
    assert_eq!(measure::threads(), 2, "a large heap has one reclaimer");
    assert_shrinks_to(32 * MIB);
    assert!(idle_until(20, || measure::threads() == 1), "the reclaimer is still there");
    drop(block::large_heap());
    assert_eq!(measure::threads(), 2, "the reclaimer did not start again");
    assert_shrinks_to(32 * MIB);
}

/// The signals that the thread with this name blocks, signal 1 in the lowest bit.
fn blocked_by(name: &str) -> Option<u64> {
    fs::read_dir("/proc/self/task").unwrap().find_map(|task| {
        let status = fs::read_to_string(task.ok()?.path().join("status")).ok()?;
        let field = |key| status.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
        (field("Name:")? == name)
            .then(|| u64::from_str_radix(field("SigBlk:").unwrap(), 16).unwrap())
    })
}

fn reclaimer_blocks_every_signal() {
    let main = fs::read_to_string("/proc/self/comm").unwrap();
    let before = blocked_by(main.trim()).unwrap();
    let _blocks = block::large_heap();
    assert!(idle_until(10, || blocked_by("tensalloc").is_some()), "no thread is named tensalloc");
    let blocked = blocked_by("tensalloc").unwrap();
    // libc keeps the signals between these two ranges for itself.
    for signal in (1..32).chain(libc::SIGRTMIN()..=libc::SIGRTMAX()) {
        let unblockable = signal == libc::SIGKILL || signal == libc::SIGSTOP;
        assert!(unblockable || (blocked >> (signal - 1)) & 1 == 1, "signal {signal} gets through");
    }
    assert_eq!(blocked_by(main.trim()), Some(before), "the starting thread's mask changed");
}
