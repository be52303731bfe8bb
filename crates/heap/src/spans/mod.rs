//! Small blocks as all threads share them: size classes, spans, and the global free list.

mod access;
mod class;
mod free_list;
mod span;
mod tag;

pub use self::access::SpanAccess;
pub use self::class::{BIN_SLOTS, CLASSES, Class, last_byte};
pub use self::free_list::{FreeList, Shard};
pub use self::span::{Span, level};
pub use self::tag::Tag;
