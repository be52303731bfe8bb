//! What runs without being called: the constructor and the fork handler.

use super::thread::{self, Slot, ThreadLocal};
use super::{HEAP, preloaded, reclaimer, settings};
use crate::on_load::on_load;
use crate::os::process;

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
    reclaimer::allow();
}

extern "C" fn on_fork_in_child<S: Slot>() {
    reclaimer::allow();
    process::keeping_errno(|| HEAP.after_fork(thread::existing::<S>()));
}
