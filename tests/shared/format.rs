//! Each version of the format, spelled out byte by byte, and what happens to anything else.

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

/// Without chunks. `tickets` is their count and deadline.
fn segment(version: u32, capacity: u64, id: u64, tickets: [u64; 2], data: &[u8]) -> Vec<u8> {
    let words = [capacity, id, tickets[0], tickets[1], 0, 0].map(u64::to_ne_bytes);
    [&b"TNSALLOC"[..], &version.to_ne_bytes(), &[0; 4], &words.concat(), data].concat()
}

fn weighted(version: u16, flags: u16, words: [u64; 4]) -> Vec<u8> {
    let words = words.map(u64::to_ne_bytes).concat();
    [&b"TNSM"[..], &version.to_ne_bytes(), &flags.to_ne_bytes(), &words].concat()
}

fn message(version: u16, flags: u16, id: u64, offset: u64, len: u64) -> Vec<u8> {
    weighted(version, flags, [id, offset, len, 0])
}

fn word(file: &File, at: u64) -> u64 {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes, at).unwrap();
    u64::from_ne_bytes(bytes)
}

fn is_locked(file: &File, byte: libc::off_t) -> bool {
    // SAFETY: `flock` is plain integers, and the call touches nothing else.
    unsafe {
        let mut lock: libc::flock = core::mem::zeroed();
        (lock.l_type, lock.l_start, lock.l_len) = (libc::F_WRLCK as _, byte, 1);
        assert_eq!(libc::fcntl(file.as_raw_fd(), libc::F_GETLK, &raw mut lock), 0);
        lock.l_type != libc::F_UNLCK as _
    }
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
    sendmsg(stream, &[IoSlice::new(bytes)], &mut control, SendFlags::empty()).unwrap();
}

fn in_a_minute() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    (now.tv_sec as u64 + 60) * 1_000_000_000 + now.tv_nsec as u64
}

#[test]
fn a_whole_segment_and_its_ticket_are_written_in_version_1() {
    let scratch = Scratch::new();
    let storage = scratch.namespace.create("x", 5).unwrap();
    fill(&storage, b'd');
    let file = File::open(scratch.file("x")).unwrap();
    let id = word(&file, 24);
    assert_eq!(fs::read(scratch.file("x")).unwrap(), segment(1, 5, id, [0; 2], b"ddddd"));

    let before = in_a_minute();
    let ticket = Ticket::issue(&storage.view(1..4).unwrap(), MINUTE).unwrap();
    let weight = word(&file, 32);
    assert_eq!(ticket.to_string(), format!("tensalloc:1:x:1:3:{id:016x}:{weight:016x}"));
    assert!((before..=in_a_minute()).contains(&word(&file, 40)));
}

#[test]
fn a_pools_segment_and_its_ticket_are_written_in_version_2() {
    let scratch = Scratch::new();
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let (mut channel, pool) = (Channel::new(ours), Pool::anonymous());
    let storages = [10, 20, 0].map(|len| pool.zeroed(len).unwrap());
    storages.iter().for_each(|storage| channel.send(storage).unwrap());
    let file = File::from(Descriptor::of(&storages[0]).unwrap().fd);
    let id = word(&file, 24);
    let mut bytes = vec![0; 120];
    theirs.read_exact(&mut bytes).unwrap();
    let weights = [32, 72].map(|at| u64::from_ne_bytes(bytes[at..at + 8].try_into().unwrap()));
    let expected = [
        weighted(1, 3, [id, 65_472, 10, weights[0]]),
        weighted(1, 0, [id, 65_536, 20, weights[1]]),
        message(1, 0, 0, 0, 0),
    ];
    assert_eq!(bytes, expected.concat());

    assert_eq!(word(&file, 8).to_ne_bytes()[..], [2u32, 1].map(u32::to_ne_bytes).concat());
    let (counts, table) = (33 << 16, 33 * 8);
    let (stamps, leases, ledgers) = (counts + table, counts + 2 * table, counts + 2 * table + 2048);
    assert_eq!(file.metadata().unwrap().len(), ledgers + 256 * table);
    // The second chunk is held by two storages, the pool, the descriptor and two messages.
    assert_eq!(word(&file, counts + 8), weights.into_iter().fold(4, u64::wrapping_add));
    assert_eq!(word(&file, stamps + 8), 1 << 32);
    assert_eq!([0, 1, 2].map(|nth| word(&file, leases + 8 * nth) != 0), [true, true, false]);
    assert_eq!([0, 1].map(|nth| word(&file, ledgers + nth * table + 8)), [1, 2]);
    assert_eq!([0, 1, 2, 3].map(|byte| is_locked(&file, byte)), [false, true, true, false]);
    let seals = rustix::fs::fcntl_get_seals(&file).unwrap();
    assert!(seals.contains(SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL));

    let storage = Pool::named(scratch.namespace.clone()).zeroed(7).unwrap();
    let text = Ticket::issue(&storage, MINUTE).unwrap().to_string();
    let name = text.split(':').nth(2).unwrap();
    let file = File::open(scratch.file(name)).unwrap();
    let (id, weight) = (word(&file, 24), word(&file, 32));
    let fields = format!("65472:7:{id:016x}:{weight:016x}:0000000100000000");
    assert_eq!(text, format!("tensalloc:2:pool-{id:016x}:{fields}"));
}

#[test]
fn version_1_is_read() {
    let scratch = Scratch::new();
    let mut chunked = segment(1, 6, 0xab, [0x700, in_a_minute()], b"abcdef\0\0");
    chunked[12..16].copy_from_slice(&1u32.to_ne_bytes());
    chunked.extend(0x502u64.to_ne_bytes());
    fs::write(scratch.file("x"), chunked).unwrap();
    let text = "tensalloc:1:x:2:3:00000000000000ab:0000000000000500\n";
    let ticket: Ticket = text.parse().unwrap();
    assert_eq!(read(&ticket.redeem(&scratch.namespace).unwrap()), b"cde");
    let file = File::open(scratch.file("x")).unwrap();
    assert_eq!((word(&file, 32), word(&file, 72)), (0x200, 2));

    let (ours, theirs) = UnixStream::pair().unwrap();
    let file = memfd(&segment(1, 6, 9, [0; 2], b"abcdef"), SealFlags::SHRINK);
    send(&theirs, &message(1, 3, 9, 0, 2), &[&file]);
    send(&theirs, &message(1, 0, 9, 4, 2), &[]);
    let mut channel = Channel::new(ours);
    assert_eq!(read(&channel.recv().unwrap().unwrap()), b"ab");
    assert_eq!(read(&channel.recv().unwrap().unwrap()), b"ef");
    send(&theirs, &message(1, 0, 10, 4, 2), &[]);
    assert_error!(channel.recv(), Error::Refused(Refusal::UnknownSegment));
    send(&theirs, &message(1, 0, 0, 0, 0), &[]);
    assert!(channel.recv().unwrap().unwrap().as_ptr().addr().is_multiple_of(64));
}

#[test]
fn a_ticket_for_a_part_that_has_no_room_is_an_error_and_not_sigbus() {
    let scratch = Scratch::new();
    fs::write(scratch.file("x"), segment(1, 1 << 20, 0xab, [1, in_a_minute()], b"")).unwrap();
    File::options().write(true).open(scratch.file("x")).unwrap().set_len(64 + (1 << 20)).unwrap();
    let ticket: Ticket =
        "tensalloc:1:x:0:1048576:00000000000000ab:0000000000000001".parse().unwrap();
    Child::fork(|| {
        refuse_room();
        assert_error!(ticket.redeem(&scratch.namespace), Error::NoSpace { .. });
    })
    .join();
}

#[test]
fn a_foreign_file_is_refused_and_never_swept() {
    let scratch = Scratch::new();
    let namespace = &scratch.namespace;
    fs::write(scratch.file("text"), [b'x'; 4096]).unwrap();
    fs::write(scratch.file("stub"), b"TNSALLOC").unwrap();
    fs::write(scratch.file("newer"), segment(3, 1, 0, [0; 2], b"x")).unwrap();
    fs::write(scratch.path.join("unprefixed"), segment(1, 1, 0, [0; 2], b"x")).unwrap();
    std::os::unix::fs::symlink("unprefixed", scratch.file("link")).unwrap();
    fs::create_dir(scratch.file("directory")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, scratch.file("pipe"), 0o600.into()).unwrap();
    for name in ["text", "stub", "link", "directory", "pipe"] {
        assert_error!(namespace.open_or_create(name, 8), Error::Refused(Refusal::Foreign));
        assert_error!(namespace.create(name, 8), Error::AlreadyExists(_));
    }
    assert_error!(namespace.open("newer"), Error::Refused(Refusal::Version { found: 3 }));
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
        Error::Refused(Refusal::Truncated { expected: 10_064, actual: 5000 })
    );
    file.set_len(0).unwrap();
    assert_error!(Ticket::issue(&storage, MINUTE), Error::Refused(Refusal::Truncated { .. }));
    assert_error!(ticket.redeem(&scratch.namespace), Error::Refused(Refusal::Truncated { .. }));
}

#[test]
fn a_rewritten_header_cannot_widen_a_mapping() {
    let scratch = Scratch::new();
    let _held = scratch.namespace.create("x", 100).unwrap();
    let file = File::options().read(true).write(true).open(scratch.file("x")).unwrap();
    let id = word(&file, 24);
    file.write_all_at(&segment(1, 1 << 20, id, [u64::MAX; 2], &vec![0; 1 << 20]), 0).unwrap();
    assert_eq!(scratch.namespace.open("x").unwrap().len(), 100);
    let ticket: Ticket = format!("tensalloc:1:x:8192:8:{id:016x}:{id:016x}").parse().unwrap();
    assert_error!(ticket.redeem(&scratch.namespace), Error::Refused(Refusal::OutOfBounds { .. }));
}

#[test]
fn a_bad_message_is_refused_and_the_next_still_arrives() {
    let scratch = Scratch::new();
    let valid = segment(1, 4, 9, [0; 2], b"data");
    fs::write(scratch.file("plain"), &valid).unwrap();
    let sealed = |contents: &[u8]| Some(memfd(contents, SealFlags::SHRINK));
    let whole = message(1, 1, 9, 0, 4);
    let outside = |offset, len| Refusal::OutOfBounds { offset, len, capacity: 4 };
    let truncated = |expected| Refusal::Truncated { expected, actual: 64 };
    let frozen = memfd(&valid, SealFlags::SHRINK | SealFlags::WRITE);
    let reopen = |file: File| File::open(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap();
    let mut vast = segment(2, 1 << 44, 9, [0; 2], b"");
    vast[12..16].copy_from_slice(&1u32.to_ne_bytes());
    let vast = memfd(&vast, SealFlags::SHRINK);
    vast.set_len(1 << 45).unwrap();
    let cases = [
        (whole.clone(), Some(vast), Refusal::Foreign),
        (whole.clone(), Some(frozen), Refusal::Unsealed),
        (whole.clone(), sealed(&valid).map(reopen), Refusal::Unsealed),
        (vec![b'?'; 40], None, Refusal::Malformed),
        (whole[..9].to_vec(), sealed(&valid), Refusal::Malformed),
        (whole.clone(), None, Refusal::Malformed),
        (message(1, 5, 9, 0, 4), sealed(&valid), Refusal::Malformed),
        (message(2, 1, 9, 0, 4), sealed(&valid), Refusal::Version { found: 2 }),
        (message(1, 0, 9, 0, 4), None, Refusal::UnknownSegment),
        (message(1, 1, 9, 1, 4), sealed(&valid), outside(1, 4)),
        (message(1, 1, 9, u64::MAX, 2), sealed(&valid), outside(u64::MAX, 2)),
        (whole.clone(), Some(memfd(&valid, SealFlags::GROW)), Refusal::Unsealed),
        (whole.clone(), File::open(scratch.file("plain")).ok(), Refusal::Unsealed),
        (whole.clone(), sealed(&[0; 100]), Refusal::Foreign),
        (whole.clone(), sealed(&segment(3, 4, 9, [0; 2], b"data")), Refusal::Version { found: 3 }),
        (whole.clone(), sealed(&segment(1, 4, 9, [0; 2], b"")), truncated(68)),
        (whole.clone(), sealed(&segment(1, u64::MAX, 9, [0; 2], b"")), truncated(u64::MAX)),
    ];
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut channel = Channel::new(ours);
    for (bytes, file, refusal) in cases {
        send(&theirs, &bytes, file.as_ref().as_slice());
        let error = channel.recv().unwrap_err();
        assert!(matches!(error, Error::Refused(found) if found == refusal), "{error}: {refusal}");
        // Surplus descriptors must be closed.
        send(&theirs, &whole, &[&sealed(&valid).unwrap(); 20]);
        assert_eq!(read(&channel.recv().unwrap().unwrap()), b"data");
    }
    assert_eq!(held(), Held::default());
}

#[test]
fn text_that_is_no_ticket_is_refused() {
    for text in [
        "tensalloc:1:x:0:4096:00000000000000ab:0000000000000500",
        "tensalloc:2:x:0:4096:00000000000000ab:0000000000000500:0000000100000002",
    ] {
        assert_eq!(text.parse::<Ticket>().unwrap().to_string(), text);
        let cut_short = (0..text.len()).map(|len| text[..len].to_owned());
        let changed = [("ab", "ag"), ("4096", "-1"), ("500", "500:0")];
        for text in cut_short.chain(changed.map(|(old, new)| text.replace(old, new))) {
            assert_error!(text.parse::<Ticket>(), Error::Refused(Refusal::Malformed));
        }
    }
    assert_error!("tensalloc:3:x".parse::<Ticket>(), Error::Refused(Refusal::Version { found: 3 }));
}
