//! Huge pages on credit. The checker holds the count of the debt against the pages that are marked.

use std::time::Duration;

use tensalloc::internal::heap::{Clocks, HUGE_PAGE, HugePages};
use tensalloc_loom::heap::{SHALLOW, World, model, pages};

/// Late enough for a tick to audit the debt, and too early for it to purge.
const LATER: Clocks = Clocks { now: Duration::from_secs(1), cpu: Duration::ZERO };

/// Leaves two cold huge pages mapped, which the next blocks will get on credit.
fn on_credit(world: &World) {
    world.uncached().cycle(pages(2 * HUGE_PAGE));
    world.heap.trim(None);
    world.heap.set_huge_pages(HugePages::Auto);
}

#[test]
fn a_grant_against_a_grant() {
    model(SHALLOW, |world| {
        on_credit(world);
        let user = world.uncached();
        world.race(|| user.alloc_zeroed(pages(2)), || user.alloc_zeroed(pages(2)));
    });
}

#[test]
fn an_audit_against_a_purge_cancels_a_debt_once() {
    model(SHALLOW, |world| {
        on_credit(world);
        world.uncached().cycle(pages(2));
        assert_eq!(world.resident(), HUGE_PAGE);
        world.race(|| world.heap.tick(LATER, true), || world.heap.trim(None));
    });
}

#[test]
fn an_audit_against_the_first_grant_in_a_new_region() {
    model(SHALLOW, |world| {
        world.heap.set_huge_pages(HugePages::Auto);
        world.race(|| world.heap.tick(LATER, true), || world.uncached().alloc(pages(2)));
    });
}
