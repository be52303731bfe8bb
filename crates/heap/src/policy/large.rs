//! The size and the place of a large block within its run of pages.

use core::alloc::Layout;

use super::tuning::{LARGE_CACHE, LARGE_CACHE_CROWDED, LARGE_FIT_ONE_IN, LARGE_STEP_MAX};
use crate::geometry::{CACHE_LINE, HUGE_PAGE, PAGE};

/// The pages that a block takes, with room to stagger its start: a sixteenth of it, up to a page.
#[inline]
pub fn pages_for(layout: Layout) -> usize {
    let stagger = PAGE.saturating_sub(layout.align().max(CACHE_LINE)).min(layout.size() / 16);
    let below_step =
        (1 << ((layout.size() / LARGE_FIT_ONE_IN).min(LARGE_STEP_MAX) | 1).ilog2()) - 1;
    ((layout.size().saturating_sub(1) | below_step) + stagger) / PAGE + 1
}

/// Where a block starts in the first of its `pages`, by a `random` number. If every block started at the
/// same offset, element `i` of many tensors would compete for one set of the CPU's cache.
#[inline]
pub fn offset_in(pages: usize, layout: Layout, random: usize) -> usize {
    let room = (pages * PAGE - layout.size()).min(PAGE - 1);
    (random % PAGE * (room + 1) / PAGE) & !(layout.align().max(CACHE_LINE) - 1)
}

/// The longest cached run that may serve a request for `pages`.
#[inline]
pub fn longest_fit(pages: usize) -> usize {
    pages + 1 + pages / LARGE_FIT_ONE_IN
}

/// The pages that a block of `pages` should get if it has to change its address in order to grow. The
/// spare ones keep a block that grows in small steps from being copied at each.
pub fn with_headroom(pages: usize) -> usize {
    pages + (pages / 4).min(2 * HUGE_PAGE)
}

/// The pages of large blocks that a thread may keep.
#[inline]
pub fn cache_size(is_crowded: bool) -> usize {
    if is_crowded { LARGE_CACHE_CROWDED } else { LARGE_CACHE }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_fits_its_pages_at_any_offset_and_has_several_to_choose_from() {
        for size in (16_385..300_000).step_by(997).chain([32 << 10, 64 << 10, 1 << 20]) {
            let layout = Layout::from_size_align(size, 16).unwrap();
            let pages = pages_for(layout);
            let last = offset_in(pages, layout, PAGE - 1);
            assert!(last + size <= pages * PAGE && last >= 15 * CACHE_LINE, "{size}");
            assert!(
                offset_in(pages + 2, layout, PAGE - 1) < PAGE,
                "a free looks at the first page"
            );
            assert!(pages * PAGE <= size + size / LARGE_FIT_ONE_IN + 2 * PAGE, "{size}");
        }
    }
}
