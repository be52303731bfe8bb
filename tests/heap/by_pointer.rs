//! Frees that are told no size. They write to their blocks, so this heap is on the real kernel.

use tensalloc::internal::heap::{Heap, Kernel, PAGE, REGION, pointer};

use crate::model::fake::MIB;
use crate::support::bytes;

#[test]
fn frees_that_alternate_between_regions_stay_in_the_threads_cache() {
    let heap = Box::new(Heap::new(Kernel));
    let local = heap.acquire_cache().unwrap();
    let call = heap.by_pointer(Some(local));
    let small = || call.alloc(bytes(1024), false).unwrap();
    let first = small();
    // Once a large block has left warm pages in its own zone, new spans are cut from those.
    let large = call.alloc(bytes(16 * MIB), false).unwrap();
    // SAFETY: each block is live until it is freed, once.
    unsafe {
        assert!(!call.try_free_elsewhere(large));
        pointer(large).write_bytes(1, 16 * MIB);
        call.free(large);
        let is_elsewhere = |block: &usize| block / PAGE / REGION != first / PAGE / REGION;
        let second = (0..100_000).map(|_| small()).find(is_elsewhere).unwrap();
        for block in [first, second].repeat(10) {
            assert!(!local.try_free_by_pointer(block), "the window was on the other region");
            assert!(call.try_free_elsewhere(block));
            assert_eq!(small(), block);
        }
    }
}
