//! Any bytes as a trace. A fault names a line of it, and events survive writing and planning.

#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../crates/cli/src/plan/table/mod.rs"]
mod table;

use std::io::{BufRead, BufReader};

use tensalloc::Device;
use tensalloc::profile::trace::{Reader, Writer};
use tensalloc::profile::{Action, Event};

fn read(input: impl BufRead) -> Result<Vec<Event>, (u64, String)> {
    Reader::new(input).collect::<Result<_, _>>().map_err(|error| (error.line(), error.to_string()))
}

fn check(text: &[u8]) {
    let outcome = read(text);
    assert_eq!(read(BufReader::with_capacity(1, text)), outcome);
    let events = match outcome {
        Ok(events) => events,
        Err((line, message)) => {
            let lines = text.split(|byte| b"\r\n".contains(byte)).count();
            return assert!((1..=lines as u64).contains(&line), "{message}");
        }
    };
    let mut writer = Writer::new(Vec::new()).unwrap();
    events.iter().for_each(|event| writer.write(event).unwrap());
    assert_eq!(read(&writer.finish().unwrap()[..]).as_ref(), Ok(&events));

    let on_host = |it: &&Event| matches!(it.action, Action::Alloc(it) if it.device == Device::Host);
    let Some(peak) = events.iter().filter(on_host).map(|event| event.live).max() else { return };
    let mut table = table::read_trace(text, Some(Device::Host)).unwrap();
    match table.take_problem() {
        Ok(problem) => assert!(problem.lower_bound() >= peak),
        Err(error) => assert!(peak > 1 << 62, "{error}"),
    }
}

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    check(text);
    check(&[b"v 2\na 1 64 0\n", text].concat());
});
