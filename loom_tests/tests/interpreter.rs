//! How threads meet an interpreter, which may be exiting, and its extensions.

#![cfg(tensalloc_loom)]

use loom::cell::Cell;
use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use loom::sync::atomic::{AtomicBool, fence};
use tensalloc::internal::interpreter::{ExitGate, VtablePointer, Wakeup, read_before_exit};
use tensalloc_loom::{explore, race};

#[test]
fn an_interpreter_ends_only_after_every_call_that_got_through_the_gate() {
    explore(3, || {
        let (gate, is_alive) = (ExitGate::open(), Cell::new(true));
        let call = || gate.unless_closed(|| assert!(is_alive.get()));
        let exit = || {
            gate.close();
            gate.is_deserted().then(|| is_alive.set(false))
        };
        race(|| race(call, call), exit);
        assert!(gate.is_deserted());
    });
}

/// A fence stands for the locks that the interpreter takes, which the reader does not.
#[test]
fn what_is_read_from_a_state_that_an_exit_has_freed_is_not_used() {
    explore(3, || {
        let (is_exiting, is_freed) = (AtomicBool::new(false), AtomicBool::new(false));
        let exit = || {
            is_exiting.store(true, Relaxed);
            fence(Release);
            is_freed.store(true, Relaxed);
        };
        let read = || read_before_exit(|| is_freed.load(Relaxed), || is_exiting.load(Relaxed));
        assert_eq!(read(), Some(false));
        assert_ne!(race(exit, read).1, Some(true));
    });
}

/// Loom knows no dependent loads, so a fence stands for the one in a virtual call.
#[test]
fn a_virtual_call_that_finds_the_new_table_finds_it_filled_in() {
    explore(3, || {
        let (pointer, is_filled) = (VtablePointer::<usize>::default(), Cell::new(false));
        let install = || {
            is_filled.set(true);
            pointer.replace(std::ptr::dangling_mut());
        };
        let call = || {
            let functions = pointer.0.load(Relaxed);
            fence(Acquire);
            assert!(functions.is_null() || is_filled.get());
        };
        race(install, call);
    });
}

#[test]
fn an_owner_is_seen_by_the_drain_that_is_due_or_asks_for_another() {
    explore(3, || {
        let (wakeup, is_queued) = (Wakeup::idle(), AtomicBool::new(false));
        // One that could not be sent holds up no other.
        wakeup.request(|| false);
        assert!(is_sent(&wakeup) && !is_sent(&wakeup));
        let queue = || {
            is_queued.store(true, Relaxed);
            is_sent(&wakeup)
        };
        let drain = || {
            wakeup.receive();
            is_queued.load(Relaxed)
        };
        assert_ne!(race(queue, drain), (false, false));
    });
}

fn is_sent(wakeup: &Wakeup) -> bool {
    let mut is_sent = false;
    wakeup.request(|| {
        is_sent = true;
        true
    });
    is_sent
}
