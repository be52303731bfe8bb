//! A stream's cache of device blocks, their directory, and its flags, under loom. Queued work is
//! invisible to it, so each holder writes a cell instead, and loom reports any two unordered writes.

#![cfg(tensalloc_loom)]

use loom::cell::{Cell, UnsafeCell};
use loom::sync::atomic::AtomicUsize;
use loom::sync::atomic::Ordering::{Relaxed, Release};
use tensalloc::internal::bound_stale_reads;
use tensalloc::internal::cuda::{
    BlockId, Cache, CaptureGate, Directory, Drain, Headers, Latch, TimelineId, is_retired,
};
use tensalloc_loom::{explore, race};

const SMALL: usize = 512;
const LARGE: usize = 64 << 20;
const BLOCKS: u32 = 3;

struct Stream {
    cache: Cache,
    headers: Headers,
    work: [UnsafeCell<()>; BLOCKS as usize],
}

fn model(preemptions: usize, body: impl Fn(&Stream) + Send + Sync + 'static) {
    explore(preemptions, move || {
        bound_stale_reads(2);
        let work = [(); BLOCKS as usize].map(UnsafeCell::new);
        let stream = Stream { cache: Cache::default(), headers: Headers::default(), work };
        // Loom cannot see the order in which a page of headers is published, so it is made here.
        stream.headers.issue(id(1), 0, 0, TimelineId::DONE);
        body(&stream);
    });
}

fn id(number: u32) -> BlockId {
    BlockId::new(number).unwrap()
}

fn address(number: u32, size: usize) -> u64 {
    (u64::from(number) << 32) + size as u64
}

impl Stream {
    /// Makes a block as the pool would under its lock, uses it and frees it.
    fn give(&self, number: u32, size: usize) {
        self.headers.issue(id(number), address(number, size), size, TimelineId(3));
        self.hold(id(number));
        self.push(number);
    }

    fn push(&self, number: u32) {
        self.cache.push(&self.headers, id(number), self.headers.get(id(number)));
    }

    fn hold(&self, block: BlockId) -> u32 {
        let (number, header) = (BlockId::number(Some(block)), self.headers.get(block));
        assert_eq!(header.address(), address(number, header.size()));
        self.work[number as usize - 1].with_mut(|_| number)
    }

    fn pop(&self, size: usize) -> Option<u32> {
        let (block, _) = self.cache.pop(&self.headers, size, None)?;
        assert_eq!(self.headers.get(block).size(), size);
        Some(self.hold(block))
    }

    fn drain(&self) -> Vec<u32> {
        let mut drained = Vec::new();
        self.cache.drain(&self.headers, Drain::All, |block| drained.push(self.hold(block)));
        drained
    }

    /// Each of the first `count` blocks is in `held` or in the cache, once.
    fn assert_accounts_for(&self, count: u32, held: impl IntoIterator<Item = u32>) {
        let bytes = self.cache.bytes(&self.headers);
        let mut all = self.drain();
        assert_eq!(bytes, all.iter().map(|&number| self.headers.get(id(number)).size()).sum());
        all.extend(held);
        all.sort_unstable();
        assert_eq!(all, Vec::from_iter(1..=count));
    }
}

#[test]
fn a_pop_sees_the_header_and_the_work_of_the_push() {
    model(3, |stream| {
        let ((), popped) = race(|| stream.give(1, SMALL), || stream.pop(SMALL));
        stream.assert_accounts_for(1, popped);
    });
}

#[test]
fn two_pops_never_get_one_block() {
    model(3, |stream| {
        (1..=2).for_each(|number| stream.give(number, SMALL));
        let (first, second) = race(|| stream.pop(SMALL), || stream.pop(SMALL));
        stream.assert_accounts_for(2, [first.unwrap(), second.unwrap()]);
    });
}

#[test]
fn two_pushes_keep_both_blocks_and_their_bytes() {
    model(3, |stream| {
        race(|| stream.give(1, SMALL), || stream.give(2, 2 * SMALL));
        stream.assert_accounts_for(2, []);
    });
}

#[test]
fn a_block_is_handed_over_from_beneath_another_threads_push() {
    model(2, |stream| {
        let push_and_pop = || {
            stream.give(2, SMALL);
            [stream.pop(SMALL), stream.pop(SMALL)]
        };
        let ((), popped) = race(|| stream.give(1, SMALL), push_and_pop);
        stream.assert_accounts_for(2, popped.into_iter().flatten());
    });
}

#[test]
fn a_top_that_leaves_and_comes_back_fails_a_stale_pop() {
    model(2, |stream| {
        (1..=3).for_each(|number| stream.give(number, SMALL));
        let keep_the_second = || {
            let (top, second) = (stream.pop(SMALL).unwrap(), stream.pop(SMALL));
            stream.push(top);
            second
        };
        let (first, second) = race(|| stream.pop(SMALL), keep_the_second);
        stream.assert_accounts_for(3, first.into_iter().chain(second));
    });
}

#[test]
fn a_number_that_comes_back_with_another_size_is_not_taken_for_the_old_one() {
    model(3, |stream| {
        stream.give(1, SMALL);
        let reissue = || stream.drain().into_iter().for_each(|it| stream.give(it, 2 * SMALL));
        let (popped, ()) = race(|| stream.pop(SMALL), reissue);
        stream.assert_accounts_for(1, popped);
    });
}

#[test]
fn a_drain_takes_each_earlier_block_that_no_pop_does() {
    model(2, |stream| {
        (1..=2).for_each(|number| stream.give(number, SMALL));
        let pop_and_push = || {
            let popped = stream.pop(SMALL);
            stream.give(3, SMALL);
            popped
        };
        let (mut held, popped) = race(|| stream.drain(), pop_and_push);
        held.extend(popped);
        assert!(held.contains(&1) && held.contains(&2));
        stream.assert_accounts_for(3, held);
    });
}

#[test]
fn a_block_that_a_drain_of_large_ones_misses_is_not_lost() {
    model(3, |stream| {
        stream.give(1, SMALL);
        stream.give(2, LARGE);
        let mut held = Vec::new();
        let drain =
            || stream.cache.drain(&stream.headers, Drain::Large, |it| held.push(stream.hold(it)));
        race(drain, || stream.give(3, LARGE));
        assert!(held.contains(&2) && !held.contains(&1));
        stream.assert_accounts_for(3, held);
    });
}

fn find(directory: &Directory, headers: &Headers, address: u64) -> Option<BlockId> {
    directory.find(headers, address).map(|(block, _)| block)
}

/// Block 1 once had the address that block 2 has now, so a stale header would be taken for block 2's.
#[test]
fn a_search_of_the_directory_sees_the_header_of_a_block_that_it_passes() {
    model(3, |Stream { headers, .. }| {
        let directory = Directory::default();
        headers.issue(id(1), 512, SMALL, TimelineId(3));
        let reuse = || {
            headers.issue(id(1), 1024, SMALL, TimelineId(3));
            directory.insert(1024, id(1));
        };
        let ((), found) = race(reuse, || find(&directory, headers, 512));
        assert_eq!((found, find(&directory, headers, 1024)), (None, Some(id(1))));
    });
}

#[test]
fn a_search_finds_its_block_while_another_leaves_and_returns_at_a_new_address() {
    model(3, |Stream { headers, .. }| {
        let directory = Directory::default();
        let enter = |number, address| {
            headers.issue(id(number), address, SMALL, TimelineId(3));
            directory.insert(address, id(number));
        };
        (1..=3).for_each(|number| enter(number, address(number, SMALL)));
        let reuse = || {
            directory.remove(address(1, SMALL), id(1));
            enter(1, 512);
        };
        let search = || [2, 3].map(|number| find(&directory, headers, address(number, SMALL)));
        assert_eq!(race(reuse, search).1, [Some(id(2)), Some(id(3))]);
        assert_eq!(find(&directory, headers, address(1, SMALL)), None);
    });
}

#[test]
fn of_two_frees_of_one_pointer_only_one_gets_the_block() {
    model(3, |Stream { headers, .. }| {
        let header = headers.issue(id(1), 512, SMALL, TimelineId(3));
        header.set_requested(100);
        let (first, second) = race(|| header.take_requested(), || header.take_requested());
        assert_eq!((first.min(second), first.max(second)), (0, 100));
    });
}

#[test]
fn whoever_sees_a_stream_abandoned_or_a_graph_over_finds_every_block_that_it_freed() {
    model(3, |stream| {
        let over = Latch::default();
        let free_and_end = || {
            stream.give(1, SMALL);
            over.set();
        };
        race(free_and_end, || assert!(!over.is_set() || !stream.cache.seems_empty()));
    });
}

/// A cell stands for the driver's own record of whether the stream is capturing.
#[test]
fn work_that_finds_no_capture_at_the_gate_is_not_captured() {
    explore(3, || {
        let (gate, is_captured) = (CaptureGate::default(), Cell::new(false));
        let capture = || {
            let admission = gate.admit();
            admission.begin();
            is_captured.set(true);
            drop(admission);
            is_captured.set(false);
            gate.end();
        };
        let copy = || {
            let _held = gate.hold_off();
            assert!(gate.is_capturing() || !is_captured.get());
        };
        race(capture, || race(copy, copy));
    });
}

/// The counts are changed and read with the orderings of the standard `Arc`. Loom's own orders more.
#[test]
fn whoever_finds_a_stream_retired_sees_the_work_of_its_last_handle_and_of_cudarc() {
    explore(3, || {
        let (handles, loans, queued) = (AtomicUsize::new(1), AtomicUsize::new(0), Cell::new(0));
        let lend_and_drop = || {
            queued.set(1);
            loans.fetch_add(1, Relaxed);
            handles.fetch_sub(1, Release);
            queued.set(2);
            loans.fetch_sub(1, Release);
        };
        let ask = || is_retired(|| handles.load(Relaxed) > 0, || loans.load(Relaxed) > 0);
        race(lend_and_drop, || assert!(!ask() || queued.get() == 2));
        assert!(ask());
    });
}
