//! Lets `cargo weaken` change one ordering of a loom build without building again.
//!
//! A site is `FILE:LINE:COLUMN:N`: a call, and which of its orderings, from zero.
//!
//! | Variable | Effect |
//! |---|---|
//! | `LOOM_WEAKEN=SITE=ORDERING` | The site has that ordering instead |
//! | `LOOM_SITES=1` | Prints `reached SITE` for each site that is run and is not `Relaxed` |

use core::panic::Location;
use core::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::env;

thread_local! {
    /// What each site that has run was given, by the address of its call's location.
    static SEEN: RefCell<BTreeMap<(*const Location<'static>, usize), Option<Ordering>>> =
        const { RefCell::new(BTreeMap::new()) };
}

/// The ordering to use for the caller's `nth`, which the source gives as `written`.
#[track_caller]
pub fn in_force(nth: usize, written: Ordering) -> Ordering {
    if written == Relaxed {
        return written;
    }
    let call = Location::caller();
    SEEN.with_borrow_mut(|seen| {
        *seen.entry((call, nth)).or_insert_with(|| replacement(&format!("{call}:{nth}")))
    })
    .unwrap_or(written)
}

fn replacement(site: &str) -> Option<Ordering> {
    if env::var_os("LOOM_SITES").is_some() {
        eprintln!("reached {site}");
    }
    let setting = env::var("LOOM_WEAKEN").ok()?;
    let name = setting.strip_prefix(site)?.strip_prefix('=')?;
    [Relaxed, Acquire, Release, AcqRel].into_iter().find(|order| format!("{order:?}") == name)
}
