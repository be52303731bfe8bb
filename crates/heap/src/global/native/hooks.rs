//! What runs without being called: the constructor and the fork handlers.

use super::preloaded::{self, Role};
use super::thread::{self, Slot, ThreadLocal};
use super::{HEAP, reclaimer, settings};
use crate::on_load::on_load;
use crate::os::{self, process};

on_load!(first start);

/// Does what takes libc's locks, so that no allocation has to. Calls that come earlier are served
/// without a cache.
fn start() {
    process::pin_module();
    let role = preloaded::connect();
    if role == Role::Alone {
        start_heap::<ThreadLocal>();
    }
    #[cfg(all(linux_back_end, target_env = "gnu", not(target_feature = "crt-static")))]
    super::guards::bind(role);
}

/// Readies this copy's own heap.
pub extern "C" fn start_heap<S: Slot>() {
    os::hooks::init(thread::without_cache::<S>);
    os::thread::init();
    settings::apply();
    process::on_fork(before_fork, in_parent::<S>, in_child::<S>);
    thread::init::<S>();
    reclaimer::allow();
}

extern "C" fn before_fork() {
    reclaimer::before_fork();
}

extern "C" fn in_parent<S: Slot>() {
    reclaimer::after_fork(thread::existing::<S>());
}

extern "C" fn in_child<S: Slot>() {
    reclaimer::allow();
    process::keeping_errno(|| HEAP.after_fork(thread::existing::<S>()));
}
