//! Makes free memory give way to whatever else the process needs.

use super::parts::Parts;
use crate::geometry::PAGE;
use crate::os::Os;
use crate::pages::Kind;
use crate::policy::headroom::Headroom;
use crate::policy::tuning::CONFINED_IDLE_ONE_IN;
use crate::thread_cache::{Figure, Local};

/// Ends a call that has freed about `bytes`. Under a limit of the system's, a thread that has freed a
/// good share of it gives back what is in the way, before it can go on to map as much.
#[inline]
pub fn after_free(parts: &Parts<impl Os>, local: Option<Local<'_>>, bytes: usize) {
    if let Some(limit) = parts.pages().system_limit() {
        follow_fall(parts, local, bytes, limit / CONFINED_IDLE_ONE_IN);
    }
}

#[inline(never)]
fn follow_fall(parts: &Parts<impl Os>, local: Option<Local<'_>>, freed: usize, step: usize) {
    let (stats, pages) = (parts.threads().stats_of(local), parts.pages());
    let held = stats.held();
    let fall = stats.get(Figure::HeldPeak).wrapping_sub(held).cast_signed().max(freed.cast_signed())
        as usize;
    if fall / PAGE < step {
        return stats.set(Figure::HeldPeak, held.wrapping_add(fall));
    }
    stats.set(Figure::HeldPeak, held);
    if pages.committer().cgroup().is_tight(pages.memory().resident().get()) {
        yield_to_cgroup(parts);
    }
    if pages.crowds_addresses() {
        yield_addresses(parts);
    }
}

/// Looks at the cgroup, and gives up the idle pages that are in its margin.
pub fn yield_to_cgroup(parts: &Parts<impl Os>) -> Option<Headroom> {
    let memory = parts.pages().memory();
    let headroom = parts.pages().committer().cgroup().look(memory, 0)?;
    let idle = || memory.count_idle(|word| word.free(Kind::Warm)) + parts.cached_pages();
    yield_memory(parts, headroom.surplus(idle));
    Some(headroom)
}

/// Gives about this many idle `pages` back to the kernel, if there are so many.
pub fn yield_memory(parts: &Parts<impl Os>, pages: usize) {
    let missing = pages.saturating_sub(parts.pages().memory().purge_idle(pages));
    if missing > 0 && parts.cached_pages() > 0 {
        parts.empty_caches();
        parts.pages().memory().purge_idle(missing);
    }
}

/// Looks at the limit on addresses, which may have been changed, and keeps clear of it.
pub fn heed_address_limit(parts: &Parts<impl Os>) {
    let (pages, before) = (parts.pages(), parts.pages().addresses().limit());
    if pages.addresses().look_at_limit(pages.os()) != before && pages.crowds_addresses() {
        yield_addresses(parts);
    }
}

/// Unmaps every free huge page, and says whether there was one.
pub fn yield_addresses(parts: &Parts<impl Os>) -> bool {
    parts.empty_caches();
    parts.pages().unmap_free(usize::MAX)
}
