//! What runs without being called: the constructor, the fork handler and the reclaimer thread.

use core::ffi::c_void;
use core::ptr;

use super::{HEAP, settings, thread};
use crate::heap::Clocks;
use crate::on_load::on_load;
use crate::os::process;

on_load!(first start);

/// Does what takes libc's locks, so that no allocation has to. Calls that come earlier are served
/// without a cache.
fn start() {
    process::pin_module();
    settings::apply();
    process::on_fork_in_child(on_fork_in_child);
    thread::init();
}

extern "C" fn on_fork_in_child() {
    HEAP.after_fork(thread::existing());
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
