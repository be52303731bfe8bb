//! When something happened, and what is known of one block.

use std::sync::Arc;

use serde_json::{Value, json};
use tensalloc::Device;

/// A place in the trace, on both of the page's axes.
#[derive(Clone, Copy, Default)]
pub struct Moment {
    /// How many events came before.
    pub event: u64,
    /// Nanoseconds since the start. It never steps back.
    pub time: u64,
    /// How many steps have begun.
    pub step: u64,
}

impl Moment {
    pub fn to_json(self) -> Value {
        json!({ "event": self.event, "time": self.time, "step": self.step })
    }
}

/// A block, from its allocation on.
pub struct Life {
    pub bytes: u64,
    pub stream: u64,
    pub device: Device,
    pub tag: Option<Arc<str>>,
    pub born: Moment,
    /// Where the dry run has put it.
    pub address: usize,
}

/// The most characters of a tag that the page holds. The format allows 64 KiB.
const TAG_CHARS: usize = 300;

/// `tag`, without its middle if it is long: scopes differ most at their ends.
pub fn shorten(tag: &str) -> String {
    let count = tag.chars().count();
    if count <= TAG_CHARS {
        return tag.into();
    }
    let (head, tail) = (tag.chars().take(TAG_CHARS / 2), tag.chars().skip(count - TAG_CHARS / 2));
    head.chain(['…']).chain(tail).collect()
}
