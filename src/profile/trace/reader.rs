//! Reads and checks a trace, one event at a time.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::iter::FusedIterator;
use std::path::Path;
use std::str::SplitWhitespace;
use std::sync::Arc;

use super::fields::{Fields, require_version_2, unexpected};
use super::lines::Lines;
use super::seen::SeenIds;
use super::{Cause, Error, VERSION, tag};
use crate::profile::ledger::{Ledger, Refusal};
use crate::profile::{Action, Block, Event};

/// The events of a trace of any version. The first error ends them.
///
/// Each free that it yields is of a live block. Its memory grows with the number of blocks live at
/// once, not with the length of the trace.
///
/// ```
/// use tensalloc::profile::trace::Reader;
///
/// let error = Reader::new("a 7 64 0\nf 7\nf 7\n".as_bytes()).find_map(Result::err).unwrap();
/// assert_eq!(error.to_string(), "line 3: double free: id 7 is already freed");
/// ```
#[derive(Debug)]
pub struct Reader<R> {
    lines: Lines<R>,
    parser: Parser,
    ended: bool,
}

impl Reader<BufReader<File>> {
    /// Opens the trace in a file.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        File::open(path).map(BufReader::new).map(Self::new)
    }
}

impl<R: BufRead> Reader<R> {
    /// Reads a trace from `input`.
    pub fn new(input: R) -> Self {
        Self { lines: Lines::new(input), parser: Parser::default(), ended: false }
    }

    /// The line of the event last returned, counting from 1.
    pub fn line(&self) -> u64 {
        self.lines.number()
    }

    fn read(&mut self) -> Result<Option<Event>, Cause> {
        while self.lines.advance()? {
            if let Some(event) = self.parser.parse(self.lines.text()?)? {
                return Ok(Some(event));
            }
            self.lines.allow_nul = self.parser.heap_recording;
        }
        Ok(None)
    }
}

impl<R: BufRead> Iterator for Reader<R> {
    type Item = Result<Event, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ended {
            return None;
        }
        let item = self.read().map_err(|cause| Error { line: self.line(), cause }).transpose();
        self.ended = !matches!(item, Some(Ok(_)));
        item
    }
}

impl<R: BufRead> FusedIterator for Reader<R> {}

/// What the lines so far mean for the next one.
#[derive(Debug, Default)]
struct Parser {
    /// Settled by the first line that is not blank or a comment.
    version: Option<u64>,
    /// The trace began in mid-run, so it frees blocks that it never allocated.
    heap_recording: bool,
    ledger: Ledger,
    seen: SeenIds,
}

impl Parser {
    fn parse(&mut self, line: &str) -> Result<Option<Event>, Cause> {
        let mut words = line.split_whitespace();
        match words.next() {
            None => Ok(None),
            Some("v") => self.header(words).map(|()| None),
            Some(letter) => self.event(letter, words),
        }
    }

    fn header(&mut self, words: SplitWhitespace<'_>) -> Result<(), Cause> {
        if self.version.is_some() {
            return Err(unexpected("v", "the version comes once, before the first event"));
        }
        let mut fields = Fields { words, usage: "v VERSION" };
        let version = match fields.number("VERSION")? {
            0 => return Err(unexpected("0", "versions start at 1")),
            version @ 1..=VERSION => *self.version.insert(version),
            newer => return Err(Cause::NewerVersion(newer)),
        };
        for word in fields.words {
            if (version, word) != (2, "heap") {
                return Err(unexpected(word, "write `v 1`, `v 2` or `v 2 heap`"));
            }
            self.heap_recording = true;
        }
        Ok(())
    }

    fn event(&mut self, letter: &str, words: SplitWhitespace<'_>) -> Result<Option<Event>, Cause> {
        let version = *self.version.get_or_insert(1);
        let (action, details) = match letter {
            "a" => {
                let mut fields = Fields { words, usage: "a ID BYTES STREAM" };
                let mut block = Block::new(fields.number("ID")?, fields.number("BYTES")?);
                block.stream = fields.number("STREAM")?;
                let details = fields.details(version)?;
                block.device = details.device.unwrap_or_default();
                (Action::Alloc(self.alloc(block)?), details)
            }
            "f" => {
                let mut fields = Fields { words, usage: "f ID" };
                let (id, details) = (fields.number("ID")?, fields.details(version)?);
                match self.ledger.free(id) {
                    Some(block) => (Action::Free(block), details),
                    None if self.heap_recording => return Ok(None),
                    None => return Err(self.seen.explain_free(id)),
                }
            }
            "o" => {
                require_version_2(letter, version)?;
                let mut fields = Fields { words, usage: "o BYTES STREAM" };
                let (bytes, stream) = (fields.number("BYTES")?, fields.number("STREAM")?);
                let details = fields.details(version)?;
                let device = details.device.unwrap_or_default();
                (Action::OutOfMemory { bytes, stream, device }, details)
            }
            "s" => (Action::Step, Fields { words, usage: "s" }.details(version)?),
            _ => {
                let advice = "a line starts with a, f, s, o or #, and spaces separate its fields";
                return Err(unexpected(letter, advice));
            }
        };
        Ok(Some(Event {
            action,
            time: details.time,
            tag: details.tag.map(read_tag).transpose()?,
            address: details.address,
            live: self.ledger.live(&action),
            reserved: details.reserved,
        }))
    }

    fn alloc(&mut self, block: Block) -> Result<Block, Cause> {
        if !self.heap_recording {
            self.seen.insert(block.id);
        }
        self.ledger.alloc(block).map_err(|refusal| match refusal {
            Refusal::IdIsLive => Cause::LiveIdReused(block.id),
            Refusal::TotalOverflows => Cause::TotalOverflow,
            Refusal::NoMemory => Cause::Io(io::ErrorKind::OutOfMemory.into()),
        })
    }
}

fn read_tag(word: &str) -> Result<Arc<str>, Cause> {
    let advice = "in a tag, % and two hexadecimal digits stand for a byte of UTF-8";
    tag::unescape(word).map(Arc::from).ok_or_else(|| unexpected(word, advice))
}
