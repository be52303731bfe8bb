//! Small problems with their right answers.

use std::time::Duration;

use tensalloc::plan::{Buffer, Flaw, PlanError, Problem};

fn best(buffers: &[Buffer]) -> (u64, u64) {
    let plan = Problem::new(buffers.to_vec()).unwrap().search(Duration::MAX).unwrap();
    assert!(plan.is_optimal());
    (plan.lower_bound(), plan.total())
}

#[test]
fn nothing_takes_no_room() {
    assert_eq!(best(&[]), (0, 0));
    assert_eq!(best(&[Buffer::new(0..u64::MAX, 0).aligned(4096); 3]), (0, 0));
}

#[test]
fn upper_is_not_live() {
    assert_eq!(best(&[Buffer::new(0..5, 10), Buffer::new(5..9, 10)]), (10, 10));
    assert_eq!(best(&[Buffer::new(0..6, 10), Buffer::new(5..9, 10)]), (20, 20));
}

#[test]
fn padding_and_alignment_take_room() {
    assert_eq!(best(&[Buffer::new(0..1, 10).padded(6); 2]), (32, 32));
    assert_eq!(best(&[Buffer::new(0..1, 10).aligned(64); 3]), (138, 138));
    // The bound knows only the alignment that all share, and the search proves the rest.
    let aligned = Buffer::new(0..1, 10).aligned(24);
    assert_eq!(best(&[aligned, aligned, Buffer::new(0..1, 1)]), (21, 34));
}

#[test]
fn what_an_overwrite_leaves_is_used_again() {
    let half = Buffer::new(1..4, 50).overwriting(0, 50);
    assert_eq!(best(&[Buffer::new(0..2, 100), half, Buffer::new(2..4, 50)]), (100, 100));
}

#[test]
fn a_flawed_buffer_is_named() {
    let older = Buffer::new(0..4, 100);
    let newer = Buffer::new(3..6, 60);
    for (buffer, flaw) in [
        (Buffer::new(5..5, 1), Flaw::NeverLive),
        (newer.aligned(0), Flaw::ZeroAlignment),
        (newer.padded(u64::MAX), Flaw::TooLarge),
        (Buffer::new(3..6, Problem::MAX_BYTES), Flaw::TotalOverflow),
        (newer.overwriting(2, 0), Flaw::OverwritesNothing),
        (newer.overwriting(1, 0), Flaw::OverwriteMistimed),
        (Buffer::new(2..6, 60).overwriting(0, 0), Flaw::OverwriteMistimed),
        (newer.overwriting(0, 41), Flaw::OverwriteSticksOut),
        (newer.aligned(8).overwriting(0, 4), Flaw::Misaligned),
    ] {
        let error = Problem::new(vec![older, buffer]).unwrap_err();
        assert_eq!(error, PlanError::Buffer { index: 1, flaw });
    }
    let twice = vec![older, newer.overwriting(0, 0), newer.overwriting(0, 0)];
    let taken = PlanError::Buffer { index: 2, flaw: Flaw::OverwriteTaken };
    assert_eq!(Problem::new(twice).unwrap_err(), taken);
}

#[test]
fn the_checker_wants_an_offset_for_each_buffer() {
    let problem = Problem::new(vec![Buffer::new(0..1, 1)]).unwrap();
    assert_eq!(problem.check(vec![]), Err(PlanError::OffsetCount { buffers: 1, offsets: 0 }));
}
