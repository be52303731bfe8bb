//! What the driver keeps for each thread. It has no destructor, so calls work during a thread's exit.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::model::{Caller, CaptureMode, ContextId};

/// The depth of the stack of contexts. A program that reaches it has forgotten to pop.
const MAX_DEPTH: usize = 256;

struct Thread {
    id: Cell<u64>,
    contexts: [Cell<ContextId>; MAX_DEPTH],
    depth: Cell<usize>,
    /// Pushes that have not been popped. Setting a context deepens the stack without one.
    pushed: Cell<u64>,
    mode: Cell<CaptureMode>,
    in_callback: Cell<bool>,
}

thread_local! {
    static THREAD: Thread = const {
        Thread {
            id: Cell::new(0),
            contexts: [const { Cell::new(ContextId(0)) }; MAX_DEPTH],
            depth: Cell::new(0),
            pushed: Cell::new(0),
            mode: Cell::new(CaptureMode::Global),
            in_callback: Cell::new(false),
        }
    };
}

pub fn id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    THREAD.with(|thread| {
        if thread.id.get() == 0 {
            thread.id.set(NEXT.fetch_add(1, Relaxed));
        }
        thread.id.get()
    })
}

pub fn caller(call: &'static str) -> Caller {
    Caller { thread: id(), context: current(), mode: THREAD.with(|thread| thread.mode.get()), call }
}

pub fn current() -> Option<ContextId> {
    THREAD.with(|thread| Some(thread.contexts[thread.depth.get().checked_sub(1)?].get()))
}

/// Replaces the top of the stack, or pops it.
pub fn set_current(context: Option<ContextId>) {
    THREAD.with(|thread| {
        let below = thread.depth.get().saturating_sub(1);
        context.into_iter().for_each(|context| thread.contexts[below].set(context));
        thread.depth.set(below + usize::from(context.is_some()));
    });
}

pub fn push(context: ContextId) -> Option<()> {
    THREAD.with(|thread| {
        thread.contexts.get(thread.depth.get())?.set(context);
        thread.depth.set(thread.depth.get() + 1);
        thread.pushed.set(thread.pushed.get() + 1);
        Some(())
    })
}

pub fn pop() -> Option<ContextId> {
    let context = current()?;
    set_current(None);
    THREAD.with(|thread| thread.pushed.set(thread.pushed.get().saturating_sub(1)));
    Some(context)
}

pub fn pushed() -> u64 {
    THREAD.with(|thread| thread.pushed.get())
}

pub fn exchange_mode(mode: CaptureMode) -> CaptureMode {
    THREAD.with(|thread| thread.mode.replace(mode))
}

/// Undoes what a failed pop or a failed change of mode left behind.
pub fn reset() {
    while pushed() > 0 && pop().is_some() {}
    THREAD.with(|thread| thread.pushed.set(0));
    exchange_mode(CaptureMode::Global);
}

pub fn in_callback() -> bool {
    THREAD.with(|thread| thread.in_callback.get())
}

pub fn enter_callback() {
    THREAD.with(|thread| thread.in_callback.set(true));
}
