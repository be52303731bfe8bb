//! The words of one line.

use std::fmt;
use std::num::IntErrorKind;
use std::str::SplitWhitespace;
use std::time::Duration;

use super::Cause;
use crate::Device;

/// The `key=value` words that may end an event.
#[derive(Default)]
pub struct Details<'a> {
    pub time: Option<Duration>,
    pub device: Option<Device>,
    pub address: Option<u64>,
    pub reserved: Option<u64>,
    /// Still escaped.
    pub tag: Option<&'a str>,
}

/// What follows the letter of a line whose form is `usage`.
pub struct Fields<'a> {
    pub words: SplitWhitespace<'a>,
    pub usage: &'static str,
}

impl<'a> Fields<'a> {
    pub fn number(&mut self, name: &'static str) -> Result<u64, Cause> {
        match self.words.next() {
            Some(word) => number(name, word),
            None => Err(Cause::Syntax(format!("{name} is missing: write `{}`", self.usage))),
        }
    }

    /// Reads the rest of the line.
    pub fn details(self, version: u64) -> Result<Details<'a>, Cause> {
        let mut details = Details::default();
        for word in self.words {
            let Some((key, value)) = word.split_once('=') else {
                return Err(unexpected(word, format_args!("write `{}`", self.usage)));
            };
            require_version_2(word, version)?;
            let repeated = match key {
                "t" => details.time.replace(Duration::from_nanos(number("t", value)?)).is_some(),
                "device" => details.device.replace(device(value)?).is_some(),
                "address" => details.address.replace(number("address", value)?).is_some(),
                "reserved" => details.reserved.replace(number("reserved", value)?).is_some(),
                "tag" => details.tag.replace(value).is_some(),
                _ => {
                    return Err(unexpected(word, "the keys are t, device, address, reserved, tag"));
                }
            };
            if repeated {
                return Err(unexpected(word, "the line already has this key"));
            }
        }
        Ok(details)
    }
}

pub fn require_version_2(word: &str, version: u64) -> Result<(), Cause> {
    if version < 2 {
        return Err(unexpected(word, "this needs `v 2` before the first event"));
    }
    Ok(())
}

pub fn unexpected(word: &str, advice: impl fmt::Display) -> Cause {
    Cause::Syntax(format!("unexpected {}: {advice}", quote(word)))
}

fn number(name: &'static str, word: &str) -> Result<u64, Cause> {
    word.parse().map_err(|error: std::num::ParseIntError| match error.kind() {
        IntErrorKind::PosOverflow => Cause::NumberOverflow(name),
        _ => Cause::Syntax(format!(
            "{name} is {}: write a whole number from 0 up, in digits alone",
            quote(word)
        )),
    })
}

fn device(word: &str) -> Result<Device, Cause> {
    word.parse().map_err(|_| unexpected(word, "a device is `cpu` or `cuda:N`"))
}

/// Shows enough of `word` to recognise it, with nothing that a terminal would act on.
fn quote(word: &str) -> String {
    const MAX_CHARS: usize = 40;
    match word.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{:?}...", &word[..end]),
        None => format!("{word:?}"),
    }
}
