//! When memory goes back to the kernel, and when it does not.

use std::time::Duration;

use tensalloc::internal::heap::{Clocks, Heap, Os, PAGE, Room};

use crate::model::caller::Caller;
use crate::model::fake::{FakeOs, GIB, KIB, MIB, Machine};
use crate::support::{bytes, check, heap_on};

const ROOMY: Room = Room { limit: GIB, left: GIB / 2 };
const TIGHT: Room = Room { limit: GIB, left: MIB };

/// The reclaimer thread, on a clock that the test turns.
struct Reclaimer<'a> {
    heap: &'a Heap<FakeOs>,
    clocks: Clocks,
    /// When it next wakes, unless it has exited.
    wakes: Option<Duration>,
}

impl<'a> Reclaimer<'a> {
    fn start(heap: &'a Heap<FakeOs>) -> Self {
        assert!(heap.demand().take_start(), "a large heap asked for no reclaimer");
        let clocks = Clocks { now: Duration::ZERO, cpu: Duration::ZERO };
        Self { heap, clocks, wakes: Some(clocks.now) }
    }

    /// Lets time pass in which the program makes no calls, and computes if it is `busy`.
    fn wait(&mut self, seconds: u64, busy: bool) {
        if self.heap.demand().take_start() {
            self.wakes = Some(self.clocks.now);
        }
        let end = self.clocks.now + Duration::from_secs(seconds);
        while self.clocks.now < end {
            let next = self.wakes.unwrap_or(end).min(end);
            self.clocks.cpu += (next - self.clocks.now) * u32::from(busy);
            self.clocks.now = next;
            if self.wakes == Some(next) {
                self.wakes = self.heap.tick(self.clocks, true).map(|pause| next + pause);
            }
        }
    }
}

#[test]
fn an_idle_program_returns_everything_within_ten_seconds() {
    for busy_seconds in 0..8 {
        let heap = heap_on(Machine::default());
        let (sleeper, other) = (Caller::cached(&heap), Caller::cached(&heap));
        // A sleeping thread keeps the top block of each bin, so the small blocks are another's.
        let large = [(100, 300 * KIB), (10, 3 * MIB), (3, 70 * MIB)];
        let large = large.map(|(count, size)| sleeper.take(count, bytes(size)));
        let small = other.take(2000, bytes(1000));
        let mut reclaimer = Reclaimer::start(&heap);
        reclaimer.wait(busy_seconds, true);
        sleeper.free_all(large.into_iter().rev().flatten());
        other.free_all(small);
        // SAFETY: it is not used again.
        unsafe { other.exit() };
        assert!(heap.usage().resident > 250 * MIB);

        reclaimer.wait(10, false);
        assert_eq!(heap.usage().resident, 0);
        assert_eq!(reclaimer.wakes, None, "the thread stayed with nothing to do");
        check(&heap, &[]);
    }
}

#[test]
fn an_idle_program_keeps_only_the_pages_under_its_survivors() {
    let heap = heap_on(Machine::default());
    let caller = Caller::uncached(&heap);
    let survivors = caller.free_some(caller.take(16 * KIB, bytes(KIB)), |index| index % 50 != 0);
    Reclaimer::start(&heap).wait(10, false);
    assert!(heap.usage().resident <= survivors.len() * heap.os().page_size());
    check(&heap, &survivors);
}

#[test]
fn a_huge_page_that_is_purged_in_part_is_broken_up() {
    let heap = heap_on(Machine::default());
    let caller = Caller::uncached(&heap);
    let survivors = caller.free_some(caller.take(2000, bytes(100_000)), |index| index % 16 != 0);
    heap.trim(None);
    let state = heap.os().state();
    assert!(state.counts.huge > 0 || heap.os().page_size() != PAGE);
    assert_eq!(state.residency.stranded(), 0);
    assert!(state.residency.resident() < state.residency.written() * 5 / 4);
    drop(state);
    check(&heap, &survivors);
}

/// Allocates and frees 64 MiB of tensors, and says by how much that made the heap grow.
fn step(caller: Caller<'_>) -> usize {
    let resident = caller.heap.usage().resident;
    let tensors = [(4, 12 * MIB), (16, MIB)].map(|(count, size)| caller.take(count, bytes(size)));
    caller.free_all(tensors.into_iter().flatten());
    caller.heap.usage().resident.saturating_sub(resident)
}

#[test]
fn a_busy_program_returns_what_it_leaves_unused_within_ten_seconds() {
    for phase in 0..8 {
        let heap = heap_on(Machine::default());
        let caller = Caller::cached(&heap);
        let burst = [(4000, KIB), (100, 300 * KIB), (8, 32 * MIB)];
        let burst = burst.map(|(count, size)| caller.take(count, bytes(size)));
        let mut reclaimer = Reclaimer::start(&heap);
        reclaimer.wait(phase, true);
        caller.free_all(burst.into_iter().flatten());
        for _ in 0..10 {
            caller.free_all(caller.take(4, bytes(MIB)));
            reclaimer.wait(1, true);
        }
        let resident = heap.os().state().residency.resident();
        assert!(resident < 12 * MIB, "{resident} bytes stayed, in phase {phase}");
        check(&heap, &[]);
    }
}

#[test]
fn a_step_every_few_seconds_is_warm_from_the_second() {
    let heap = heap_on(Machine::default());
    let caller = Caller::cached(&heap);
    step(caller);
    let mut reclaimer = Reclaimer::start(&heap);
    for nth in 1..20 {
        reclaimer.wait(3, true);
        assert_eq!(step(caller), 0, "step {nth} faulted");
    }
}

#[test]
fn one_step_a_minute_is_warm_from_the_third_until_the_steps_end() {
    // With nothing else live the reclaimer exits between the first steps, and must still learn.
    for (phase, weights) in (0..4).flat_map(|phase| [(phase, 0), (phase, 2)]) {
        let heap = heap_on(Machine::default());
        let caller = Caller::cached(&heap);
        let weights = caller.take(weights, bytes(16 * MIB));
        caller.free_all(caller.take(8, bytes(64 * MIB)));
        let mut reclaimer = Reclaimer::start(&heap);
        reclaimer.wait(20 + phase, true);
        let unused = || heap.usage().resident - heap.usage().live;
        for minute in 0..30 {
            let grown = step(caller);
            assert!(minute < 2 || grown == 0, "minute {minute} faulted {grown} in phase {phase}");
            reclaimer.wait(60, true);
            assert!(unused() < 72 * MIB, "{} bytes unused after {minute} minutes", unused());
        }
        reclaimer.wait(120, true);
        assert!(unused() < 2 * MIB, "{} bytes unused after the last step", unused());
        check(&heap, &weights);
    }
}

#[test]
fn a_sleeping_threads_bins_go_back_but_for_a_block_each() {
    for busy in [false, true] {
        let heap = heap_on(Machine::default());
        let (sleepers, sizes) = ([(); 8].map(|()| Caller::cached(&heap)), [512, 2 * KIB, 4 * KIB]);
        for (sleeper, size) in sleepers.iter().flat_map(|it| sizes.map(|size| (it, size))) {
            sleeper.free_all(sleeper.take(2 * MIB / size, bytes(size)));
        }
        let weights = Caller::uncached(&heap).take(1, bytes(16 * MIB));
        Reclaimer::start(&heap).wait(if busy { 20 } else { 10 }, busy);
        let unused = heap.usage().resident - heap.usage().live;
        let tops = sleepers.len() * sizes.len();
        assert!(unused <= tops * heap.os().page_size(), "{unused} bytes stayed; busy: {busy}");
        check(&heap, &weights);
    }
}

#[test]
fn near_a_cgroups_limit_a_growing_heap_gives_up_idle_pages() {
    let [roomy, tight] = [ROOMY, TIGHT].map(|room| {
        let heap = heap_on(Machine { room: Some(room), ..Machine::default() });
        let caller = Caller::uncached(&heap);
        // The holes are too short to hold the next block, or to move.
        let mut live = caller.free_some(caller.take(64, bytes(MIB)), |index| index % 8 == 4);
        live.extend(caller.take(1, bytes(16 * MIB)));
        check(&heap, &live);
        heap.usage().resident - heap.usage().live
    });
    assert!(roomy >= 8 * MIB && tight <= 2 * MIB, "{roomy} and {tight} bytes were left idle");
}

#[test]
fn near_a_cgroups_limit_a_tick_gives_up_a_busy_programs_idle_pages() {
    let heap = heap_on(Machine { room: Some(ROOMY), ..Machine::default() });
    let caller = Caller::cached(&heap);
    caller.free_all(caller.take(64, bytes(MIB)));
    let mut reclaimer = Reclaimer::start(&heap);
    reclaimer.wait(3, true);
    assert!(heap.usage().resident >= 64 * MIB);

    heap.os().state().machine.room = Some(TIGHT);
    reclaimer.wait(1, true);
    assert!(heap.usage().resident <= TIGHT.left / 2, "{:?}", heap.usage());
    check(&heap, &[]);
}

#[test]
fn a_trim_returns_everything_whatever_the_kernels_page_size() {
    for page_size in [PAGE, 16 * KIB, 64 * KIB] {
        let heap = Heap::new(FakeOs::new(0, page_size, Machine::default()));
        let caller = Caller::cached(&heap);
        let sizes = (0..600).map(|index| 1 + index * index % 90_001);
        let blocks = sizes.flat_map(|size| caller.take(1, bytes(size))).collect();

        // The first trim leaves kernel pages that are free in part.
        let rest = caller.free_some(blocks, |index| index % 2 == 0);
        assert!(heap.trim(caller.local) > 0);
        check(&heap, &rest);
        caller.free_all(rest);
        let resident = heap.usage().resident;
        assert_eq!((heap.trim(caller.local), heap.usage().resident), (resident, 0));
        check(&heap, &[]);
    }
}

#[test]
fn a_programs_own_calls_stand_in_where_there_can_be_no_reclaimer() {
    let heap = heap_on(Machine::default());
    let caller = Caller::uncached(&heap);
    caller.free_all(caller.take(16, bytes(4 * MIB)));
    assert!(heap.resident() >= 64 * MIB);
    for second in 1..=20 {
        heap.stand_in_for_reclaimer(Duration::from_secs(second), || Duration::ZERO);
    }
    assert_eq!(heap.resident(), 0);
}
