//! While a device may use a heap's pages, each stays where it is.

use crate::model::caller::Caller;
use crate::model::fake::{MIB, Machine};
use crate::support::{bytes, check, frames, heap_on};

#[test]
fn a_pinned_heap_purges_moves_and_unmaps_nothing() {
    let heap = heap_on(Machine { written: 0, ..Machine::default() });
    let caller = Caller::uncached(&heap);
    let mut live = caller.free_some(caller.take(64, frames(1)), |index| index % 2 == 0);
    let (before, mapped) = (heap.os().counts(), heap.os().state().ledger.mapped_bytes());

    heap.set_pinned(true);
    assert!(heap.trim(None) == 0 && !heap.yield_addresses());
    heap.yield_memory(64 * MIB);
    (0..3).for_each(|_| heap.decay());
    assert_eq!(heap.os().state().ledger.mapped_bytes(), mapped);
    live.extend(caller.take(8, frames(2)));
    assert!(caller.realloc(&mut live[0], 12 * MIB));
    // Freed pages cannot turn cold, so zeroed blocks must reuse them, or the heap would grow with each.
    let zeroed = || caller.free(caller.alloc(bytes(40 * MIB), true).unwrap());
    zeroed();
    let resident = heap.resident();
    (0..4).for_each(|_| zeroed());
    assert_eq!(heap.resident(), resident);
    heap.set_limit(None, Some(0));
    caller.free_all(live);
    let after = heap.os().counts();
    assert_eq!(
        (after.purged_bytes, after.moves, after.remaps),
        (before.purged_bytes, before.moves, before.remaps)
    );

    heap.set_pinned(false);
    assert_eq!((heap.trim(None), heap.resident()), (resident, 0));
    assert!(heap.yield_addresses());
    check(&heap, &[]);
}
