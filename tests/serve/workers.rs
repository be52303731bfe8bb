//! Record and replay with workers that enter the run.

use std::sync::Barrier;
use std::thread;

use tensalloc::plan::Run;

use crate::support::{KIB, counts, filled, host_arena, peek, planned};

#[test]
fn workers_that_took_turns_in_the_recording_may_overlap_in_any_order() {
    let (mock, mut arena) = host_arena(64 * KIB);
    let work = |worker: usize, meanwhile: &dyn Fn()| {
        for size in [KIB, 2 * KIB] {
            let storage = filled(size + 64 * worker, worker as u8);
            meanwhile();
            assert_eq!(peek(&storage), vec![worker as u8; storage.len()]);
        }
    };
    let replay = planned(&arena, |run| {
        (0..3).for_each(|worker| run.enter(worker, || work(worker, &|| ())));
        work(3, &|| ());
    });
    arena.reserve(replay.size(), replay.align()).unwrap();
    mock.calls();

    let all = Barrier::new(4);
    let overlapped = |worker| work(worker, &|| _ = all.wait());
    for _ in 0..5 {
        let step = |run: &Run| {
            thread::scope(|scope| {
                for worker in (0..3).rev() {
                    scope.spawn(move || run.enter(worker, || overlapped(worker)));
                }
                overlapped(3);
            })
        };
        arena.replay(&replay, step).unwrap();
    }
    assert_eq!((counts(&replay), mock.calls().replace("fill", "").trim()), ([40, 0, 0], ""));
}

#[test]
fn a_slot_that_another_thread_frees_is_reused_once_the_worker_comes_back() {
    let (_, mut arena) = host_arena(256 * KIB);
    let step = |run: &Run| {
        for _ in 0..50 {
            let input = filled(KIB, 1);
            let work = || run.enter(0, move || filled(input.len(), 2));
            drop(thread::scope(|scope| scope.spawn(work).join().unwrap()));
        }
    };
    let replay = planned(&arena, step);
    arena.replay(&replay, step).unwrap();
    assert_eq!((replay.size(), counts(&replay)), (3 * KIB, [100, 0, 0]));
}

#[test]
fn a_free_by_a_worker_may_come_later_than_it_did() {
    let (_, mut arena) = host_arena(64 * KIB);
    let replay = planned(&arena, |run| {
        let input = filled(KIB, 1);
        run.enter(0, || drop(input));
        filled(KIB, 2);
    });
    let late = |run: &Run| {
        let input = filled(KIB, 1);
        filled(KIB, 2);
        run.enter(0, || drop(input));
    };
    arena.replay(&replay, late).unwrap();
    assert_eq!(counts(&replay), [2, 0, 0]);
}

#[test]
fn a_worker_may_get_more_tasks_than_it_had() {
    let (_, mut arena) = host_arena(64 * KIB);
    let tasks = |workers: [usize; 4]| {
        move |run: &Run| {
            workers
                .map(|worker| run.enter(worker, || [1, 2].map(|size| filled(size * KIB, 0).len())))
        }
    };
    let replay = planned(&arena, tasks([0, 1, 0, 1]));
    arena.replay(&replay, tasks([1, 1, 1, 7])).unwrap();
    assert_eq!(counts(&replay), [6, 2, 0]);
}

#[test]
fn a_thread_that_has_not_entered_takes_no_slot() {
    let (_, mut arena) = host_arena(64 * KIB);
    let step = |_: &Run| {
        let mut storage = filled(KIB, 1);
        thread::spawn(move || storage.resize(filled(2 * KIB, 2).len())).join().unwrap().unwrap();
        filled(3 * KIB, 3);
    };
    let replay = planned(&arena, step);
    arena.replay(&replay, step).unwrap();
    assert_eq!(counts(&replay), [2, 0, 0]);
}

#[test]
fn a_worker_that_enters_after_the_run_cannot_alias_the_next() {
    let (_, mut arena) = host_arena(64 * KIB);
    let work = |run: &Run, byte| run.enter(0, || filled(KIB, byte));
    let (recording, recorded) = arena.record(|run| (work(run, 0), run.clone()));
    let replay = recording.plan(Default::default()).unwrap();
    let replayed = arena.replay(&replay, Run::clone).unwrap();
    let late = [work(&recorded.1, 1), work(&replayed, 1)];
    assert_eq!(peek(&arena.replay(&replay, |run| work(run, 2)).unwrap()), [2; KIB]);
    assert_eq!(
        (late.each_ref().map(peek), counts(&replay)),
        ([[1; KIB]; 2].map(Vec::from), [1, 0, 1])
    );
}

/// As when a thread pool runs one task inside another, and the number is the thread's.
#[test]
fn a_worker_that_enters_inside_itself_keeps_its_place() {
    let (_, mut arena) = host_arena(64 * KIB);
    let step = |run: &Run| {
        let inner = || run.enter(1, || (filled(KIB, 2), run.enter(0, || filled(KIB, 3))));
        run.enter(0, || (filled(KIB, 1), inner(), filled(KIB, 4)))
    };
    let replay = planned(&arena, step);
    arena.replay(&replay, step).unwrap();
    assert_eq!(counts(&replay), [4, 0, 0]);
}

#[cfg(unix)]
#[test]
fn a_child_that_is_forked_while_a_worker_takes_slots_can_take_its_own() {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    let mut arena = tensalloc::plan::Arena::new(Arc::new(tensalloc::Tensalloc));
    let work = |run: &Run, worker| run.enter(worker, || filled(64, 1).as_ptr().addr());
    let replay = planned(&arena, |run| [0, 1].map(|worker| work(run, worker)));
    let step = |run: &Run| {
        let (slot, done) = (work(run, 1), AtomicBool::new(false));
        // SAFETY: the child leaves by `_exit`, or by the alarm if it hangs.
        let child_gets_the_slot = |_| unsafe {
            let (pid, mut status) = (libc::fork(), -1);
            if pid == 0 {
                libc::alarm(30);
                libc::_exit((work(run, 1) != slot).into());
            }
            libc::waitpid(pid, &mut status, 0) == pid && status == 0
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(SeqCst) {
                    work(run, 0);
                }
            });
            let all = (0..30).all(child_gets_the_slot);
            done.store(true, SeqCst);
            all
        })
    };
    assert!(arena.replay(&replay, step).unwrap());
}
