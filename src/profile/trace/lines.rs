//! Splits input into lines, however it was saved, in bounded memory.

use std::io::{self, BufRead};

use super::{Cause, MAX_LINE_BYTES};

const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

/// How files that are often mistaken for a trace begin.
const SIGNATURES: [(&[u8], &str); 6] = [
    (b"\xFF\xFE", "UTF-16"),
    (b"\xFE\xFF", "UTF-16"),
    (b"\x1F\x8B", "a gzip archive"),
    (b"\x28\xB5\x2F\xFD", "a zstd archive"),
    (b"\xFD7zXZ", "an xz archive"),
    (b"PK\x03\x04", "a zip archive"),
];

#[derive(Debug)]
pub struct Lines<R> {
    input: R,
    /// The current line, up to its first `#` or NUL.
    text: Vec<u8>,
    number: u64,
    after_carriage_return: bool,
    /// Whether a NUL starts a comment, as it does in a heap recording. Otherwise it is an error.
    pub allow_nul: bool,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R) -> Self {
        Self { input, text: Vec::new(), number: 0, after_carriage_return: false, allow_nul: false }
    }

    /// The number of the current line.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The current line, without its comment.
    pub fn text(&self) -> Result<&str, Cause> {
        let text = self.text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.text);
        str::from_utf8(text).map_err(|_| self.not_text("binary data or another encoding"))
    }

    /// Moves past the next LF, CRLF or CR. Returns `false` at the end of the input.
    pub fn advance(&mut self) -> Result<bool, Cause> {
        self.text.clear();
        self.number += 1;
        let mut in_comment = false;
        loop {
            let buffer = match self.input.fill_buf() {
                Ok([]) => return Ok(!self.text.is_empty()),
                Ok(buffer) => buffer,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(Cause::Io(error)),
            };
            if std::mem::take(&mut self.after_carriage_return) && buffer[0] == b'\n' {
                self.input.consume(1);
                continue;
            }
            let stop = buffer.iter().position(|&byte| match byte {
                b'\n' | b'\r' => true,
                b'#' | 0 => !in_comment,
                _ => false,
            });
            let length = stop.unwrap_or(buffer.len());
            let stopped_at = buffer.get(length).copied();
            if !in_comment {
                if self.text.len() + length > MAX_LINE_BYTES {
                    return Err(Cause::LineTooLong);
                }
                self.text.extend_from_slice(&buffer[..length]);
            }
            self.input.consume(length + usize::from(stopped_at.is_some()));
            match stopped_at {
                None => {}
                Some(0) if !self.allow_nul => return Err(self.not_text("binary data or UTF-16")),
                Some(b'#' | 0) => in_comment = true,
                Some(end) => {
                    self.after_carriage_return = end == b'\r';
                    return Ok(true);
                }
            }
        }
    }

    fn not_text(&self, otherwise: &'static str) -> Cause {
        let known = SIGNATURES.iter().find(|(start, _)| self.text.starts_with(start));
        Cause::NotText(known.map_or(otherwise, |&(_, kind)| kind))
    }
}
