//! Records are never unmapped, so those that fall out of use must serve again.

use std::collections::HashSet;
use std::ptr;

use crate::model::caller::Caller;
use crate::model::fake::{Machine, name_thread};
use crate::support::{bytes, heap_on};

#[test]
fn the_caches_of_threads_that_die_without_a_word_serve_later_ones() {
    let heap = heap_on(Machine::default());
    let mut caches = HashSet::new();
    for name in 1..=200 {
        name_thread(name);
        caches.insert(ptr::from_ref(heap.acquire_cache().unwrap().cache()));
        heap.os().state().dead_threads.insert(name);
    }
    assert_eq!(caches.len(), 1);
}

#[test]
fn the_descriptors_of_one_class_serve_the_next() {
    let heap = heap_on(Machine::default());
    let (caller, tables) = (Caller::uncached(&heap), || heap.os().state().metadata.len());
    // Each block is a span, or a good part of one.
    let cycle = |size| caller.free_all(caller.take(8000, bytes(size)));
    cycle(16 << 10);
    let first = tables();
    [14, 12, 10, 8].into_iter().for_each(|kib| cycle(kib << 10));
    assert!(tables() <= first + 1, "{} tables, from {first}", tables());
}
