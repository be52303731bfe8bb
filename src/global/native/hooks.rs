//! What runs without being called: the constructor, the fork handler and the reclaimer thread.

use core::ffi::c_void;
use core::ptr;

use super::thread::{self, Slot, ThreadLocal};
use super::{HEAP, preloaded, settings};
use crate::heap::Clocks;
use crate::on_load::on_load;
use crate::os::process;
use crate::sync::{AtomicU32, Relaxed};

/// The process that the heap was started or forked in. Zero before the constructor.
static PROCESS: AtomicU32 = AtomicU32::new(0);

on_load!(first start);

/// Does what takes libc's locks, so that no allocation has to. Calls that come earlier are served
/// without a cache.
fn start() {
    process::pin_module();
    if !preloaded::connect() {
        start_heap::<ThreadLocal>();
    }
}

/// Readies this copy's own heap.
pub extern "C" fn start_heap<S: Slot>() {
    settings::apply();
    process::on_fork_in_child(on_fork_in_child::<S>);
    thread::init::<S>();
    PROCESS.store(std::process::id(), Relaxed);
}

extern "C" fn on_fork_in_child<S: Slot>() {
    PROCESS.store(std::process::id(), Relaxed);
    HEAP.after_fork(thread::existing::<S>());
}

/// Only allocation calls this: libc frees while it holds locks that `pthread_create` needs.
#[inline]
pub fn start_reclaimer_if_due() {
    if HEAP.reclaimer.is_due() {
        start_reclaimer();
    }
}

#[cold]
fn start_reclaimer() {
    // Before the constructor, libc may not be ready and the settings are unread. In the child of a
    // `vfork`, the thread would die at `exec` and the parent would never know.
    if PROCESS.load(Relaxed) != std::process::id() {
        return;
    }
    if HEAP.reclaimer.take_start() && settings::may_reclaim() && !process::spawn(reclaim) {
        HEAP.note_failed_start();
    }
}

extern "C" fn reclaim(_: *mut c_void) -> *mut c_void {
    process::name_thread(c"tensalloc");
    let clocks = || Clocks { now: process::now(), cpu: process::cpu_time_of_others() };
    let mut watch = HEAP.watch(clocks());
    // A program may close or replace any descriptor, trusting that no other thread opens one.
    watch.sees_cgroup = process::leave_descriptor_table();
    while let Some(pause) = HEAP.tick(&mut watch, clocks()) {
        std::thread::sleep(pause);
    }
    ptr::null_mut()
}
