//! What a channel writes for one storage. `docs/formats.md` specifies it.

use super::error::Refusal;
use super::header::{Extent, field, put};
use super::weight::Weight;

pub const MESSAGE_LEN: usize = 40;

const VERSION: u16 = 1;

const MAGIC: [u8; 4] = *b"TNSM";
const VERSION_AT: usize = 4;
const FLAGS_AT: usize = 6;
const ID_AT: usize = 8;
const OFFSET_AT: usize = 16;
const LEN_AT: usize = 24;
const WEIGHT_AT: usize = 32;

const ATTACHED: u16 = 1;
const KEEP: u16 = 2;

#[derive(Clone, Copy, Debug, Default)]
pub struct Message {
    /// The segment's descriptor comes with the message.
    pub attached: bool,
    /// The receiver keeps the attached segment, for later messages that come without one.
    pub keep: bool,
    /// The segment's id.
    pub id: u64,
    pub extent: Extent,
    /// What the message has added to the counts of the extent's chunks.
    pub weight: Weight,
}

impl Message {
    pub fn encode(self) -> [u8; MESSAGE_LEN] {
        let flags = u16::from(self.attached) * ATTACHED + u16::from(self.keep) * KEEP;
        let mut bytes = [0; MESSAGE_LEN];
        put(&mut bytes, 0, MAGIC);
        put(&mut bytes, VERSION_AT, VERSION.to_ne_bytes());
        put(&mut bytes, FLAGS_AT, flags.to_ne_bytes());
        put(&mut bytes, ID_AT, self.id.to_ne_bytes());
        put(&mut bytes, OFFSET_AT, self.extent.offset.to_ne_bytes());
        put(&mut bytes, LEN_AT, self.extent.len.to_ne_bytes());
        put(&mut bytes, WEIGHT_AT, self.weight.0.to_ne_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        if bytes.len() != MESSAGE_LEN || field(bytes, 0) != MAGIC {
            return Err(Refusal::Malformed);
        }
        match u16::from_ne_bytes(field(bytes, VERSION_AT)) {
            VERSION => {}
            found => return Err(Refusal::Version { found: found.into() }),
        }
        let flags = u16::from_ne_bytes(field(bytes, FLAGS_AT));
        if flags & !(ATTACHED | KEEP) != 0 {
            return Err(Refusal::Malformed);
        }
        let number = |at| u64::from_ne_bytes(field(bytes, at));
        Ok(Self {
            attached: flags & ATTACHED != 0,
            keep: flags & KEEP != 0,
            id: number(ID_AT),
            extent: Extent { offset: number(OFFSET_AT), len: number(LEN_AT) },
            weight: Weight(number(WEIGHT_AT)),
        })
    }
}
