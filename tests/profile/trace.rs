use std::io::{self, BufReader, Read};
use std::time::Duration;

use tensalloc::Device;
use tensalloc::profile::trace::{Error, Reader, Writer};
use tensalloc::profile::{Action, Block, Event};

const VERSION_1: &str = include_str!("../fixtures/version-1.trace");
const VERSION_2: &str = include_str!("../fixtures/version-2.trace");

/// Reads `text` whole, and again a byte at a time, which must make no difference.
fn read(text: impl AsRef<[u8]>) -> Result<Vec<Event>, Error> {
    let text = text.as_ref();
    let whole: Result<Vec<_>, _> = Reader::new(text).collect();
    let in_bytes: Result<Vec<_>, _> = Reader::new(BufReader::with_capacity(1, text)).collect();
    assert_eq!(format!("{whole:?}"), format!("{in_bytes:?}"));
    whole
}

fn write(events: &[Event]) -> String {
    let mut writer = Writer::new(Vec::new()).unwrap();
    events.iter().for_each(|event| writer.write(event).unwrap());
    String::from_utf8(writer.finish().unwrap()).unwrap()
}

fn totals(events: &[Event]) -> Vec<u64> {
    events.iter().map(|event| event.live).collect()
}

#[test]
fn version_1_opens() {
    let events = read(VERSION_1).unwrap();
    let base = 1 << 20;
    let above = [0, 0, 4096, 266_240, 262_144, 262_244, 100, 0, 0, 0, 3_000_000, 3_000_000, 0];
    assert_eq!(totals(&events), above.map(|bytes| base + bytes));
    let Action::Free(block) = events[6].action else { panic!("{:?}", events[6]) };
    assert_eq!((block.id, block.bytes, block.stream, block.device), (2, 262_144, 1, Device::Host));
    assert_eq!(read(write(&events)).unwrap(), events);
}

#[test]
fn version_2_opens_and_is_written_back_unchanged() {
    let events = read(VERSION_2).unwrap();
    assert_eq!(totals(&events), [1 << 20, 1 << 20, 4096, 4096, 0, 0]);
    assert_eq!(events[0].time, Some(Duration::from_nanos(100)));
    assert_eq!((events[0].address, events[0].reserved), (Some(4096), Some(2 << 20)));
    assert_eq!(events[2].tag.as_deref(), Some("forward/layer #1 é"));
    let failure = Action::OutOfMemory { bytes: 1 << 40, stream: 7, device: Device::Cuda(1) };
    assert_eq!(events[3].action, failure);
    assert!(write(&events).lines().eq(VERSION_2.lines().skip(1)));
}

#[test]
fn the_way_a_trace_was_saved_makes_no_difference() {
    for trace in [VERSION_1, VERSION_2] {
        let trace = trace.replace('\r', "");
        for variant in [
            trace.replace('\n', "\r\n"),
            trace.replace('\n', "\r"),
            trace.replace('\n', " \n\n\t\n  "),
            trace.replace('\n', " # why\n"),
            trace.replace(' ', "\t \t"),
            trace.trim_end().to_owned(),
            format!("\u{feff}{trace}"),
            format!("\u{feff}{}", trace.split_once('\n').unwrap().1),
            format!("#{}\n{trace}", "long ".repeat(20_000)),
        ] {
            assert_eq!(read(&variant).unwrap(), read(&trace).unwrap(), "{variant:?}");
        }
    }
    assert_eq!(read(b"# Latin-1: \xE9\ns\n").unwrap().len(), 1);
    assert_eq!(read("").unwrap(), []);
}

#[test]
fn a_malformed_trace_gets_its_line_and_cause() {
    let cases: &[(&[u8], &str)] = &[
        (b"a 1 8 0\r\n\r\nf 1\r\nf 1\r\n", "line 4: double free: id 1"),
        (b"a 1 8 0\na 3 8 0\nf 2", "line 3: unknown id: 2"),
        (b"a 1 8 0\n#\na 1 8 0", "line 3: id 1 is allocated again"),
        (b"a 1 18446744073709551616 0", "line 1: BYTES overflows"),
        (b"a 1 18446744073709551615 0\na 2 1 0", "line 2: the total of live bytes overflows"),
        (b"# new\nv 3 anything", "line 2: the trace has version 3"),
        (b"v 0", "line 1: unexpected \"0\": versions start at 1"),
        (b"v 1 heap", "line 1: unexpected \"heap\""),
        (b"s\nv 2", "line 2: unexpected \"v\": the version comes once"),
        (b"a 1 8", "line 1: STREAM is missing: write `a ID BYTES STREAM`"),
        (b"a 1 -8 0", "line 1: BYTES is \"-8\": write a whole number"),
        (b"a 1 8 0 0", "line 1: unexpected \"0\": write `a ID BYTES STREAM`"),
        (b"a,1,8,0", "line 1: unexpected \"a,1,8,0\": a line starts with"),
        (b"\x1b[2J", "line 1: unexpected \"\\u{1b}[2J\""),
        (b"s t=1", "line 1: unexpected \"t=1\": this needs `v 2`"),
        (b"o 8 0", "line 1: unexpected \"o\": this needs `v 2`"),
        (b"v 2\ns time=1", "line 2: unexpected \"time=1\": the keys are"),
        (b"v 2\ns t=1 t=2", "line 2: unexpected \"t=2\": the line already has"),
        (b"v 2\na 1 8 0 device=gpu", "line 2: unexpected \"gpu\": a device is"),
        (b"v 2\ns tag=100%", "line 2: unexpected \"100%\": in a tag"),
        (b"v 2\ns tag=%FF", "line 2: unexpected \"%FF\": in a tag"),
        (b"\xFF\xFEs\0\n\0", "line 1: this is UTF-16,"),
        (b"#\0 \0\n\0", "line 2: this is binary data or UTF-16,"),
        (b"\x1F\x8B\x08\0", "line 1: this is a gzip archive,"),
        (b"s\n\0\0\0\0", "line 2: this is binary data"),
    ];
    for (trace, expected) in cases {
        let message = read(trace).unwrap_err().to_string();
        assert!(message.starts_with(expected), "{message:?} should start with {expected:?}");
    }
}

#[test]
fn an_endless_line_is_refused_and_ends_the_events() {
    let mut reader = Reader::new(BufReader::new(b"s\n".chain(io::repeat(b'1'))));
    assert_eq!(reader.next().unwrap().unwrap().action, Action::Step);
    let error = reader.next().unwrap().unwrap_err();
    assert!(error.line() == 2 && error.to_string().contains("over 65536 bytes"), "{error}");
    assert!(error.io_error().is_none());
    assert!(reader.next().is_none());
}

#[test]
fn a_failure_to_read_is_told_from_a_malformed_line() {
    let folder = tempfile::tempdir().unwrap();
    let error = Reader::open(folder.path()).unwrap().next().unwrap().unwrap_err();
    assert_eq!(error.io_error().map(io::Error::kind), Some(io::ErrorKind::IsADirectory));
}

#[test]
fn scattered_ids_are_never_given_the_wrong_cause() {
    let trace: String = (0..10_000).map(|n| format!("a {0} 8 0\nf {0}\n", n * 64)).collect();
    let cause = |id: u64| read(format!("{trace}f {id}")).unwrap_err().to_string();
    assert!(cause(64).ends_with(": double free: id 64 is already freed"));
    assert!(cause(9999 * 64).contains("unknown id or double free"));
}

#[test]
fn slots_are_reused() {
    let events = read("a 90 8 0\na 70 8 0\nf 90\na 50 8 0\na 90 8 0\nf 70").unwrap();
    let slots = events.iter().map(|event| match event.action {
        Action::Alloc(block) | Action::Free(block) => block.slot,
        other => panic!("{other:?}"),
    });
    assert!(slots.eq([0, 1, 0, 0, 2, 1]));
}

#[test]
fn a_heap_recording_may_free_older_blocks_and_have_unfinished_lines() {
    let events = read("v 2 heap\nf 9\na 1 64 0\0\0\0\0\n\0 2 6\0\0\0\nf 1 t=5\0\0\0").unwrap();
    assert_eq!(totals(&events), [64, 0]);
    let error = read("v 2 heap\na 1 64 0\na 1 64 0").unwrap_err();
    assert_eq!(error.to_string(), "line 3: id 1 is allocated again while it is live");
}

#[test]
fn any_tag_survives_or_is_refused() {
    let mut event = Event::new(Action::Alloc(Block::new(u64::MAX, 0)));
    for tag in ["", "a=b %41 #", "line\r\nf 1\0\t", "\u{a0}\u{2028}\u{feff}注意"] {
        event.tag = Some(tag.into());
        assert_eq!(read(write(&[event.clone()])).unwrap(), [event.clone()]);
    }
    event.tag = Some("x".repeat(70_000).into());
    let mut writer = Writer::new(Vec::new()).unwrap();
    assert_eq!(writer.write(&event).unwrap_err().kind(), io::ErrorKind::InvalidInput);
    assert_eq!(writer.finish().unwrap(), b"v 2\n");
}

#[test]
fn a_failed_write_is_reported() {
    let mut room = [0; 5];
    let mut writer = Writer::new(&mut room[..]).unwrap();
    writer.write(&Event::new(Action::Step)).unwrap();
    assert_eq!(writer.finish().unwrap_err().kind(), io::ErrorKind::WriteZero);
}
