//! What a refused request leaves behind.

use tensalloc::internal::heap::HugePages;

use crate::model::caller::Caller;
use crate::model::fake::{MIB, Machine};
use crate::support::{bytes, check, heap_on};

#[test]
fn a_request_over_the_limit_leaves_no_partly_cold_frame_huge() {
    let heap = heap_on(Machine::default());
    let caller = Caller::uncached(&heap);
    heap.set_huge_pages(HugePages::Never);
    let live = caller.take(2, bytes(4 * MIB + MIB / 4));
    heap.set_huge_pages(HugePages::Always);
    heap.set_limit(None, Some(10 * MIB));
    assert!(caller.alloc(bytes(3 * MIB), false).is_none());
    // Or the kernel would fill the rest of the frame, behind the limit's back.
    let last_byte = live[1].addr + live[1].layout.size() - 1;
    assert!(!heap.os().state().ledger.is_huge(last_byte));
    check(&heap, &live);
}
