//! One binary on kernels that are built or set up differently.

use std::{ptr, thread};

use crate::support::block::{self, Block, Touch, layout};
use crate::support::churn::Churn;
use crate::support::kernel::{self, Call};
use crate::support::process::check;
use crate::support::runner::{Scenario, scenario, variable};
use crate::support::{GIB, MIB, measure};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(kernel_pages_of_any_size).portable(),
    scenario!(addresses_of_39_bits),
    scenario!(huge_pages_never),
    scenario!(huge_pages_always),
    scenario!(no_mremap = || without_moves(|call| (call == Call::Move).then_some(libc::ENOSYS)))
        .portable(),
    scenario!(
        mremap_without_dontunmap =
            || without_moves(|call| (call == Call::Move).then_some(libc::EINVAL))
    ),
];

/// Work that makes the heap grow, move pages, purge them and take them for zero afterwards.
pub fn use_every_mechanism() {
    let kept = block::heap_with_holes(192 * MIB);
    let mut grown = Block::written(40 * MIB);
    let _in_its_way = Block::written(40 * MIB);
    grown.resize(72 * MIB);
    drop((kept, grown));
    let mut churn = Churn::new(1, Touch::Pages);
    for _ in 0..3 {
        churn.run(600);
        tensalloc::trim();
        Block::try_zeroed(layout(48 * MIB, 64), Touch::Ends).expect("a zeroed block");
    }
}

/// `scripts/cross.sh` runs this with pages of 16 and 64 KiB, and says which to expect.
fn kernel_pages_of_any_size() {
    if let Some(expected) = variable(c"HAZARDS_PAGE_SIZE") {
        assert_eq!(Ok(measure::page_size()), expected.parse(), "the emulator's page size");
    }
    use_every_mechanism();
}

/// Fills the address space above 39 bits with inaccessible mappings.
fn addresses_of_39_bits() {
    const TOP: usize = 1 << 39;
    const BOTTOM: usize = 4 * GIB;
    // On a thread, because the main one's stack is left no room to grow.
    let confined = thread::spawn(|| {
        let reserve = |at, len, flags| {
            kernel::map(ptr::without_provenance_mut(at), len, libc::PROT_NONE, flags)
        };
        // This fails on a kernel that has only 39 bits to begin with.
        if let Some(spared) = reserve(BOTTOM, TOP - BOTTOM, libc::MAP_FIXED_NOREPLACE) {
            for shift in (12..48).rev() {
                while reserve(0, 1 << shift, 0).is_some() {}
            }
            // SAFETY: nothing uses the mapping.
            check(unsafe { libc::munmap(spared, TOP - BOTTOM) });
        }
        use_every_mechanism();
        let vast = [(); 8].map(|()| Block::new(2 * GIB, Touch::Nothing));
        assert!(vast.iter().any(|block| block.start().addr() < TOP));
    });
    confined.join().unwrap();
}

fn huge_pages_never() {
    // SAFETY: this option takes integers, and affects only this process.
    check(unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1_usize, 0_usize, 0_usize, 0_usize) });
    let before = measure::huge();
    use_every_mechanism();
    let _blocks = block::large_heap();
    assert!(measure::huge() <= before);
}

fn huge_pages_always() {
    kernel::use_huge_pages_by_default();
    use_every_mechanism();
}

fn without_moves(saboteur: kernel::Saboteur) {
    kernel::sabotage(saboteur);
    use_every_mechanism();
    let moves = kernel::count(Call::Move);
    assert!(moves < 16, "the heap tried {moves} moves on a kernel that has none");
}
