//! A pool's memory is used again as soon as no process holds it, and never before.

use std::collections::{HashSet, VecDeque};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::process::Resource;
use tensalloc::Storage;
use tensalloc::shared::{Channel, Error, Pool, Refusal, Ticket};

use crate::support::*;

const MIB: usize = 1 << 20;

fn faults() -> i64 {
    // SAFETY: `rusage` is plain integers, which the call fills in.
    unsafe {
        let mut usage: libc::rusage = core::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_minflt
    }
}

/// Fails unless a hundred calls take next to no page fault, once as many have warmed up.
fn assert_warm(mut step: impl FnMut()) {
    (0..100).for_each(|_| step());
    let before = faults();
    (0..100).for_each(|_| step());
    assert!(faults() - before < 50, "{} faults", faults() - before);
}

fn touch(storage: &Storage) {
    assert!(read(storage).iter().step_by(4096).all(|&byte| byte == 1));
}

#[test]
fn a_stream_takes_no_page_fault_on_either_side() {
    let scratch = Scratch::new();
    let sizes = [2 * MIB, 100, 50_000];
    let (mut ours, mut theirs) = Channel::pair().unwrap();
    let consumer = Child::fork(move || {
        assert_warm(|| {
            sizes.iter().for_each(|_| touch(&theirs.recv().unwrap().unwrap()));
            theirs.socket().write_all(&[0]).unwrap();
        });
    });
    let pool = Pool::anonymous();
    assert_warm(|| {
        sizes.iter().for_each(|&len| ours.send(&marked(&pool, len, 1)).unwrap());
        ours.socket().read_exact(&mut [0]).unwrap();
    });
    consumer.join();

    let (mut ours, mut theirs) = UnixStream::pair().unwrap();
    let consumer = Child::fork(|| {
        assert_warm(|| {
            let mut text = [0; 200];
            theirs.read_exact(&mut text).unwrap();
            let ticket: Ticket = str::from_utf8(&text).unwrap().parse().unwrap();
            touch(&ticket.redeem(&scratch.namespace).unwrap());
            theirs.write_all(&[0]).unwrap();
        });
    });
    let pool = Pool::named(scratch.namespace.clone());
    assert_warm(|| {
        let ticket = Ticket::issue(&marked(&pool, MIB, 1), MINUTE).unwrap();
        write!(ours, "{:200}", ticket.to_string()).unwrap();
        ours.read_exact(&mut [0]).unwrap();
    });
    consumer.join();
}

#[test]
fn what_is_reused_is_zeroed_and_what_is_held_is_not_reused() {
    let _scratch = Scratch::new();
    let (pool, mut random) = (Pool::anonymous(), fastrand::Rng::with_seed(1));
    let mut live: Vec<(Storage, u8)> = Vec::new();
    for step in 0..4000 {
        let longest = 1 << random.u32(..21);
        let storage = pool.zeroed(random.usize(1..=longest)).unwrap();
        assert!(is_all(&storage, 0) && storage.as_ptr().addr().is_multiple_of(64));
        let mark = random.u8(1..);
        fill(&storage, mark);
        live.push((storage, mark));
        while live.len() > random.usize(..200) {
            let (storage, mark) = live.swap_remove(random.usize(..live.len()));
            assert!(is_all(&storage, mark));
        }
        if step % 500 == 0 {
            pool.trim();
        }
    }
}

#[test]
fn sizes_that_vary_or_grow_take_little_more_than_is_in_use() {
    let _scratch = Scratch::new();
    let mut random = fastrand::Rng::with_seed(2);
    let varying: Vec<_> = (0..400).map(|_| random.usize(MIB..4 * MIB)).collect();
    for sizes in [varying, (0..400).map(|step| MIB + step * 7800).collect()] {
        let (pool, mut window) = (Pool::anonymous(), VecDeque::new());
        for len in sizes {
            window.truncate(3);
            window.push_front(pool.for_overwrite(len).unwrap());
            assert!(held().bytes < 21 << 20, "{:?} for at most 16 MiB", held());
        }
    }
}

#[test]
fn a_ticket_that_comes_again_after_its_bytes_were_reused_is_refused() {
    let scratch = Scratch::new();
    let pool = Pool::named(scratch.namespace.clone());
    let ticket = Ticket::issue(&marked(&pool, MIB, 1), MINUTE).unwrap();
    let address = ticket.redeem(&scratch.namespace).unwrap().as_ptr();
    let next = marked(&pool, MIB, 2);
    assert_eq!(next.as_ptr(), address);
    assert_error!(ticket.redeem(&scratch.namespace), Error::Refused(Refusal::Released));
    drop(next);
    assert!(is_reused(&pool, address, MIB));
}

#[test]
fn what_a_fork_copied_is_reused_once_both_sides_have_let_go() {
    let _scratch = Scratch::new();
    let pool = Pool::anonymous();
    let mut storage = Some(marked(&pool, MIB, 1));
    let address = storage.as_ref().unwrap().as_ptr();
    let (mut ours, mut theirs) = UnixStream::pair().unwrap();
    let _child = Child::fork(|| {
        theirs.read_exact(&mut [0]).unwrap();
        assert!(is_all(&storage.take().unwrap(), 1));
        theirs.write_all(&[0]).unwrap();
        sleep_until_killed()
    });
    drop(storage);
    let other = marked(&pool, MIB, 2);
    assert_ne!(other.as_ptr(), address);
    ours.write_all(&[0]).unwrap();
    ours.read_exact(&mut [0]).unwrap();
    assert!(is_reused(&pool, address, MIB));
}

#[test]
fn a_child_that_drops_one_inherited_storage_keeps_the_others() {
    let _scratch = Scratch::new();
    let pool = Pool::anonymous();
    let mut storages = vec![marked(&pool, MIB, 1), marked(&pool, MIB, 2)];
    let (mut ours, mut theirs) = UnixStream::pair().unwrap();
    let child = Child::fork(|| {
        storages.pop();
        theirs.write_all(&[0]).unwrap();
        theirs.read_exact(&mut [0]).unwrap();
        assert!(is_all(&storages[0], 1));
    });
    ours.read_exact(&mut [0]).unwrap();
    drop(storages);
    pool.trim();
    let _later = [3, 4].map(|mark| marked(&pool, MIB, mark));
    ours.write_all(&[0]).unwrap();
    child.join();
}

#[test]
fn what_a_killed_holder_had_is_reused() {
    let _scratch = Scratch::new();
    let (pool, mut addresses) = (Pool::anonymous(), HashSet::new());
    // More of them than there are ledgers.
    for _ in 0..300 {
        let (mut ours, mut theirs) = Channel::pair().unwrap();
        let inherited = marked(&pool, MIB / 4, 1);
        let child = Child::fork(move || {
            let _received = theirs.recv().unwrap();
            theirs.socket().write_all(&[0]).unwrap();
            sleep_until_killed()
        });
        let sent = marked(&pool, MIB / 4, 2);
        ours.send(&sent).unwrap();
        ours.socket().read_exact(&mut [0]).unwrap();
        addresses.extend([inherited.as_ptr(), sent.as_ptr()]);
        child.kill();
    }
    assert_eq!(addresses.len(), 2);
}

#[test]
fn a_holder_that_can_open_no_ledger_is_still_counted() {
    let _scratch = Scratch::new();
    Child::fork(|| {
        let (pool, (mut sender, mut receiver)) = (Pool::anonymous(), Channel::pair().unwrap());
        sender.send(&marked(&pool, MIB, 1)).unwrap();
        receiver.recv().unwrap();
        // The lease is then no longer this process's alone.
        Child::fork(|| ()).join();
        set_limit(Resource::Nofile, 0);
        sender.send(&marked(&pool, MIB, 2)).unwrap();
        let received = receiver.recv().unwrap().unwrap();
        let address = received.as_ptr();
        assert!(!is_reused(&pool, address, MIB) && is_all(&received, 2));
        let mut received = Some(received);
        Child::fork(|| drop(received.take())).join();
        assert!(!is_reused(&pool, address, MIB), "a child's copy took off its parent's count");
        // Nor can this side tell whether that child is gone, so only a later storage comes back.
        sender.send(&marked(&pool, MIB, 3)).unwrap();
        let address = receiver.recv().unwrap().unwrap().as_ptr();
        assert!(is_reused(&pool, address, MIB));
    })
    .join();
}

#[test]
fn unused_memory_goes_back_with_no_call_and_then_the_thread_ends() {
    let _scratch = Scratch::new();
    Child::fork(|| {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        tensalloc::set_decay_time(Duration::from_millis(200));
        let pool = Pool::anonymous();
        drop(pool.zeroed(100));
        assert_eq!(threads(), 1);

        let mut storages: Vec<_> = (0..8).map(|_| marked(&pool, 4 * MIB, 1)).collect();
        let kept = storages.swap_remove(3);
        drop(storages);
        eventually(|| held().bytes < 5 << 20);
        assert!(is_all(&kept, 1));
        drop(kept);
        eventually(|| held() == Held::default() && threads() == 1);

        tensalloc::set_reclaim(false);
        drop(marked(&pool, 4 * MIB, 1));
        assert_eq!((threads(), pool.trim(), held()), (1, 4 * MIB, Held::default()));
    })
    .join();
}

#[test]
fn a_killed_producer_leaves_its_consumer_only_what_that_holds() {
    let _scratch = Scratch::new();
    let (mut ours, mut theirs) = Channel::pair().unwrap();
    let producer = Child::fork(move || {
        let pool = Pool::anonymous();
        let storages: Vec<_> = (0..8).map(|_| marked(&pool, 4 * MIB, 1)).collect();
        theirs.send(&storages[2]).unwrap();
        sleep_until_killed()
    });
    let kept = ours.recv().unwrap().unwrap();
    assert!(held().bytes > 32 << 20);
    producer.kill();
    eventually(|| held().bytes < 5 << 20);
    assert!(is_all(&kept, 1));
}

#[test]
fn a_consumer_lets_go_of_a_segment_in_which_nothing_comes() {
    let _scratch = Scratch::new();
    Child::fork(|| {
        let (mut ours, mut theirs) = Channel::pair().unwrap();
        let _producer = Child::fork(move || {
            tensalloc::set_reclaim(false);
            // A channel keeps the segment of its last storage, so the second takes the first one's place.
            let pools = [16 * MIB, 1].map(|len| (Pool::anonymous(), len));
            pools.iter().for_each(|(pool, len)| theirs.send(&marked(pool, *len, 1)).unwrap());
            sleep_until_killed()
        });
        tensalloc::set_decay_time(Duration::from_millis(200));
        (0..2).for_each(|_| drop(ours.recv().unwrap()));
        eventually(|| held().bytes < 4 << 20);
    })
    .join();
}

#[test]
fn a_daemon_that_closes_its_descriptors_keeps_its_bytes_and_harms_no_other_file() {
    let scratch = Scratch::new();
    let pool = Pool::anonymous();
    let mut storages = vec![marked(&pool, MIB, 7), marked(&pool, MIB, 8)];
    let (closed, reused) = (scratch.path.join("closed"), scratch.path.join("reused"));
    let daemon = Child::fork(|| {
        let own = scratch.path.join("own");
        std::fs::write(&own, vec![5; 20 * MIB]).unwrap();
        let own = std::fs::File::options().read(true).write(true).open(own).unwrap();
        // SAFETY: every inherited descriptor now leads to that file, and the test uses none of them.
        (3..64).for_each(|fd| _ = unsafe { libc::dup2(own.as_raw_fd(), fd) });
        storages.pop();
        std::fs::write(&closed, "").unwrap();
        eventually(|| reused.exists());
        assert!(is_all(&storages.remove(0), 7));
        Pool::anonymous().zeroed(MIB).unwrap();
        pool.trim();
        assert!(std::fs::read(scratch.path.join("own")).unwrap() == vec![5; 20 * MIB]);
    });
    eventually(|| closed.exists());
    drop(storages);
    let _later = [9, 10].map(|mark| marked(&pool, MIB, mark));
    std::fs::write(&reused, "").unwrap();
    daemon.join();
}

#[test]
fn a_limit_on_addresses_keeps_segments_near_the_size_of_their_storages() {
    let _scratch = Scratch::new();
    Child::fork(|| {
        let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
        let used =
            pages.split(' ').next().unwrap().parse::<usize>().unwrap() * rustix::param::page_size();
        tensalloc::set_reclaim(false);
        set_limit(Resource::As, (used + 400 * MIB) as u64);
        let pools = [(); 8].map(|()| Pool::anonymous());
        let _storages = pools.each_ref().map(|pool| pool.for_overwrite(16 * MIB).unwrap());
        assert!(Vec::<u8>::new().try_reserve_exact(100 * MIB).is_ok());
    })
    .join();
}
