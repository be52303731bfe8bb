//! The search, on problems whose best plan is known because they were cut out of it.

use std::ops::ControlFlow;
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use fastrand::Rng;
use tensalloc::plan::{Buffer, PlanError, Problem};

use crate::model::assert_sound;

/// Buffers that fill `height` bytes at all times. At each, a few neighbours are cut up anew.
fn jigsaw(seed: u64, times: u64, height: u64, aligned: bool) -> Vec<Buffer> {
    let mut rng = Rng::with_seed(seed);
    // The live buffers from the bottom up, as (offset, size, lower).
    let (mut live, mut buffers) = (vec![(0, height, 0)], Vec::new());
    for now in 1..=times {
        let first = rng.usize(..live.len());
        let ending = if now == times { 0..live.len() } else { first..live.len().min(first + 2) };
        let (bottom, last) = (live[ending.start].0, live[ending.end - 1]);
        let mut cuts = vec![bottom, last.0 + last.1];
        for _ in 0..if live.len() < 8 { 3 } else { rng.usize(..3) } {
            cuts.push(rng.u64(bottom..last.0 + last.1));
        }
        cuts.sort_unstable();
        cuts.dedup();
        let new = cuts.windows(2).map(|cut| (cut[0], cut[1] - cut[0], now));
        for (offset, size, lower) in live.splice(ending, new) {
            let alignment =
                if aligned { 1 << offset.trailing_zeros().min(rng.u32(..3)) } else { 1 };
            buffers.push(Buffer::new(lower..now, size).aligned(alignment));
        }
    }
    rng.shuffle(&mut buffers);
    buffers
}

/// A descent that cut off a branch wrongly would prove that these have no such plan.
#[test]
fn a_jigsaw_is_put_back_together() {
    let mut missed = 0;
    for seed in 0..240 {
        let height = [16, 40, 1000][seed as usize % 3];
        let problem = Problem::new(jigsaw(seed, 20, height, seed % 2 == 1)).unwrap();
        missed += usize::from(problem.greedy().unwrap().total() > height);
        let plan = problem.search(Duration::MAX).unwrap();
        assert_sound(problem.buffers(), &plan);
        assert_eq!((plan.total(), plan.is_optimal()), (height, true), "seed {seed}");
    }
    assert!(missed > 100, "the greedy pass left only {missed} to the search");
}

/// With room to spare, pieces are often barred from a place and must rest higher.
#[test]
fn a_jigsaw_with_missing_pieces_is_no_larger() {
    for seed in 170..180 {
        let height = [16, 40, 1000][seed as usize % 3];
        let mut buffers = jigsaw(seed, 20, height, seed % 2 == 1);
        buffers.truncate(buffers.len() * 9 / 10);
        let problem = Problem::new(buffers).unwrap();
        let mut plan = problem.greedy().unwrap();
        let outcome = problem.improve(&mut plan, Duration::MAX, |progress| {
            if progress.total <= height {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        assert!(outcome.is_ok() && plan.total() <= height, "seed {seed}");
    }
}

#[test]
fn the_steps_of_a_model_are_solved_apart_over_its_weights() {
    let mut buffers: Vec<_> = (0..50).map(|_| Buffer::new(0..2000, 64).aligned(64)).collect();
    for step in 0..100 {
        let shift = |it: Buffer| Buffer::new(it.lower + 20 * step..it.upper + 20 * step, it.size);
        buffers.extend(jigsaw(step, 20, 1000, false).into_iter().map(shift));
    }
    let problem = Problem::new(buffers).unwrap();
    assert!(problem.buffers().len() > 4000 && problem.greedy().unwrap().total() > 4200);
    let plan = problem.search(Duration::MAX).unwrap();
    assert_eq!(plan.total(), 4200);
    assert_eq!(problem.search(Duration::MAX).unwrap(), plan);
}

/// Far too many pieces, in one part, to be finished.
fn endless() -> Problem {
    Problem::new(jigsaw(0, 2000, 1 << 20, true)).unwrap()
}

#[test]
fn a_watcher_sees_the_total_fall_and_can_stop_the_search() {
    let problem = endless();
    let mut plan = problem.greedy().unwrap();
    let mut totals = vec![plan.total()];
    let watched = problem.improve(&mut plan, Duration::MAX, |progress| {
        totals.push(progress.total);
        if progress.total < totals[0] { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    totals.push(plan.total());
    assert!(watched.is_ok() && totals.is_sorted_by(|a, b| a >= b), "{totals:?}");
    assert!(plan.total() < totals[0] && !plan.is_optimal());
    assert_eq!(problem.check(plan.offsets().to_vec()), Ok(plan));
}

#[test]
fn a_budget_or_a_panic_ends_the_search() {
    let problem = endless();
    let mut plan = problem.search(Duration::from_millis(5)).unwrap();
    assert!(!plan.is_optimal());
    let (before, mut calls) = (plan.clone(), 0);
    let panics = |_| {
        calls += 1;
        assert!(calls < 3, "the watcher gives up");
        ControlFlow::Continue(())
    };
    let search = AssertUnwindSafe(|| problem.improve(&mut plan, Duration::MAX, panics));
    assert!(panic::catch_unwind(search).is_err());
    assert_eq!(plan, before);
}

#[test]
fn the_plan_of_another_problem_is_refused_and_kept() {
    let apart = Problem::new(vec![Buffer::new(0..1, 8), Buffer::new(1..2, 8)]).unwrap();
    let together = Problem::new(vec![Buffer::new(0..2, 8); 2]).unwrap();
    let mut plan = apart.greedy().unwrap();
    let outcome = together.improve(&mut plan, Duration::MAX, |_| ControlFlow::Continue(()));
    assert_eq!((outcome, plan.total()), (Err(PlanError::Overlap(0, 1)), 8));
}
