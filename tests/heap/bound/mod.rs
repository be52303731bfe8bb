//! Resident memory that a program never wrote stays under 64 MiB plus 15% of what it wrote.
//!
//! What it wrote is the most that has been written and resident at one time. `BOUND_SEEDS=0..5000`
//! chooses other programs.

mod process;
mod program;

use std::alloc::Layout;

use tensalloc::internal::heap::{Extent, Heap, HugePages, Os, PAGE};

use self::process::{Process, Worst};
use self::program::Program;
use crate::model::fake::{FakeOs, HUGE_PAGE_BYTES, MIB, Machine};

/// Runs each program on a new heap, which `prepare` may change first.
fn runs(prepare: impl Fn(&Heap<FakeOs>)) -> impl Iterator<Item = (Program, Worst)> {
    let seeds = std::env::var("BOUND_SEEDS").unwrap_or_else(|_| "0..400".into());
    let (first, end) = seeds.split_once("..").expect("BOUND_SEEDS is not a range");
    (first.parse().unwrap()..end.parse().unwrap()).map(Program::new).map(move |program| {
        let mappings = if program.has_few_mappings { 100 } else { 30_000 };
        let machine = Machine { mappings, tells: !program.is_sandboxed, ..Machine::default() };
        let heap = Box::new(Heap::new(FakeOs::new(program.seed, PAGE, machine)));
        prepare(&heap);
        let worst = Process::run(&program, &heap);
        (program, worst)
    })
}

#[test]
fn no_program_has_much_resident_that_it_never_wrote() {
    let mut runs: Vec<_> = runs(|_| {}).collect();
    runs.sort_by(|(_, a), (_, b)| b.ratio.total_cmp(&a.ratio));
    let over = runs.iter().take_while(|(_, worst)| worst.ratio >= 1.0).count();
    for (program, Worst { ratio, unwritten, phase }) in &runs[..over.max(1)] {
        let mib = unwritten / MIB;
        println!("{ratio:.2} of the bound, {mib} MiB, in phase {phase} of {program:?}");
    }
    assert_eq!(over, 0, "programs of {} passed the bound", runs.len());
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "its kernel pages rule out huge ones")]
fn the_bound_breaks_without_the_cap_on_huge_pages() {
    let uncapped = |heap: &Heap<FakeOs>| heap.set_huge_pages(HugePages::Always);
    assert!(runs(uncapped).any(|(_, worst)| worst.ratio > 4.0));
}

#[test]
fn the_bound_breaks_if_untouched_pages_are_taken_for_resident() {
    let misled = |heap: &Heap<FakeOs>| heap.os().state().machine.hides_absence = true;
    assert!(runs(misled).any(|(_, worst)| worst.ratio > 4.0));
}

/// The share of a block of 1 GiB that gets huge pages, if `write` passes over it from its start while the
/// reclaimer follows.
fn share_in_huge_pages(write: impl Fn(&FakeOs, Extent)) -> f64 {
    const LEN: usize = 1024 * MIB;
    let heap = Box::new(Heap::new(FakeOs::new(1, PAGE, Machine::default())));
    let start = heap.alloc(None, Layout::from_size_align(LEN, 16).unwrap(), false).unwrap();
    let pieces = (start..start + LEN).step_by(HUGE_PAGE_BYTES);
    for addr in pieces.clone() {
        write(heap.os(), Extent { addr, len: HUGE_PAGE_BYTES });
        heap.follow_writes();
    }
    let huge = pieces.filter(|&addr| heap.os().state().ledger.is_huge(addr)).count();
    (huge * HUGE_PAGE_BYTES) as f64 / LEN as f64
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "its kernel pages rule out huge ones")]
fn huge_pages_follow_a_program_that_fills_its_block() {
    let data = share_in_huge_pages(|os, piece| os.state().fill(piece));
    // SAFETY: the piece is part of a live block.
    let zeros = share_in_huge_pages(|os, piece| unsafe { os.zero(piece) });
    let sparse = share_in_huge_pages(|os, piece| os.state().fill(Extent { len: PAGE, ..piece }));
    assert!(data > 0.95 && zeros > 0.85 && sparse < 0.05, "{data}, {zeros}, {sparse}");
}
