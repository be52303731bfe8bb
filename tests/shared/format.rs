//! Version 1 of the format, spelled out byte by byte, and what happens to anything else.

use std::fs::{self, File};
use std::io::{IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use tensalloc::shared::{Channel, Descriptor, Error, Pool, Refusal, Ticket};

use crate::support::*;

fn segment(version: u32, capacity: u64, id: u64, transit: u64, data: &[u8]) -> Vec<u8> {
    let words = [capacity, id, transit].map(u64::to_ne_bytes).concat();
    [
        &b"TNSALLOC"[..],
        &version.to_ne_bytes(),
        &[0; 4],
        &words,
        &[0; 24],
        data,
    ]
    .concat()
}

fn message(version: u16, flags: u16, id: u64, offset: u64, len: u64) -> Vec<u8> {
    let words = [id, offset, len].map(u64::to_ne_bytes).concat();
    [
        &b"TNSM"[..],
        &version.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &words,
    ]
    .concat()
}

fn word(file: &File, at: u64) -> u64 {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes, at).unwrap();
    u64::from_ne_bytes(bytes)
}

fn memfd(contents: &[u8], seals: SealFlags) -> File {
    let mut file =
        File::from(rustix::fs::memfd_create("tensalloc", MemfdFlags::ALLOW_SEALING).unwrap());
    file.write_all(contents).unwrap();
    rustix::fs::fcntl_add_seals(&file, seals).unwrap();
    file
}

fn send(stream: &UnixStream, bytes: &[u8], files: &[&File]) {
    let descriptors: Vec<_> = files.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); 256];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&descriptors)));
    sendmsg(
        stream,
        &[IoSlice::new(bytes)],
        &mut control,
        SendFlags::empty(),
    )
    .unwrap();
}

fn seconds_now() -> u64 {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).tv_sec as u64
}

#[test]
fn version_1_is_written() {
    let scratch = Scratch::new();
    let storage = scratch.namespace.create("x", 5).unwrap();
    fill(&storage, b'd');
    let file = File::open(scratch.file("x")).unwrap();
    let id = word(&file, 24);
    assert_eq!(
        fs::read(scratch.file("x")).unwrap(),
        segment(1, 5, id, 0, b"ddddd")
    );

    let before = seconds_now();
    let ticket = Ticket::issue(&storage.view(1..4).unwrap(), MINUTE).unwrap();
    assert_eq!(ticket.to_string(), format!("tensalloc:1:x:{id:016x}:0:1:3"));
    assert_eq!(word(&file, 32) as u32, 1);
    assert!((before + 60..=seconds_now() + 61).contains(&(word(&file, 32) >> 32)));

    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let (mut channel, pool) = (Channel::new(ours), Pool::anonymous());
    let storages = [10, 20, 0].map(|len| pool.zeroed(len).unwrap());
    storages
        .iter()
        .for_each(|storage| channel.send(storage).unwrap());
    let id = word(&Descriptor::of(&storages[0]).unwrap().fd.into(), 24);
    let mut bytes = vec![0; 96];
    theirs.read_exact(&mut bytes).unwrap();
    let expected = [
        message(1, 3, id, 0, 10),
        message(1, 0, id, 64, 20),
        message(1, 0, 0, 0, 0),
    ];
    assert_eq!(bytes, expected.concat());
}

#[test]
fn version_1_is_read() {
    let scratch = Scratch::new();
    let transit = |count: u64| (seconds_now() + 60) << 32 | 7 << 20 | count;
    fs::write(
        scratch.file("x"),
        segment(1, 6, 0xab, transit(2), b"abcdef"),
    )
    .unwrap();
    let ticket: Ticket = "tensalloc:1:x:00000000000000ab:7:2:3".parse().unwrap();
    assert_eq!(read(&ticket.redeem(&scratch.namespace).unwrap()), b"cde");
    assert_eq!(
        word(&File::open(scratch.file("x")).unwrap(), 32) as u32,
        transit(1) as u32
    );

    let (ours, theirs) = UnixStream::pair().unwrap();
    let file = memfd(&segment(1, 6, 9, 0, b"abcdef"), SealFlags::SHRINK);
    send(&theirs, &message(1, 3, 9, 0, 2), &[&file]);
    send(&theirs, &message(1, 0, 9, 4, 2), &[]);
    let mut channel = Channel::new(ours);
    assert_eq!(read(&channel.recv().unwrap().unwrap()), b"ab");
    assert_eq!(read(&channel.recv().unwrap().unwrap()), b"ef");
}

#[test]
fn a_foreign_file_is_refused_and_never_swept() {
    let scratch = Scratch::new();
    let namespace = &scratch.namespace;
    fs::write(scratch.file("text"), [b'x'; 4096]).unwrap();
    fs::write(scratch.file("stub"), b"TNSALLOC").unwrap();
    fs::write(scratch.file("newer"), segment(2, 1, 0, 0, b"x")).unwrap();
    fs::write(scratch.path.join("unprefixed"), segment(1, 1, 0, 0, b"x")).unwrap();
    std::os::unix::fs::symlink("unprefixed", scratch.file("link")).unwrap();
    fs::create_dir(scratch.file("directory")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, scratch.file("pipe"), 0o600.into()).unwrap();
    for name in ["text", "stub", "link", "directory", "pipe"] {
        assert_error!(
            namespace.open_or_create(name, 8),
            Error::Refused(Refusal::Foreign)
        );
        assert_error!(namespace.create(name, 8), Error::AlreadyExists(_));
    }
    assert_error!(
        namespace.open("newer"),
        Error::Refused(Refusal::Version { found: 2 })
    );
    assert_eq!((namespace.sweep().unwrap(), scratch.entries()), (0, 7));
}

#[test]
fn a_segment_that_is_cut_short_under_its_holder_is_refused() {
    let scratch = Scratch::new();
    let storage = scratch.namespace.create("x", 10_000).unwrap();
    let ticket = Ticket::issue(&storage, MINUTE).unwrap();
    let file = File::options().write(true).open(scratch.file("x")).unwrap();
    file.set_len(5000).unwrap();
    assert_error!(
        scratch.namespace.open("x"),
        Error::Refused(Refusal::Truncated {
            expected: 10_064,
            actual: 5000
        })
    );
    file.set_len(0).unwrap();
    assert_error!(
        Ticket::issue(&storage, MINUTE),
        Error::Refused(Refusal::Truncated { .. })
    );
    assert_error!(
        ticket.redeem(&scratch.namespace),
        Error::Refused(Refusal::Truncated { .. })
    );
}

#[test]
fn a_rewritten_header_cannot_widen_a_mapping() {
    let scratch = Scratch::new();
    let _held = scratch.namespace.create("x", 100).unwrap();
    let file = File::options()
        .read(true)
        .write(true)
        .open(scratch.file("x"))
        .unwrap();
    let id = word(&file, 24);
    file.write_all_at(&segment(1, 1 << 20, id, u64::MAX, &vec![0; 1 << 20]), 0)
        .unwrap();
    assert_eq!(scratch.namespace.open("x").unwrap().len(), 100);
    let ticket: Ticket = format!("tensalloc:1:x:{id:x}:0:8192:8").parse().unwrap();
    assert_error!(
        ticket.redeem(&scratch.namespace),
        Error::Refused(Refusal::OutOfBounds { .. })
    );
}

#[test]
fn a_bad_message_is_refused_and_the_next_still_arrives() {
    let scratch = Scratch::new();
    let valid = segment(1, 4, 9, 0, b"data");
    fs::write(scratch.file("plain"), &valid).unwrap();
    let sealed = |contents: &[u8]| Some(memfd(contents, SealFlags::SHRINK));
    let whole = message(1, 1, 9, 0, 4);
    let outside = |offset, len| Refusal::OutOfBounds {
        offset,
        len,
        capacity: 4,
    };
    let truncated = |expected| Refusal::Truncated {
        expected,
        actual: 64,
    };
    let frozen = memfd(&valid, SealFlags::SHRINK | SealFlags::WRITE);
    let reopen = |file: File| File::open(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap();
    let cases = [
        (whole.clone(), Some(frozen), Refusal::Unsealed),
        (whole.clone(), sealed(&valid).map(reopen), Refusal::Unsealed),
        (vec![b'?'; 32], None, Refusal::Malformed),
        (whole[..9].to_vec(), sealed(&valid), Refusal::Malformed),
        (whole.clone(), None, Refusal::Malformed),
        (message(1, 5, 9, 0, 4), sealed(&valid), Refusal::Malformed),
        (
            message(2, 1, 9, 0, 4),
            sealed(&valid),
            Refusal::Version { found: 2 },
        ),
        (message(1, 0, 9, 0, 4), None, Refusal::UnknownSegment),
        (message(1, 1, 9, 1, 4), sealed(&valid), outside(1, 4)),
        (
            message(1, 1, 9, u64::MAX, 2),
            sealed(&valid),
            outside(u64::MAX, 2),
        ),
        (
            whole.clone(),
            Some(memfd(&valid, SealFlags::GROW)),
            Refusal::Unsealed,
        ),
        (
            whole.clone(),
            File::open(scratch.file("plain")).ok(),
            Refusal::Unsealed,
        ),
        (whole.clone(), sealed(&[0; 100]), Refusal::Foreign),
        (
            whole.clone(),
            sealed(&segment(3, 4, 9, 0, b"data")),
            Refusal::Version { found: 3 },
        ),
        (
            whole.clone(),
            sealed(&segment(1, 4, 9, 0, b"")),
            truncated(68),
        ),
        (
            whole.clone(),
            sealed(&segment(1, u64::MAX, 9, 0, b"")),
            truncated(u64::MAX),
        ),
    ];
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut channel = Channel::new(ours);
    for (bytes, file, refusal) in cases {
        send(&theirs, &bytes, file.as_ref().as_slice());
        let error = channel.recv().unwrap_err();
        assert!(
            matches!(error, Error::Refused(found) if found == refusal),
            "{error}: {refusal}"
        );
        // Surplus descriptors must be closed.
        send(&theirs, &whole, &[&sealed(&valid).unwrap(); 20]);
        assert_eq!(read(&channel.recv().unwrap().unwrap()), b"data");
    }
    assert_eq!(held(), Held::default());
}

#[test]
fn text_that_is_no_ticket_is_refused() {
    for tail in [
        "",
        "1",
        "1:x:0:0:0",
        "1:x:0:0:0:8:0",
        "1:x:g:0:0:8",
        "1:x:0:0:-1:8",
    ] {
        let result = format!("tensalloc:{tail}").parse::<Ticket>();
        assert_error!(result, Error::Refused(Refusal::Malformed));
    }
    assert_error!(
        "tensalloc:2:x".parse::<Ticket>(),
        Error::Refused(Refusal::Version { found: 2 })
    );
}
