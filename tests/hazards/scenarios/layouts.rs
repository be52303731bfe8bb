//! Every size and alignment, and requests that cannot be met.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;

use crate::HEAP;
use crate::support::block::{Block, Touch, layout};
use crate::support::churn::ladder;
use crate::support::runner::{Scenario, emulated, scenario};
use crate::support::{GIB, KIB, MIB, assert_under, measure};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(every_class_with_every_alignment).portable(),
    scenario!(size_equal_to_alignment).holds(2 * GIB).portable(),
    scenario!(zeroed_after_dirty_reuse).portable(),
    scenario!(realloc_through_every_class).portable(),
    scenario!(absurd_requests_get_null).portable(),
    scenario!(usable_size_covers_the_request).portable(),
    scenario!(usable_size_of_a_foreign_pointer_is_none).portable(),
];

fn alignments() -> impl Iterator<Item = usize> {
    // An emulator's cost for a mapping grows with its size.
    let most = if emulated() { 8 * MIB } else { GIB };
    (0..=most.ilog2()).map(|shift| 1 << shift)
}

/// Dirties a block, takes it again zeroed, grows it and shrinks it.
fn exercise(layout: Layout, touch: Touch) {
    let refused = || -> Block { panic!("null for {layout:?}") };
    drop(Block::try_new(layout, touch).unwrap_or_else(refused));
    let mut block = Block::try_zeroed(layout, touch).unwrap_or_else(refused);
    block.resize(layout.size() + layout.size() / 2 + 1);
    block.resize(layout.size().div_ceil(3));
}

fn every_class_with_every_alignment() {
    for align in alignments() {
        for size in ladder(256 * KIB, 12).chain([MIB - 1, 2 * MIB, 2 * MIB + 1]) {
            // The first block of a span is aligned by luck; its neighbours are not.
            let neighbours = [(); 2].map(|()| Block::try_new(layout(size, align), Touch::Ends));
            assert!(neighbours.iter().all(Option::is_some), "null for {size} aligned to {align}");
            exercise(layout(size, align), Touch::Pages);
        }
    }
}

fn size_equal_to_alignment() {
    for align in alignments() {
        let touch = if align <= 64 * MIB { Touch::Pages } else { Touch::Ends };
        exercise(layout(align, align), touch);
    }
}

fn zeroed_after_dirty_reuse() {
    for size in ladder(96 * MIB, 3) {
        let count = (4 * MIB / size).clamp(1, 300);
        let dirty: Vec<_> = (0..count).map(|_| vec![0xff_u8; size]).collect();
        drop(black_box(dirty));
        if size % 3 == 0 {
            tensalloc::trim();
        }
        let zeroed = |_| Block::try_zeroed(layout(size, 1), Touch::Ends).unwrap();
        drop((0..count).map(zeroed).collect::<Vec<_>>());
    }
}

/// Every byte is compared, and each block's neighbour must survive its growth.
fn realloc_through_every_class() {
    let sizes: Vec<_> = ladder(40 * MIB, 6).collect();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut expected = vec![0; sizes[sizes.len() - 1]];
    rng.fill(&mut expected);
    let mut bytes = Vec::new();
    for &size in &sizes {
        let _neighbour = Block::written(bytes.len() + 1);
        bytes.reserve_exact(size - bytes.len());
        bytes.extend_from_slice(&expected[bytes.len()..size]);
        assert!(bytes == expected[..size], "growing to {size} changed the contents");
    }
    for &size in sizes.iter().rev() {
        bytes.truncate(size);
        bytes.shrink_to_fit();
        let _neighbour = Block::written(size);
        assert!(bytes == expected[..size], "shrinking to {size} changed the contents");
    }
}

fn system_refuses(layout: Layout) -> bool {
    // SAFETY: the layout is not empty, and a block that is granted is freed with it.
    unsafe {
        let block = black_box(System.alloc(layout));
        if !block.is_null() {
            System.dealloc(block, layout);
        }
        block.is_null()
    }
}

fn absurd_requests_get_null() {
    let mut blocks = [24, 100 * KIB, 40 * MIB].map(Block::written);
    let before = measure::resident();
    let most = isize::MAX as usize;
    for size in [2 * measure::machine_memory(), 1 << 40, 1 << 47, 1 << 62, most - 4 * KIB, most] {
        // A kernel set to overcommit without bound grants the smaller ones.
        if !system_refuses(layout(size, 1)) {
            continue;
        }
        for align in [1, 4 * KIB, GIB] {
            let request = layout(size.min(most - (align - 1)), align);
            assert!(Block::try_new(request, Touch::Nothing).is_none(), "granted {request:?}");
            assert!(Block::try_zeroed(request, Touch::Nothing).is_none(), "granted {request:?}");
        }
        for block in &mut blocks {
            assert!(!block.try_resize(size), "realloc granted {size} bytes");
        }
    }
    assert!(Block::try_new(layout(1, 1 << 62), Touch::Nothing).is_none());
    assert_under("resident after the refusals", measure::resident(), before + 16 * MIB);
    blocks.iter_mut().for_each(|block| block.resize(2 * block.size()));
}

fn usable_size_covers_the_request() {
    for align in [1, 64, 4 * KIB, 2 * MIB] {
        for size in ladder(20 * MIB, 4) {
            let mut blocks =
                [(); 3].map(|()| Block::try_new(layout(size, align), Touch::Ends).unwrap());
            blocks[2].resize(size + size / 2);
            for block in &blocks {
                let usable = HEAP.usable_size(block.start()).expect("the block is the heap's");
                assert!(usable >= block.size(), "{usable} usable bytes of {}", block.size());
                assert_under("usable size", usable, 2 * block.size().max(align) + 64);
                // SAFETY: the heap says that these bytes are the block's. If they are a
                // neighbour's, its drop finds out.
                unsafe { block.start().add(block.size()).write_bytes(0, usable - block.size()) };
            }
        }
    }
}

fn usable_size_of_a_foreign_pointer_is_none() {
    let on_the_stack = 0_u8;
    // SAFETY: `malloc` has no precondition. The blocks last as long as the process.
    let [small, large] = [64, 64 * MIB].map(|size| unsafe { libc::malloc(size) }.addr());
    let foreign = [
        0,
        1,
        (&raw const on_the_stack).addr(),
        "static".as_ptr().addr(),
        small,
        large,
        1 << 47,
        1 << 56,
        usize::MAX,
    ];
    let all_none = || {
        for address in foreign {
            assert_eq!(
                HEAP.usable_size(std::ptr::without_provenance(address)),
                None,
                "{address:#x}"
            );
        }
    };
    all_none();
    let own = [64, 64 * MIB].map(|size| Block::new(size, Touch::Ends));
    assert!(own.iter().all(|block| HEAP.usable_size(block.start()).is_some()));
    all_none();
}
