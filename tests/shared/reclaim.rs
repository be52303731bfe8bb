//! A pool's memory goes with its storages, and never before them.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;

use tensalloc::Storage;
use tensalloc::shared::{Channel, Descriptor, Error, Pool, Refusal, Ticket};

use crate::support::*;

const KIB: usize = 1 << 10;

/// Three chunks or more, so that the middle of one is no neighbour's.
const BIG: usize = 200 * KIB;

/// Keeps one storage in 50 from a stream of 600 MiB, which comes to 12 MiB.
fn assert_survivors_are_cheap(pool: &Pool, mut pass: impl FnMut(Storage) -> Storage) {
    let stream = (0..1000).map(|n| pass(marked(pool, 600_000, n as u8 | 1)));
    let kept: Vec<_> = stream.step_by(50).collect();
    for (n, storage) in (0..1000).step_by(50).zip(&kept) {
        assert!(is_all(storage, n as u8 | 1));
    }
    assert!(held().bytes < 16 << 20, "{:?}", held());
}

#[test]
fn an_occasional_survivor_keeps_little_more_than_itself() {
    let scratch = Scratch::new();
    let (mut sender, mut receiver) = Channel::pair().unwrap();
    assert_survivors_are_cheap(&Pool::anonymous(), move |storage| {
        sender.send(&storage).unwrap();
        drop(storage);
        receiver.recv().unwrap().unwrap()
    });
    assert_survivors_are_cheap(&Pool::named(scratch.namespace.clone()), |storage| {
        let ticket = Ticket::issue(&storage, MINUTE).unwrap();
        drop(storage);
        ticket.redeem(&scratch.namespace).unwrap()
    });
}

#[test]
fn storages_and_views_keep_their_bytes_while_neighbours_go_in_any_order() {
    let _scratch = Scratch::new();
    let (mut ours, mut theirs) = Channel::pair().unwrap();
    let consumer = Child::fork(move || {
        let mut random = fastrand::Rng::with_seed(0);
        let mut kept = Vec::new();
        for _ in 0..6000 {
            let storage = theirs.recv().unwrap().unwrap();
            let mark = read(&storage)[0];
            assert_ne!(mark, 0);
            kept.push((storage, mark));
            if kept.len() > 40 {
                let (storage, mark) = kept.swap_remove(random.usize(..40));
                assert!(is_all(&storage, mark));
            }
        }
    });
    let pool = Pool::anonymous().max_segment(4 << 20);
    let sender = std::sync::Mutex::new(&mut ours);
    let produce = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut kept = VecDeque::new();
        for _ in 0..2000 {
            let longest = 1 << random.u32(..18);
            let (len, mark) = (random.usize(1..=longest), random.u8(1..));
            let storage = marked(&pool, len, mark);
            let view = storage.view(random.usize(..len)..).unwrap();
            sender.lock().unwrap().send(&view).unwrap();
            kept.push_front((storage, mark));
            for (storage, mark) in kept.split_off(random.usize(..=kept.len())) {
                assert!(is_all(&storage, mark));
            }
        }
    };
    thread::scope(|scope| (1..=3).for_each(|seed| _ = scope.spawn(move || produce(seed))));
    consumer.join();
    pool.trim();
    assert_eq!(held(), Held::default());
}

#[test]
fn a_storage_that_a_fork_copied_outlasts_either_side() {
    let _scratch = Scratch::new();
    let pool = Pool::anonymous();
    let mut storages = [1, 2].map(|mark| Some(marked(&pool, BIG, mark)));
    let (mut ours, mut theirs) = UnixStream::pair().unwrap();
    let child = Child::fork(|| {
        storages[0] = None;
        theirs.read_exact(&mut [0]).unwrap();
        assert!(is_all(storages[1].as_ref().unwrap(), 2));
    });
    storages[1] = None;
    ours.write_all(&[0]).unwrap();
    child.join();
    assert!(is_all(storages[0].as_ref().unwrap(), 1));

    // Later storages are freed as usual, on both sides.
    let churn = || {
        (0..40).for_each(|_| drop(marked(&pool, BIG, 3)));
        assert!(held().bytes < 2 << 20, "{:?}", held());
    };
    churn();
    Child::fork(churn).join();
}

#[test]
fn a_descriptor_keeps_its_bytes_however_often_it_is_opened() {
    let _scratch = Scratch::new();
    let descriptor = Descriptor::of(&marked(&Pool::anonymous(), BIG, 1)).unwrap();
    (0..3).for_each(|_| assert!(is_all(&descriptor.open().unwrap(), 1)));
}

#[test]
fn a_failed_send_keeps_nothing() {
    let _scratch = Scratch::new();
    let (pool, (mut sender, _)) = (Pool::anonymous(), Channel::pair().unwrap());
    for _ in 0..40 {
        assert_error!(sender.send(&marked(&pool, BIG, 1)), Error::Io { .. });
    }
    assert!(held().bytes < 512 << 10, "{:?}", held());
}

#[test]
fn a_ticket_that_is_delivered_twice_harms_no_other() {
    let scratch = Scratch::new();
    let namespace = &scratch.namespace;
    let pool = Pool::named(namespace.clone());
    let issue = |storage: &Storage| Ticket::issue(storage, MINUTE).unwrap();
    let (alone, shared) = (issue(&marked(&pool, BIG, 1)), marked(&pool, BIG, 2));
    let (first, second) = (issue(&shared), issue(&shared));
    drop((pool, shared));

    (0..3).for_each(|_| assert!(is_all(&first.redeem(namespace).unwrap(), 2)));
    assert!(is_all(&alone.redeem(namespace).unwrap(), 1));
    // An error, and not the zeros that are now there.
    let before = held().bytes;
    assert_error!(alone.redeem(namespace), Error::Refused(Refusal::Released));
    assert_eq!(held().bytes, before, "the refusal filled freed chunks");
    assert!(is_all(&second.redeem(namespace).unwrap(), 2));
}

#[test]
fn a_pool_and_its_storages_survive_their_segment_being_cut_short() {
    let scratch = Scratch::new();
    let pool = Pool::named(scratch.namespace.clone());
    let storage = pool.zeroed(100).unwrap();
    let path = scratch.path.read_dir().unwrap().next().unwrap().unwrap();
    File::create(path.path()).unwrap();
    assert!(is_all(&pool.copy_of_slice(&[7u8; 100]).unwrap(), 7));
    drop(storage);
}

#[test]
fn a_pools_spare_chunks_go_when_it_is_dropped_and_not_when_a_childs_copy_is() {
    let _scratch = Scratch::new();
    let mut pool = Some(Pool::anonymous());
    let [kept, spare] = [1, 2].map(|mark| marked(pool.as_ref().unwrap(), BIG, mark));
    drop(spare);
    let before = held().bytes;
    Child::fork(|| drop(pool.take())).join();
    assert_eq!(held().bytes, before);
    drop(pool);
    assert!(held().bytes < before - 100 * KIB as u64 && is_all(&kept, 1));
}

#[test]
fn a_receiver_keeps_a_segment_only_while_its_pool_may_send_more() {
    let _scratch = Scratch::new();
    let (mut sender, mut receiver) = Channel::pair().unwrap();
    for is_held in [true, false] {
        let pool = Pool::anonymous();
        sender.send(&marked(&pool, BIG, 1)).unwrap();
        let storage = receiver.recv().unwrap().filter(|_| is_held);
        // A channel keeps the segment of its last storage, so this takes that one's place.
        let other = Pool::anonymous();
        sender.send(&marked(&other, 1, 1)).unwrap();
        let _last = receiver.recv().unwrap();
        let both = held().mappings;
        drop(pool);
        match storage {
            Some(storage) => drop(storage),
            None => tensalloc::internal::shared::sweep(),
        }
        assert!(held().mappings < both, "{:?}", held());
    }
}
