//! The sum of a span's levels: frees that leave it alone, and bitmaps of two words.

use tensalloc_loom::heap::{CRUMB, CRUMBS, DEEP, MIDDLING, QUARTER, World, model, pages};

/// The first block of a bitmap's second word.
const SECOND_WORD: usize = 64;

/// Fills a span of two words, and frees the blocks that `is_free` picks.
fn two_words(world: &World, is_free: impl Fn(usize) -> bool) -> [usize; CRUMBS] {
    let user = world.uncached();
    let blocks = [(); CRUMBS].map(|()| user.alloc(CRUMB));
    (0..CRUMBS).filter(|&index| is_free(index)).for_each(|index| user.free(blocks[index]));
    blocks
}

/// Over the limit, pages are purged as soon as their span retires.
fn purge_on_retiring(world: &World) {
    world.heap.set_limit(None, Some(0));
}

/// Leaves two live blocks in a span of four. Whichever is freed first changes no level.
fn last_two_of_a_word(world: &World) -> [usize; 2] {
    let user = world.uncached();
    let [one, other, rest @ ..] = [(); 4].map(|()| user.alloc(QUARTER));
    rest.into_iter().for_each(|block| user.free(block));
    [one, other]
}

#[test]
fn a_free_that_changes_no_level_against_the_last_free() {
    model(DEEP, |world| {
        let (user, [one, other]) = (world.uncached(), last_two_of_a_word(world));
        purge_on_retiring(world);
        world.race(|| user.free(one), || user.free(other));
        assert_eq!(world.resident(), 0);
    });
}

#[test]
fn a_free_that_changes_no_level_against_the_reuse_of_its_descriptor() {
    model(MIDDLING, |world| {
        let user = world.uncached();
        user.cycle(pages(2));
        let [one, other] = last_two_of_a_word(world);
        world.race(
            || user.free(one),
            || {
                user.free(other);
                user.alloc(QUARTER)
            },
        );
    });
}

#[test]
fn a_free_that_changes_no_level_against_a_refill() {
    model(DEEP, |world| {
        let (user, [lowest, _]) = (world.uncached(), last_two_of_a_word(world));
        world.race(|| user.free(lowest), || user.alloc(QUARTER));
    });
}

#[test]
fn the_last_frees_of_two_words_retire_a_span_once() {
    model(DEEP, |world| {
        let user = world.uncached();
        let blocks = two_words(world, |index| index % SECOND_WORD != 0);
        purge_on_retiring(world);
        world.race(|| user.free(blocks[0]), || user.free(blocks[SECOND_WORD]));
        assert_eq!(world.resident(), 0);
    });
}

#[test]
fn a_free_that_changes_no_level_against_the_last_frees_of_two_words() {
    model(MIDDLING, |world| {
        let user = world.uncached();
        let blocks = two_words(world, |index| ![0, 1, SECOND_WORD].contains(&index));
        purge_on_retiring(world);
        world.race(
            || user.free(blocks[0]),
            || [1, SECOND_WORD].map(|index| user.free(blocks[index])),
        );
        assert_eq!(world.resident(), 0);
    });
}

#[test]
fn a_refill_takes_a_block_whose_level_is_yet_to_be_added() {
    model(DEEP, |world| {
        let user = world.uncached();
        let blocks = two_words(world, |index| index == SECOND_WORD);
        // Taking the lower block leaves the sum at zero, and the span to be linked by the free.
        let (taken, ()) = world.race(|| user.alloc(CRUMB), || user.free(blocks[0]));
        let mut both = [taken, user.alloc(CRUMB)];
        both.sort_unstable();
        assert_eq!(both, [blocks[0], blocks[SECOND_WORD]]);
    });
}

#[test]
fn a_block_comes_and_goes_while_the_last_level_is_yet_to_be_added() {
    model(MIDDLING, |world| {
        let user = world.uncached();
        let blocks = two_words(world, |index| index != SECOND_WORD);
        purge_on_retiring(world);
        world.race(
            || user.free(blocks[SECOND_WORD]),
            || user.try_alloc(CRUMB).map(|block| user.free(block)),
        );
        assert_eq!(world.resident(), 0);
    });
}

#[test]
fn a_flush_into_two_words_against_refills() {
    model(MIDDLING, |world| {
        let (owner, other) = (world.cached(), world.uncached());
        other.cycle(pages(2));
        let blocks = two_words(world, |index| index == CRUMBS - 1);
        // The bin's two blocks are neighbours, and their changes of level are added as one.
        owner.free(blocks[SECOND_WORD - 1]);
        owner.free(blocks[SECOND_WORD]);
        world.race(|| owner.exit(), || [(); 2].map(|()| other.alloc(CRUMB)));
    });
}
