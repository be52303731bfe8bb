//! The page pool, which large blocks and spans both come from.
//!
//! | File | Job |
//! |---|---|
//! | `map`, `tag`, `bits` | What is known about each page, and claiming runs of them |
//! | `search`, `summary`, `seeker` | Finding a run that fits |
//! | `grow` | Mapping more addresses |
//! | `furnish` | Putting memory behind a claimed run, with `moving` and `backing` |
//! | `density`, `zeroed` | Learning what the program does with its blocks |
//! | `apart` | Blocks with a mapping of their own |
//! | `purge`, `budget`, `ceilings` | Giving memory back, counting it, and staying under limits |

mod apart;
mod backing;
mod bits;
mod budget;
mod ceilings;
mod density;
mod furnish;
mod grow;
mod map;
mod moving;
mod purge;
mod run;
mod search;
mod seeker;
mod summary;
mod tag;
mod zeroed;

pub use backing::HugePages;
pub use bits::Kind;
pub use ceilings::Headroom;
pub use furnish::Fill;
pub use map::{Entry, PageMap, Zone};
pub use run::{Claim, Page, Run, coalesce};
pub use search::Want;
pub use seeker::Seeker;
pub use summary::Summary;
pub use tag::Tag;

use self::apart::Apart;
use self::backing::Advice;
use self::budget::Budget;
use self::ceilings::Ceilings;
use self::density::Density;
use self::furnish::Setback;
use self::moving::Moves;
use self::zeroed::Zeroed;
use crate::os::{Blank, Os};
use crate::sync::{AtomicBool, AtomicUsize, Relaxed};

pub struct Pool<O> {
    pub os: O,
    pub map: PageMap,
    pub budget: Budget,
    densities: [Density; Zone::ALL.len()],
    pub advice: Advice,
    pub moves: Moves,
    /// For each zone, the page at which a mapping would continue the last one, or zero.
    frontiers: [AtomicUsize; Zone::ALL.len()],
    zeroed: Zeroed,
    /// The pages that are mapped or about to be, and how many have been unmapped again.
    mapped: AtomicUsize,
    vacated: AtomicUsize,
    pub ceilings: Ceilings,
    pub apart: Apart,
    /// The program has asked that no page ever leave its address.
    pinned: AtomicBool,
}

impl<O: Os> Pool<O> {
    pub fn new(os: O) -> Self {
        Self {
            os,
            map: Blank::blank(),
            budget: Blank::blank(),
            densities: Blank::blank(),
            advice: Blank::blank(),
            moves: Blank::blank(),
            frontiers: Blank::blank(),
            zeroed: Blank::blank(),
            mapped: Blank::blank(),
            vacated: Blank::blank(),
            ceilings: Blank::blank(),
            apart: Blank::blank(),
            pinned: Blank::blank(),
        }
    }

    /// Whether pages must be neither purged, moved nor unmapped.
    pub fn is_pinned(&self) -> bool {
        self.pinned.load(Relaxed)
    }

    pub fn set_pinned(&self, pinned: bool) {
        self.pinned.store(pinned, Relaxed);
    }

    /// Whether pages may be moved.
    pub fn can_move(&self) -> bool {
        self.moves.are_enabled() && !self.is_pinned()
    }

    /// What the program does with the pages of `zone`.
    #[inline]
    pub fn density(&self, zone: Zone) -> &Density {
        &self.densities[zone as usize]
    }

    /// Takes a run that is warm already. A span goes among the large blocks only to save memory.
    pub fn take_warm(&self, want: Want, fill: Fill) -> Option<Claim> {
        if self.zeroed.wants_cold(fill) {
            return None;
        }
        let elsewhere = || {
            let may_cross = want.zone == Zone::Large || self.is_short_of_frames(want);
            if may_cross { self.map.claim_first(want.elsewhere(), Kind::Warm) } else { None }
        };
        let claim = self.map.claim_first(want, Kind::Warm).or_else(elsewhere)?;
        self.furnish(claim, fill, want.zone, want.seeker).ok()
    }

    /// Takes the lowest run, mapping, moving and faulting as it needs.
    pub fn take_any(&self, want: Want, fill: Fill) -> Option<Claim> {
        loop {
            let cold = if self.zeroed.wants_cold(fill) {
                self.claim_or_grow(want, Kind::Cold)
            } else {
                None
            };
            let claim = cold.or_else(|| self.claim_or_grow(want, Kind::Any))?;
            match self.furnish(claim, fill, want.zone, want.seeker) {
                Ok(claim) => return Some(claim),
                Err(Setback::OverLimit) => return None,
                Err(Setback::PagesLost) => {}
            }
        }
    }

    /// Takes exactly `run`, for a large block to grow into.
    pub fn take_at(&self, run: Run) -> Option<Claim> {
        self.furnish(self.map.claim(run)?, Fill::Anything, Zone::Large, None).ok()
    }

    /// Gives pages back to the pool. They stay warm unless the heap is over its limit.
    pub fn release(&self, claim: Claim) {
        if self.budget.is_exceeded() {
            self.cool(&claim);
        }
        self.map.release(claim);
    }
}
