//! Holders that die by `SIGKILL`, at any point.

use std::hash::{BuildHasher, RandomState};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::Duration;

use rustix::fs::inotify;
use tensalloc::shared::{Channel, Descriptor, Error, Namespace, Pool, Ticket};

use crate::support::*;

fn pause_at_random() {
    sleep(Duration::from_micros(RandomState::new().hash_one(()) % 4000));
}

/// Leaves a segment full of ones, whose only holder was killed.
fn abandon(namespace: &Namespace, name: &str) {
    let (mut ours, mut theirs) = UnixStream::pair().unwrap();
    let child = Child::fork(move || {
        let storage = namespace.create(name, 4096).unwrap();
        fill(&storage, 1);
        theirs.write_all(&[0]).unwrap();
        sleep_until_killed()
    });
    ours.read_exact(&mut [0]).unwrap();
    child.kill();
}

#[test]
fn the_next_user_sweeps_what_killed_holders_left() {
    let scratch = Scratch::new();
    let namespace = &scratch.namespace;
    abandon(namespace, "x");
    assert_eq!(scratch.entries(), 1);
    drop(namespace.create("unrelated", 8).unwrap());
    assert_eq!(scratch.entries(), 0);

    // Too crowded to be swept at every use, which must not bring stale bytes back.
    let _crowd: Vec<_> = (0..200).map(|n| namespace.create(&n.to_string(), 1).unwrap()).collect();
    namespace.sweep().unwrap();
    abandon(namespace, "x");
    assert_error!(namespace.open("x"), Error::NotFound(_));
    abandon(namespace, "x");
    assert!(is_all(&namespace.create("x", 4096).unwrap(), 0));
    abandon(namespace, "x");
    (0..8).for_each(|_| drop(namespace.open("0").unwrap()));
    assert_eq!(scratch.entries(), 200);
}

#[test]
fn named_holders_killed_at_random_harm_nobody_and_leave_nothing() {
    let scratch = Scratch::new();
    let namespace = &scratch.namespace;
    let lapse = Duration::from_secs(1);
    let work = || {
        let pool = Pool::named(namespace.clone()).max_segment(16 << 10);
        for mark in (0..=u8::MAX).cycle() {
            let _contested = namespace.open_or_create("contested", 100).unwrap();
            assert!(is_all(&namespace.open("anchor").unwrap(), 5));
            let storage = pool.copy_of_slice(&[mark; 3000]).unwrap();
            let ticket = Ticket::issue(&storage, lapse).unwrap();
            assert!(is_all(&ticket.redeem(namespace).unwrap(), mark));
        }
    };
    let anchor = namespace.create("anchor", 4096).unwrap();
    fill(&anchor, 5);
    let mut workers = std::collections::VecDeque::from([work; 3].map(Child::fork));
    for _ in 0..300 {
        pause_at_random();
        workers.pop_front().unwrap().kill();
        workers.push_back(Child::fork(work));
    }
    workers.into_iter().for_each(Child::kill);
    sleep(lapse);
    drop((anchor, namespace.create("next-user", 8).unwrap()));
    namespace.sweep().unwrap();
    assert_eq!(scratch.entries(), 0);
}

#[test]
fn a_producer_killed_at_random_has_sent_only_whole_storages() {
    let _scratch = Scratch::new();
    let len = |n: usize| 1 + n * 7919 % 40_000;
    for _ in 0..100 {
        let (mut ours, mut theirs) = Channel::pair().unwrap();
        let producer = Child::fork(move || {
            let pool = Pool::anonymous().max_segment(128 << 10);
            for n in 0..usize::MAX {
                theirs.send(&pool.copy_of_slice(&vec![n as u8; len(n)]).unwrap()).unwrap();
            }
        });
        let first = ours.recv().unwrap();
        pause_at_random();
        producer.kill();
        let rest = std::iter::from_fn(|| ours.recv().unwrap());
        for (n, storage) in first.into_iter().chain(rest).enumerate() {
            assert!(storage.len() == len(n) && is_all(&storage, n as u8));
        }
        assert_eq!(held(), Held::default());
    }
}

#[test]
fn killing_every_holder_frees_an_anonymous_segment() {
    let _scratch = Scratch::new();
    // A watch holds no open file, and hears when the last one is closed.
    let watcher = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
    let storage = Pool::anonymous().zeroed(1 << 20).unwrap();
    let descriptor = Descriptor::of(&storage).unwrap();
    let path = format!("/proc/self/fd/{}", descriptor.fd.as_raw_fd());
    inotify::add_watch(&watcher, path, inotify::WatchFlags::DELETE_SELF).unwrap();
    let is_freed = || rustix::io::read(&watcher, &mut [0; 256]).is_ok();

    let (mut sender, receiver) = Channel::pair().unwrap();
    sender.send(&storage).unwrap();
    let holder = Child::fork(|| sleep_until_killed());
    drop((storage, descriptor, sender));
    // This one has the segment only in its socket, unread.
    let addressee = Child::fork(move || {
        let _receiver = receiver;
        sleep_until_killed()
    });
    holder.kill();
    assert!(!is_freed());
    addressee.kill();
    assert!((0..5000).any(|_| is_freed() || (sleep(Duration::from_millis(1)), false).1));
}
