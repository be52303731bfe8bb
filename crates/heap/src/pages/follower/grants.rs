//! Moves the credit for huge pages to where the program is writing.

use super::front::Front;
use crate::geometry::{HUGE_PAGE, scaled};
use crate::os::{Backing, Os};
use crate::pages::memory::Memory;
use crate::pages::run::{Page, Run, coalesce};
use crate::policy::huge_pages::{MOST_LEAD, lead};

/// Shares the credit out among `fronts`. If that is too little, it takes some back from elsewhere.
pub fn serve(memory: &Memory<impl Os>, fronts: &[Front]) {
    let (map, debt, os) = (memory.map(), memory.debt(), memory.os());
    let wanted = |most| fronts.iter().map(|front| front.waiting(map).take(most).count()).sum();
    let mut credit = debt.borrow(wanted(usize::MAX), map, os);
    let lacking = wanted(lead(1)).saturating_sub(credit);
    if lacking > 0 && revoke(memory, fronts, lacking) {
        credit += debt.borrow(lacking, map, os);
    }
    for (served, &front) in fronts.iter().enumerate() {
        credit -= grant(memory, front, credit.div_ceil(fronts.len() - served));
    }
    debt.refund(credit);
}

/// Advises up to `credit` of the huge pages that wait beside `front`, and says how many.
fn grant(memory: &Memory<impl Os>, front: Front, credit: usize) -> usize {
    let (map, debt) = (memory.map(), memory.debt());
    // A front that was found by chance may have passed the pages behind it.
    let untouched =
        front.waiting(map).filter(|&it| front.is_ahead(it) || keep_if_untouched(memory, it));
    // Each call to the kernel stalls the writer, so neighbours are advised together.
    let mut chosen = [Page(0); MOST_LEAD];
    let slots = chosen.iter_mut().take(credit);
    let count = slots.zip(untouched).map(|(slot, whole)| *slot = whole.start).count();
    chosen[..count].sort_unstable();
    let advise = |run: Run| {
        if !memory.try_advise(run, Backing::Huge) {
            map.unfollow(run);
            return 0;
        }
        run.cut(HUGE_PAGE).for_each(|whole| debt.mark(whole.start, map));
        // A purge since the look at the map has found no debt to cancel, and no advice to undo.
        debt.cancel_cold(run, map);
        for purged in run.cut(HUGE_PAGE).filter(|&whole| map.cold_pages(whole) > 0) {
            memory.advise_small(purged);
        }
        run.len() / HUGE_PAGE
    };
    let runs = coalesce(chosen[..count].iter().map(|&start| Run::new(start, HUGE_PAGE)));
    runs.filter_map(|run| map.advising(run, advise)).sum()
}

/// Makes up to `most` granted huge pages wait again, if they are untouched and no front is near. Says whether
/// there were any.
fn revoke(memory: &Memory<impl Os>, fronts: &[Front], most: usize) -> bool {
    let map = memory.map();
    let is_near = |page| fronts.iter().any(|front| front.is_near(page));
    // A slow writer may not have been seen at this look. It keeps the next page after the one that it is on.
    let later = coalesce(map.followed()).flat_map(|run| run.cut(HUGE_PAGE).skip(scaled(2, 0)));
    let spare = later.filter(|whole| map.is_huge(whole.start) && !is_near(whole.start));
    let untouched = spare.filter(|whole| keep_if_untouched(memory, whole.first(1)));
    let advise = |run: Run| {
        if memory.try_advise(run, Backing::Small) {
            // One that was touched before the advice is huge, and stays owed.
            for whole in run.cut(HUGE_PAGE).filter(|whole| memory.is_absent(whole.first(1))) {
                // If a purge has just made it cold, this costs its next owner one needless question.
                map.set_unproven(whole, true);
                memory.debt().cancel(whole, map);
            }
        }
    };
    coalesce(untouched.take(most)).filter_map(|run| map.advising(run, advise)).count() > 0
}

/// Whether `run` is untouched. If not, its huge page is followed no longer.
fn keep_if_untouched(memory: &Memory<impl Os>, run: Run) -> bool {
    let is_absent = memory.is_absent(run);
    if !is_absent {
        memory.map().unfollow(run);
    }
    is_absent
}
