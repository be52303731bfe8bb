//! Allocation traces: text files with one event on each line.
//!
//! ```text
//! v 2                         the version; a trace without this line is version 1
//! a ID BYTES STREAM           allocate
//! f ID                        free
//! s                           a step begins
//! o BYTES STREAM              out of memory (version 2)
//! # a comment
//! ```
//!
//! In version 2 an event may end in any of `t=NANOSECONDS`, `device=cuda:0`, `address=N`,
//! `reserved=BYTES` and `tag=TEXT`. Every release reads every earlier version.
//!
//! ```
//! use tensalloc::profile::trace::{Reader, Writer};
//!
//! let mut copy = Writer::new(Vec::new())?;
//! let mut peak = 0;
//! for event in Reader::new("a 1 4096 0\na 2 64 0\nf 1\n".as_bytes()) {
//!     let event = event?;
//!     peak = peak.max(event.live);
//!     copy.write(&event)?;
//! }
//! assert_eq!(peak, 4160);
//! assert_eq!(copy.finish()?, b"v 2\na 1 4096 0\na 2 64 0\nf 1\n");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod error;
mod fields;
mod lines;
mod reader;
mod seen;
mod tag;
mod writer;

use error::Cause;
pub use error::Error;
pub use reader::Reader;
pub use writer::Writer;

/// The newest version of the format: the one that is written.
const VERSION: u64 = 2;

/// Bounds what a file with no line breaks makes the reader hold. Comments may be longer.
const MAX_LINE_BYTES: usize = 64 << 10;
