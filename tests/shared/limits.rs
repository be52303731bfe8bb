//! Descriptors, mappings, memory and room on the file system.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use rustix::process::Resource;
use tensalloc::Storage;
use tensalloc::shared::{Channel, Error, Namespace, Pool, Sharing, Ticket, map_file};

use crate::support::*;

const MANY: u32 = 100_000;

fn numbered(pool: &Pool, n: u32) -> Storage {
    pool.copy_of_slice(&vec![n; 1 + n as usize % 256]).unwrap()
}

/// Checks all that `numbered` made, and what they cost this process.
fn assert_cheap(storages: &[Storage]) {
    assert_eq!(storages.len(), MANY as usize);
    for (n, storage) in (0..MANY).zip(storages) {
        assert_eq!(read(storage), n.to_ne_bytes().repeat(1 + n as usize % 256));
    }
    let held = held();
    assert!((1..=32).contains(&held.descriptors) && (1..=32).contains(&held.mappings), "{held:?}");
    assert!(held.bytes < 56 << 20, "{held:?} for 49 MiB of data");
}

#[test]
fn a_hundred_thousand_storages_cross_a_channel_in_few_segments() {
    let _scratch = Scratch::new();
    let (mut ours, mut theirs) = Channel::pair().unwrap();
    let producer = Child::fork(move || {
        set_limit(Resource::Nofile, 64);
        let pool = Pool::anonymous();
        let storages: Vec<_> = (0..MANY).map(|n| numbered(&pool, n)).collect();
        storages.iter().for_each(|storage| theirs.send(storage).unwrap());
        assert_cheap(&storages);
    });
    assert_cheap(&std::iter::from_fn(|| ours.recv().unwrap()).collect::<Vec<_>>());
    producer.join();
}

#[test]
fn a_hundred_thousand_tickets_lead_to_few_segments() {
    let scratch = Scratch::new();
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let pool = Pool::named(scratch.namespace.clone());
    let producer = Child::fork(move || {
        let storages: Vec<_> = (0..MANY).map(|n| numbered(&pool, n)).collect();
        let line = |storage| format!("{}\n", Ticket::issue(storage, MINUTE).unwrap());
        theirs.write_all(storages.iter().map(line).collect::<String>().as_bytes()).unwrap();
        assert_cheap(&storages);
    });
    let redeem = |line: String| line.parse::<Ticket>().unwrap().redeem(&scratch.namespace).unwrap();
    let storages: Vec<_> = BufReader::new(ours).lines().map(|line| redeem(line.unwrap())).collect();
    producer.join();
    assert_cheap(&storages);
    drop(storages);
    assert_eq!(scratch.entries(), 0);
}

#[test]
fn an_endless_stream_stays_at_flat_memory() {
    let _scratch = Scratch::new();
    // A gibibyte in all, in sizes that vary.
    let sizes = (0..16_384).map(|n| 1 + n * 7919 % (128 << 10));
    let assert_flat = |n: usize| {
        if n.is_multiple_of(64) {
            let held = held();
            assert!(held.descriptors <= 3 && held.bytes <= 32 << 20, "{held:?} after {n}");
        }
    };
    let (mut ours, mut theirs) = Channel::pair().unwrap();
    let sent = sizes.clone();
    // Some hundred messages in flight, whatever the machine's default.
    rustix::net::sockopt::set_socket_send_buffer_size(&theirs, 32 << 10).unwrap();
    let producer = Child::fork(move || {
        let pool = Pool::anonymous();
        for (n, len) in sent.enumerate() {
            theirs.send(&pool.zeroed(len).unwrap()).unwrap();
            assert_flat(n);
        }
    });
    let mut window = std::collections::VecDeque::new();
    for (n, len) in sizes.enumerate() {
        window.push_front(ours.recv().unwrap().unwrap());
        window.truncate(8);
        assert_eq!(window[0].len(), len);
        assert_flat(n);
    }
    producer.join();
}

#[test]
fn running_out_of_descriptors_loses_no_message() {
    let _scratch = Scratch::new();
    Child::fork(|| {
        let (mut sender, mut receiver) = Channel::pair().unwrap();
        sender.send(&Pool::anonymous().copy_of_slice(b"safe").unwrap()).unwrap();
        set_limit(Resource::Nofile, 0);
        assert_error!(receiver.recv(), Error::Io { .. });
        assert_error!(Pool::anonymous().zeroed(8), Error::Io { .. });
        set_limit(Resource::Nofile, 64);
        assert_eq!(read(&receiver.recv().unwrap().unwrap()), b"safe");
    })
    .join();
}

#[test]
fn more_than_the_machine_has_is_an_error() {
    let scratch = Scratch::new();
    for len in [usize::MAX, usize::MAX / 2, usize::MAX >> 12] {
        assert_error!(Pool::anonymous().zeroed(len), Error::NoSpace { .. });
        assert_error!(scratch.namespace.create("x", len), Error::NoSpace { .. });
    }
    assert_eq!((scratch.entries(), held()), (0, Held::default()));
}

#[test]
fn a_limit_on_file_size_is_an_error_and_not_a_signal() {
    let scratch = Scratch::new();
    Child::fork(|| {
        set_limit(Resource::Fsize, 1 << 20);
        assert_eq!(Pool::anonymous().zeroed(100).unwrap().len(), 100);
        assert_error!(Pool::anonymous().zeroed(2 << 20), Error::NoSpace { .. });
        let file = File::create_new(scratch.path.join("output")).unwrap();
        assert_error!(map_file(&file, ..2 << 20, Sharing::Shared), Error::NoSpace { .. });
    })
    .join();
}

#[test]
fn segments_and_files_work_where_no_room_can_be_set_aside() {
    let scratch = Scratch::new();
    for errno in [libc::EOPNOTSUPP, libc::ENOSYS] {
        Child::fork(|| {
            fail_fallocate(0, errno);
            let file = File::create_new(scratch.path.join(errno.to_string())).unwrap();
            for storage in [Pool::anonymous().zeroed(100), map_file(&file, ..100, Sharing::Shared)]
            {
                let storage = storage.unwrap();
                fill(&storage, 1);
                assert!(storage.len() == 100 && is_all(&storage, 1));
            }
        })
        .join();
    }
}

#[test]
fn room_is_taken_though_a_timer_interrupts_every_long_call() {
    const LEN: usize = (8 << 20) + 1;
    let scratch = Scratch::new();
    Child::fork(|| {
        // As tmpfs did until 2024, undoing the call's work at any signal.
        fail_fallocate(1 << 20, libc::EINTR);
        let file = File::create_new(scratch.path.join("output")).unwrap();
        let _storages = [
            Pool::anonymous().max_segment(0).zeroed(LEN).unwrap(),
            scratch.namespace.create("x", LEN).unwrap(),
            map_file(&file, 4096..4096 + LEN as u64, Sharing::Shared).unwrap(),
        ];
        let held = held();
        assert!(held.bytes >= 3 * LEN as u64, "{held:?}");
    })
    .join();
}

#[test]
fn a_full_tmpfs_is_an_error_and_not_sigbus() {
    let scratch = Scratch::new();
    // Simulated, which needs no privilege.
    Child::fork(|| {
        let pool = Pool::named(scratch.namespace.clone());
        let _first = pool.zeroed(50_000).unwrap();
        refuse_room();
        assert_error!(pool.zeroed(500_000), Error::NoSpace { .. });
        assert_error!(pool.zeroed(8), Error::NoSpace { .. });
        assert_error!(scratch.namespace.create("x", 8), Error::NoSpace { .. });
        let file = File::create_new(scratch.path.join("output")).unwrap();
        assert_error!(map_file(&file, ..8, Sharing::Shared), Error::NoSpace { .. });
    })
    .join();

    // Real too, where the system allows it.
    Child::fork(|| {
        if let Err(error) = mount_private_tmpfs(&scratch.path, c"size=8m") {
            return writeln!(std::io::stderr(), "simulated only: no private tmpfs: {error}")
                .unwrap();
        }
        let namespace = Namespace::at(&scratch.path);
        let pool = Pool::named(namespace.clone());
        let storages: Vec<_> = std::iter::from_fn(|| pool.zeroed(50_000).ok()).collect();
        storages.iter().for_each(|storage| fill(storage, 1));
        assert!(storages.len() * 50_000 > 7 << 20, "only {} fitted", storages.len());
        assert_error!(pool.zeroed(50_000), Error::NoSpace { asked: 50_000, available: ..53_248 });
        assert_error!(namespace.create("x", 1 << 20), Error::NoSpace { asked: 0x10_0000, .. });

        let sparse = File::create_new(scratch.path.join("sparse")).unwrap();
        sparse.set_len(1 << 20).unwrap();
        assert_error!(map_file(&sparse, .., Sharing::Shared), Error::NoSpace { .. });

        // Ten times the file system's size flows through it, by ticket.
        drop(storages);
        for _ in 0..1700 {
            let ticket = Ticket::issue(&pool.zeroed(50_000).unwrap(), MINUTE).unwrap();
            fill(&ticket.redeem(&namespace).unwrap(), 2);
        }
    })
    .join();
}

#[test]
fn chunks_that_were_refused_room_are_not_taken_to_have_it() {
    let _scratch = Scratch::new();
    Child::fork(|| {
        let pool = Pool::anonymous();
        let _first = pool.for_overwrite(200 << 10).unwrap();
        refuse_room();
        (0..2).for_each(|_| assert_error!(pool.for_overwrite(200 << 10), Error::NoSpace { .. }));
    })
    .join();
}
