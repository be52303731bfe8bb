//! How many huge pages the heap may ask for.
//!
//! One touch makes a huge page resident, so each is a bet that the program will write the rest. It is
//! owed until two pages of it, picked at random, are found to hold data.

use super::tuning::{HUGE_PAGE_DEBT, SMALL_HEAP};
use crate::geometry::{HUGE_PAGE, scaled};

/// How many more huge pages may be owed, by a process that owes `owed` of them and has `resident` pages
/// of anonymous memory.
pub fn credit(owed: usize, resident: usize) -> usize {
    let written = resident.saturating_sub(owed * HUGE_PAGE);
    (HUGE_PAGE_DEBT.of(written) / HUGE_PAGE).saturating_sub(owed)
}

/// Whether a process that has faulted in `pages`, with those now wanted, is large enough for any.
pub fn is_large_enough(pages: usize) -> bool {
    pages >= SMALL_HEAP / 2
}

/// Whether small pages, of which this many in a huge page's addresses are `written`, belong to a block that
/// is being filled.
pub fn is_being_filled(written: usize) -> bool {
    written > HUGE_PAGE / 8
}

/// The most that [`lead`] gives.
pub const MOST_LEAD: usize = scaled(64, 1);

/// The huge pages to grant ahead of a writer that has got through `written` of them since the last look. The
/// next look may come late, but a slow writer must leave the credit to others.
pub fn lead(written: usize) -> usize {
    (4 * (written + 1)).min(MOST_LEAD)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credit_follows_what_is_written_and_not_what_is_owed() {
        let base = credit(0, 0);
        assert_eq!(credit(base, base * HUGE_PAGE), 0);
        assert_eq!(credit(base, (base + 80) * HUGE_PAGE), 10);
        assert_eq!(credit(1000, 1000 * HUGE_PAGE), 0);
    }
}
