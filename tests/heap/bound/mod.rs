//! Resident memory that a program never wrote stays under 64 MiB plus 15% of what it wrote.
//!
//! What it wrote is the most that has been written and resident at one time. `BOUND_SEEDS=0..5000`
//! chooses other programs.

mod process;
mod program;

use std::alloc::Layout;

use tensalloc::internal::heap::{Extent, Heap, HugePages, PAGE};

use self::process::{Process, Worst};
use self::program::Program;
use crate::model::fake::{FakeOs, GIB, HUGE_PAGE_BYTES, MIB, Machine};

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

/// The share of 1 GiB that gets huge pages, if it is allocated as blocks of `size`, and then gets a `write` to
/// each 2 MiB while the reclaimer follows. `order` says which 2 MiB is the nth to be written.
fn share_in_huge_pages(size: usize, order: fn(usize) -> usize, write: Write) -> f64 {
    let heap = Box::new(Heap::new(FakeOs::new(1, PAGE, Machine::default())));
    let layout = Layout::from_size_align(size, HUGE_PAGE_BYTES).unwrap();
    let blocks = (0..GIB / size).map(|_| heap.alloc(None, layout, false).unwrap());
    let pieces: Vec<_> = blocks.flat_map(|it| (it..it + size).step_by(HUGE_PAGE_BYTES)).collect();
    let mut huge = 0;
    for addr in (0..PIECES).map(|nth| pieces[order(nth)]) {
        huge += usize::from(heap.os().state().ledger.is_huge(addr));
        // The reclaimer finds the program half way through.
        for addr in [addr, addr + MIB] {
            write(heap.os(), Extent { addr, len: MIB });
            heap.follow_writes();
        }
    }
    huge as f64 / PIECES as f64
}

const PIECES: usize = GIB / HUGE_PAGE_BYTES;

type Write = fn(&FakeOs, Extent);
const DATA: Write = |os, piece| os.state().fill(piece);
const ZEROS: Write = |os, piece| os.state().fill_with_zeros(piece);
const ONE_PAGE: Write = |os, piece| os.state().fill(Extent { len: PAGE, ..piece });

#[test]
#[cfg_attr(target_os = "macos", ignore = "its kernel pages rule out huge ones")]
fn huge_pages_follow_a_program_that_fills_its_block() {
    let shares = [DATA, ZEROS, ONE_PAGE].map(|write| share_in_huge_pages(GIB, |nth| nth, write));
    assert!(shares[0] > 0.95 && shares[1] > 0.85 && shares[2] < 0.05, "{shares:?}");
}

/// A block that gets one zero in each MiB looks just like one that is filled with zeros.
#[test]
fn zeros_do_not_vouch_for_other_blocks() {
    for (mib, filled, sparse) in [(1, 3, 2), (4, 3, 3), (6, 3, 1), (8, 2, 1), (16, 2, 1)] {
        let heap = Box::new(Heap::new(FakeOs::new(1, PAGE, Machine::default())));
        let layout = Layout::from_size_align(mib * MIB, 16).unwrap();
        for nth in 0..GIB / layout.size() {
            let block = heap.alloc(None, layout, false).unwrap();
            let len = if nth % (filled + sparse) < filled { MIB } else { PAGE };
            for addr in (block..).step_by(MIB).take(mib) {
                ZEROS(heap.os(), Extent { addr, len });
                heap.follow_writes();
            }
        }
        let residency = &heap.os().state().residency;
        let most = 64 * MIB + residency.written() / 100 * 115;
        assert!(residency.resident() < most, "blocks of {mib} MiB");
    }
}

#[test]
fn zeros_do_not_vouch_for_a_sparse_table_before_them() {
    for (sparse, zeros) in (4..=16).step_by(4).flat_map(|it| (2..12).map(move |zeros| (it, zeros)))
    {
        let heap = Box::new(Heap::new(FakeOs::new(1, PAGE, Machine::default())));
        let layout =
            Layout::from_size_align((sparse + zeros) * HUGE_PAGE_BYTES, HUGE_PAGE_BYTES).unwrap();
        for blocks in 1..=8 {
            let block = heap.alloc(None, layout, false).unwrap();
            for nth in 0..sparse + zeros {
                let piece = Extent { addr: block + nth * HUGE_PAGE_BYTES, len: HUGE_PAGE_BYTES };
                (if nth < sparse { ONE_PAGE } else { ZEROS })(heap.os(), piece);
                heap.follow_writes();
            }
            let most = 64 * MIB + blocks * zeros * HUGE_PAGE_BYTES / 100 * 115;
            assert!(heap.os().state().residency.resident() < most, "{sparse}, {zeros}, {blocks}");
        }
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "its kernel pages rule out huge ones")]
fn huge_pages_follow_threads_that_each_fill_a_part() {
    let four_at_once = |nth| nth % 4 * (PIECES / 4) + nth / 4;
    let shares = [DATA, ZEROS].map(|write| share_in_huge_pages(GIB, four_at_once, write));
    assert!(shares[0] > 0.9 && shares[1] > 0.6, "{shares:?}");
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "its kernel pages rule out huge ones")]
fn huge_pages_follow_a_program_that_allocates_first_and_writes_later() {
    let last_block_first = |nth| PIECES - 4 - nth / 4 * 4 + nth % 4;
    let orders: [fn(usize) -> usize; 2] = [|nth| nth, last_block_first];
    let shares = orders.map(|order| share_in_huge_pages(8 * MIB, order, DATA));
    assert!(shares.iter().all(|&share| share > 0.9), "{shares:?}");
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "its kernel pages rule out huge ones")]
fn huge_pages_follow_a_writer_that_takes_many_looks_over_each() {
    let heap = Box::new(Heap::new(FakeOs::new(1, PAGE, Machine::default())));
    let layout = Layout::from_size_align(64 * MIB, HUGE_PAGE_BYTES).unwrap();
    let block = heap.alloc(None, layout, true).unwrap();
    for addr in (block..block + HUGE_PAGE_BYTES).step_by(16 * PAGE) {
        DATA(heap.os(), Extent { addr, len: 16 * PAGE });
        heap.follow_writes();
    }
    assert!(heap.os().state().ledger.is_huge(block + HUGE_PAGE_BYTES));
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "its kernel pages rule out huge ones")]
fn a_block_that_gets_too_few_huge_pages_gets_one_for_its_end() {
    let heap = Box::new(Heap::new(FakeOs::new(1, PAGE, Machine::default())));
    let block = heap.alloc(None, Layout::from_size_align(101 * MIB, PAGE).unwrap(), false).unwrap();
    let is_huge = [0, 50, 100].map(|mib| heap.os().state().ledger.is_huge(block + mib * MIB));
    assert_eq!(is_huge, [true, false, true]);
}
