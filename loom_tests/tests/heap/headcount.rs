//! Holds against a reclaimer that is starting, running or ending.

use std::cell::RefCell;

use loom::thread::yield_now;
use tensalloc::internal::global::Headcount;
use tensalloc_loom::heap::{DEEP, MIDDLING, World, model, pages};

/// A process with a large heap.
struct Process<'a> {
    world: &'a World,
    headcount: Headcount,
    /// The reclaimers that the kernel lists. Each stays for as long as nobody waits for it.
    listed: RefCell<Vec<u64>>,
}

impl<'a> Process<'a> {
    fn new(world: &'a World) -> Self {
        world.uncached().alloc(pages(2));
        Self { world, headcount: Headcount::none(), listed: RefCell::default() }
    }

    /// Says whether `thread` has been started.
    fn start(&self, thread: u64) -> bool {
        self.headcount.start(&self.world.heap, || {
            self.listed.borrow_mut().push(thread);
            true
        });
        self.listed.borrow().contains(&thread)
    }

    fn run_until_held(&self, thread: u64) {
        while self.headcount.rest(&self.world.heap, |_, _| yield_now()) {}
        self.end(thread);
    }

    fn end(&self, thread: u64) {
        self.headcount.end(thread, |before| self.await_exit(before));
    }

    fn await_exit(&self, thread: u64) {
        self.listed.borrow_mut().retain(|&listed| listed != thread);
    }

    fn hold(&self) {
        self.headcount.hold(|_| {}, yield_now, |thread| self.await_exit(thread));
        assert_eq!(*self.listed.borrow(), []);
    }
}

#[test]
fn a_hold_against_a_start_leaves_no_thread_and_one_due() {
    model(DEEP, |world| {
        let process = Process::new(world);
        world.race(|| process.start(1).then(|| process.run_until_held(1)), || process.hold());
        assert!(!process.start(2));
        assert_eq!(*process.listed.borrow(), []);
        process.headcount.release();
        assert!(process.start(3));
    });
}

#[test]
fn the_holder_restarts_the_thread_that_it_ended() {
    model(DEEP, |world| {
        let process = Process::new(world);
        assert!(process.start(1));
        let hold_and_restart = || {
            process.hold();
            process.headcount.release();
            assert!(world.heap.demand().is_due() && process.start(2));
        };
        world.race(|| process.run_until_held(1), hold_and_restart);
    });
}

#[test]
fn of_two_holds_against_a_running_thread_the_last_to_end_makes_up_for_it() {
    model(MIDDLING, |world| {
        let process = Process::new(world);
        assert!(process.start(1));
        let hold_and_release = || {
            process.hold();
            let makes_up = process.headcount.release();
            assert!(!makes_up || world.heap.demand().is_due());
            makes_up
        };
        let (one, other) = world.race(hold_and_release, || {
            process.run_until_held(1);
            hold_and_release()
        });
        assert_ne!(one, other);
        assert!(process.start(2));
    });
}

#[test]
fn one_of_two_overlapping_holds_that_end_at_once_makes_up_for_the_thread() {
    model(DEEP, |world| {
        let process = Process::new(world);
        assert!(process.start(1));
        world.race(|| process.run_until_held(1), || process.hold());
        process.hold();
        let release = || process.headcount.release();
        let (one, other) = world.race(release, release);
        assert_ne!(one, other);
        process.hold();
        assert!(!release(), "a hold that ended no thread has nothing to make up for");
    });
}

#[test]
fn a_hold_outlasts_an_earlier_thread_that_is_slow_to_go() {
    model(DEEP, |world| {
        let process = Process::new(world);
        assert!(process.start(1));
        world.heap.note_interruption();
        assert!(process.start(2));
        world.race(|| process.end(1), || process.end(2));
        process.hold();
    });
}

#[test]
fn growth_against_an_interruption_leaves_the_thread_due() {
    model(DEEP, |world| {
        world.uncached().cycle(pages(2));
        assert!(world.heap.demand().take_start());
        world.heap.trim(None);
        world.race(|| world.heap.note_interruption(), || world.uncached().alloc(pages(2)));
        assert!(world.heap.demand().is_due());
    });
}
