//! The life of a name.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tensalloc::shared::{Descriptor, Error, Pool, Refusal, Ticket};

use crate::support::*;

#[test]
fn a_name_lasts_until_its_last_holder_lets_go() {
    let scratch = Scratch::new();
    let (mut ours, mut theirs) = UnixStream::pair().unwrap();
    let namespace = &scratch.namespace;
    let child = Child::fork(move || {
        theirs.read_exact(&mut [0]).unwrap();
        let storage = namespace.open("model").unwrap();
        theirs.write_all(&[0]).unwrap();
        theirs.read_exact(&mut [0]).unwrap();
        assert!(storage.len() == 5000 && is_all(&storage, 7));
    });
    let storage = namespace.create("model", 5000).unwrap();
    assert_error!(namespace.create("model", 1), Error::AlreadyExists(_));
    ours.write_all(&[0]).unwrap();
    ours.read_exact(&mut [0]).unwrap();
    fill(&storage, 7);
    drop(storage);
    assert!(is_all(&namespace.open("model").unwrap(), 7));
    ours.write_all(&[0]).unwrap();
    child.join();
    assert_eq!(scratch.entries(), 0);
    assert_error!(namespace.open("model"), Error::NotFound(_));
}

#[test]
fn a_forked_child_is_a_holder_whichever_side_lets_go_first() {
    let scratch = Scratch::new();
    let mut storage = Some(scratch.namespace.create("x", 8).unwrap());
    Child::fork(|| storage = None).join();
    assert_eq!(scratch.entries(), 1);

    let (mut ours, mut theirs) = UnixStream::pair().unwrap();
    let child = Child::fork(move || {
        theirs.read_exact(&mut [0]).unwrap();
        drop(storage);
    });
    assert_eq!((scratch.namespace.sweep().unwrap(), scratch.entries()), (0, 1));
    ours.write_all(&[0]).unwrap();
    child.join();
    assert_eq!(scratch.entries(), 0);
}

#[test]
fn each_ticket_keeps_the_segment_until_it_is_redeemed() {
    let scratch = Scratch::new();
    let pool = Pool::named(scratch.namespace.clone());
    let contents = [&b""[..], b"first", b"second"];
    let issue =
        |bytes| Ticket::issue(&pool.copy_of_slice(bytes).unwrap(), MINUTE).unwrap().to_string();
    let tickets = contents.map(issue);
    drop(pool);
    assert_eq!(held(), Held::default());
    for (text, bytes) in tickets.iter().zip(contents) {
        assert_eq!((scratch.namespace.sweep().unwrap(), scratch.entries()), (0, 1));
        Child::fork(|| {
            let storage = text.parse::<Ticket>().unwrap().redeem(&scratch.namespace).unwrap();
            assert_eq!(read(&storage), bytes);
        })
        .join();
    }
    assert_eq!(scratch.entries(), 0);
}

#[test]
fn a_lost_ticket_lapses() {
    let scratch = Scratch::new();
    let namespace = &scratch.namespace;
    let issue = |name, lapse| Ticket::issue(&namespace.create(name, 8).unwrap(), lapse).unwrap();
    let short = Duration::from_millis(100);
    let held = namespace.create("held", 8).unwrap();
    let late = Ticket::issue(&held, short).unwrap();
    let (lost, live) = (issue("lost", short), issue("live", MINUTE));
    std::thread::sleep(short);

    assert_eq!(namespace.sweep().unwrap(), 1);
    let _same_name = namespace.create("lost", 8).unwrap();
    assert_error!(lost.redeem(namespace), Error::NotFound(_));
    assert_eq!(live.redeem(namespace).unwrap().len(), 8);
    assert_eq!(late.redeem(namespace).unwrap().as_ptr(), held.as_ptr());
    assert_error!(Ticket::issue(&held, Duration::MAX), Error::LapseTooLong(_));
}

#[test]
fn the_holder_of_an_unlinked_segment_spares_its_successor() {
    let scratch = Scratch::new();
    let old = scratch.namespace.create("x", 8).unwrap();
    scratch.namespace.unlink("x").unwrap();
    let new = scratch.namespace.create("x", 16).unwrap();
    fill(&old, 1);
    assert_error!(Ticket::issue(&old, MINUTE), Error::Unnamed);
    drop(old);
    assert!(is_all(&new, 0) && scratch.namespace.open("x").unwrap().len() == 16);
}

#[test]
fn of_those_who_unlink_a_name_at_once_one_removes_it() {
    let scratch = Scratch::new();
    let namespace = &scratch.namespace;
    let start = std::sync::Barrier::new(3);
    let unlink = || {
        start.wait();
        match namespace.unlink("x") {
            Err(Error::NotFound(_)) => 0,
            result => result.map(|()| 1).unwrap(),
        }
    };
    for _ in 0..2000 {
        let _held = namespace.create("x", 8).unwrap();
        let removed: u32 = std::thread::scope(|scope| {
            let threads = [unlink; 3].map(|unlink| scope.spawn(unlink));
            threads.into_iter().map(|it| it.join().unwrap()).sum()
        });
        assert_eq!(removed, 1);
    }
}

#[test]
fn a_held_name_always_leads_to_the_holders_segment() {
    let scratch = Scratch::new();
    let race = || {
        for _ in 0..2000 {
            let storage = scratch.namespace.open_or_create("x", 8).unwrap();
            assert_eq!(scratch.namespace.open("x").unwrap().as_ptr(), storage.as_ptr());
        }
    };
    [race; 4].map(Child::fork).into_iter().for_each(Child::join);
    assert_eq!(scratch.entries(), 0);
}

#[test]
fn a_stopped_sweeper_is_an_error_and_not_a_hang() {
    let scratch = Scratch::new();
    let ticket = Ticket::issue(&scratch.namespace.create("x", 8).unwrap(), MINUTE).unwrap();
    let sweeper = fs::File::open(scratch.file("x")).unwrap();
    rustix::fs::flock(&sweeper, rustix::fs::FlockOperation::LockExclusive).unwrap();
    assert_error!(ticket.redeem(&scratch.namespace), Error::Busy(_));
    drop(sweeper);
    assert_eq!(ticket.redeem(&scratch.namespace).unwrap().len(), 8);
}

#[test]
fn segments_are_private_unless_a_mode_says_otherwise() {
    let scratch = Scratch::new();
    let group = scratch.namespace.clone().mode(0o660);
    let _held = (scratch.namespace.create("mine", 8).unwrap(), group.create("ours", 8).unwrap());
    let anonymous = Descriptor::of(&Pool::anonymous().zeroed(8).unwrap()).unwrap();
    let mode = |file: fs::File| file.metadata().unwrap().permissions().mode() & 0o7777;
    let [mine, ours] = ["mine", "ours"].map(|name| fs::File::open(scratch.file(name)).unwrap());
    assert_eq!([mine, ours, anonymous.fd.into()].map(mode), [0o600, 0o660, 0o600]);

    // Only root can give a file away.
    if std::os::unix::fs::chown(scratch.file("ours"), Some(54321), None).is_ok() {
        let result = scratch.namespace.open("ours");
        assert_error!(result, Error::Refused(Refusal::OtherUser { uid: 54321 }));
        assert_eq!(group.open("ours").unwrap().len(), 8);
    }
}

#[test]
fn a_name_cannot_leave_the_directory() {
    let scratch = Scratch::new();
    for name in ["", "a/b", "/../x", "a:b", "a\0b", "é", &"n".repeat(201)] {
        assert_error!(scratch.namespace.create(name, 8), Error::InvalidName(_));
        assert_error!(scratch.namespace.open(name), Error::InvalidName(_));
        assert_error!(scratch.namespace.unlink(name), Error::InvalidName(_));
    }
    assert_error!("tensalloc:1:../x:0:0:0:8".parse::<Ticket>(), Error::InvalidName(_));
}

#[test]
fn a_thread_with_descriptors_of_its_own_names_its_own_file() {
    let scratch = Scratch::new();
    let (namespace, turn) = (&scratch.namespace, std::sync::Barrier::new(2));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // SAFETY: from here on, no descriptor passes between the threads.
            let status = unsafe { libc::unshare(libc::CLONE_FILES) };
            turn.wait();
            turn.wait();
            // A container may forbid the call.
            if status == 0 {
                let _made = namespace.create("x", 8).unwrap();
                assert_eq!(namespace.open("x").unwrap().len(), 8);
            }
        });
        turn.wait();
        // It has the number that the other thread's next file will have.
        let decoy = std::fs::File::create_new(scratch.path.join("decoy"));
        turn.wait();
        decoy
    })
    .unwrap();
}

#[test]
fn a_socket_under_a_segments_name_is_foreign() {
    let scratch = Scratch::new();
    let _socket = std::os::unix::net::UnixListener::bind(scratch.file("x")).unwrap();
    assert_error!(scratch.namespace.open("x"), Error::Refused(Refusal::Foreign));
}
