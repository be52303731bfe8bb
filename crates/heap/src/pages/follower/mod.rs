//! Gives new blocks their huge pages as the program writes them.
//!
//! A program may allocate more at once than the [debt](super::debt) allows, and write it later, in any order
//! and from many threads. So each new huge page is *followed* until it is seen written. It is either *granted*,
//! which means advised as huge on credit, or it *waits*. About once a millisecond the reclaimer *looks* for
//! the [`Front`]s at which the program is writing, and grants the pages that wait beside them. The pages of a
//! big zeroed block whose [outlook](super::Outlook) is unknown are *doubted*, since it may be a sparse table. They
//! all wait, for a writer of their own.
//!
//! That is advice on pages that the reclaimer does not own. It changes no byte, but it splits a mapping,
//! which must not happen in the middle of a move, or once the addresses are the program's own. So the
//! reclaimer advises only followed pages, and [marks](super::map::PageMap::advising) them meanwhile. Whoever moves or
//! unmaps pages first [unfollows](super::map::PageMap::unfollow) them.

mod front;
mod grants;
mod look;

use self::front::Front;
use self::look::Look;
use super::memory::Memory;
use super::run::{Page, coalesce};
use crate::geometry::scaled;
use crate::os::{Os, blank};
use crate::policy::tuning::FOLLOW_PROBES;
use crate::sync::{AtomicUsize, Relaxed};

/// The most fronts that get credit at one look.
const FRONTS: usize = scaled(32, 1);

/// Its figures only steer, so they are Relaxed.
#[repr(align(64))]
pub struct Follower {
    /// A ring of pages that the program is likely to reach next.
    hints: [AtomicUsize; FRONTS],
    next_hint: AtomicUsize,
    looks: AtomicUsize,
    /// The process's anonymous memory at the last look.
    anonymous: AtomicUsize,
}
blank!(Follower { hints, next_hint, looks, anonymous });

impl Follower {
    /// Notes that the program is likely to write `page` soon.
    pub fn hint(&self, page: Page) {
        self.hints[self.next_hint.fetch_add(1, Relaxed) % FRONTS].store(page.0, Relaxed);
    }

    /// Looks once. Says whether the program is writing near a page that waits, or `None` if none does.
    pub fn follow(&self, memory: &Memory<impl Os>) -> Option<bool> {
        let map = memory.map();
        let waiting = map.followed().filter(|whole| !map.is_huge(whole.start)).count();
        if waiting == 0 {
            return None;
        }
        let anonymous = memory.os().anonymous_memory()?;
        // If that has not changed, no new page has been touched.
        if self.anonymous.swap(anonymous, Relaxed) == anonymous {
            return Some(false);
        }
        let look = Look::new(memory, self.hints.each_ref().map(|hint| Page(hint.load(Relaxed))));
        let (turn, stride) = (self.looks.fetch_add(1, Relaxed), waiting.div_ceil(FOLLOW_PROBES));
        let (mut fronts, mut count) = ([Front::NONE; FRONTS], 0);
        for front in coalesce(look.newly_written(turn, stride)).map(Front::new) {
            let cleared = front.cleared(memory);
            memory.debt().cancel(cleared, map);
            let front = front.after(cleared);
            if count < FRONTS && front.waiting(map).next().is_some() {
                fronts[count] = front;
                count += 1;
            }
        }
        grants::serve(memory, &fronts[..count]);
        Some(count > 0 || look.has_seen_progress())
    }
}
