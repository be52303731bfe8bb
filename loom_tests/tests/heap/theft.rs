//! A thief that empties the bins of a thread that goes on running.
//!
//! A bin holds two blocks here, of which a thief takes the lower. The checker finds a block that both
//! sides have, and one that neither has.

use tensalloc_loom::heap::{Depth, Fault, MIDDLING, QUARTER, SHALLOW, User, World, model};

/// A thread that has taken all four blocks of a span.
struct Victim<'a> {
    world: &'a World,
    owner: User<'a>,
    blocks: [usize; 4],
}

impl Victim<'_> {
    fn steal(&self) {
        self.world.heap.trim(None);
    }

    /// Writes the block that the thief has returned to the span, or else one of a new span.
    fn steal_and_reuse(&self) -> usize {
        self.steal();
        self.world.uncached().alloc(QUARTER)
    }
}

/// Explores `scene`, which starts with the first `binned` blocks in the victim's bin.
fn theft(depth: Depth, binned: usize, scene: fn(&World, &Victim<'_>)) {
    model(depth, move |world| {
        world.os().allow_fences();
        let owner = world.cached();
        let blocks = [(); 4].map(|()| owner.alloc(QUARTER));
        blocks[..binned].iter().for_each(|&block| owner.free(block));
        scene(world, &Victim { world, owner, blocks });
    });
}

#[test]
fn a_thief_takes_all_but_the_top_block() {
    theft(SHALLOW, 2, |_, victim| {
        assert_eq!(victim.steal_and_reuse(), victim.blocks[0]);
        assert_eq!(victim.owner.alloc(QUARTER), victim.blocks[1]);
    });
}

#[test]
fn a_thief_whose_fence_fails_takes_nothing() {
    theft(SHALLOW, 2, |world, victim| {
        // The first fence only shows that there can be one.
        world.os().inject(Fault::Fence, 1);
        assert!(!victim.blocks.contains(&victim.steal_and_reuse()) && world.os().has_failed());
        assert_eq!(
            [1, 0].map(|nth| victim.blocks[nth]),
            [(); 2].map(|()| victim.owner.alloc(QUARTER))
        );
    });
}

#[test]
fn a_kernel_that_refuses_to_fence_leaves_the_bins_to_the_next_thief() {
    theft(SHALLOW, 2, |world, victim| {
        world.os().inject(Fault::Fence, 0);
        victim.steal();
        let elsewhere = [(); 4].map(|()| world.uncached().alloc(QUARTER));
        assert!(!elsewhere.contains(&victim.blocks[0]));
        assert_eq!(victim.steal_and_reuse(), victim.blocks[0]);
    });
}

#[test]
fn theft_against_a_pop() {
    theft(MIDDLING, 2, |world, victim| {
        world.race(|| victim.steal(), || victim.owner.alloc(QUARTER));
    });
}

#[test]
fn theft_against_a_push() {
    theft(MIDDLING, 1, |world, victim| {
        world.race(|| victim.steal(), || victim.owner.free(victim.blocks[1]));
    });
}

#[test]
fn theft_against_two_pops() {
    theft(MIDDLING, 2, |world, victim| {
        world.race(|| victim.steal(), || [(); 2].map(|()| victim.owner.alloc(QUARTER)));
    });
}

#[test]
fn theft_against_two_pushes() {
    theft(MIDDLING, 0, |world, victim| {
        world.race(|| victim.steal(), || [0, 1].map(|nth| victim.owner.free(victim.blocks[nth])));
    });
}

#[test]
fn theft_against_a_pop_and_a_push() {
    theft(MIDDLING, 2, |world, victim| {
        world.race(|| victim.steal(), || victim.owner.cycle(QUARTER));
    });
}

#[test]
fn whoever_gets_a_stolen_block_writes_it_after_its_last_user() {
    theft(SHALLOW, 0, |world, victim| {
        world.race(
            || victim.steal_and_reuse(),
            || [0, 1].map(|nth| victim.owner.free(victim.blocks[nth])),
        );
    });
}

#[test]
fn theft_against_the_slow_path_of_a_full_bin() {
    theft(MIDDLING, 2, |world, victim| {
        world.race(|| victim.steal(), || victim.owner.free(victim.blocks[2]));
    });
}

#[test]
fn theft_against_an_exit() {
    theft(MIDDLING, 2, |world, victim| {
        world.race(|| victim.steal(), || victim.owner.exit());
    });
}

#[test]
fn theft_against_an_exit_and_the_next_owner() {
    theft(MIDDLING, 2, |world, victim| {
        // The thief has counted the bins by its first fence, and has yet to take the token. Racing with
        // that count too would multiply the executions by the number of classes.
        let await_count = world.os().next_fence();
        let pass_on = || {
            await_count();
            victim.owner.exit();
            world.cached()
        };
        let ((), heir) = world.race(|| victim.steal(), pass_on);
        heir.alloc(QUARTER);
    });
}

#[test]
fn theft_against_theft() {
    theft(MIDDLING, 2, |world, victim| {
        world.race(|| victim.steal(), || victim.steal());
        assert_eq!(world.uncached().alloc(QUARTER), victim.blocks[0]);
    });
}
