//! The rows of a CSV, however it was saved, each with its line, in bounded memory.

use std::io::{self, BufRead, Read};

use anyhow::{Result, ensure};
use csv::{ByteRecord, Reader, ReaderBuilder, Trim};

/// Bounds what a file with no line breaks, or a quote that is never closed, makes the reader hold.
const MAX_ROW_BYTES: u64 = 1 << 20;

/// How far in the separator is looked for.
const HEAD_BYTES: u64 = 64 << 10;

const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

/// Follows every file. An open quote shows as a row of two line ends, so the last row needs two.
const ENDING: &[u8] = b"\n\n";

pub struct Rows<'a> {
    reader: Reader<io::Take<LineEnds<Box<dyn BufRead + 'a>>>>,
    row: ByteRecord,
}

impl<'a> Rows<'a> {
    pub fn new(mut input: impl BufRead + 'a) -> Result<Self> {
        let mut head = Vec::new();
        input.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
        ensure!(
            !head.contains(&0),
            "line 1: this is UTF-16, a workbook or other binary data: save it as CSV in UTF-8"
        );
        let text = head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&head).to_vec();
        let separator = separator(&text);
        let input: Box<dyn BufRead> = Box::new(io::Cursor::new(text).chain(input).chain(ENDING));
        let reader = ReaderBuilder::new()
            .delimiter(separator)
            .has_headers(false)
            .flexible(true)
            .trim(Trim::All)
            .from_reader(LineEnds { input, after_carriage_return: false }.take(0));
        Ok(Self { reader, row: ByteRecord::new() })
    }

    /// The next row that is not blank, and its line.
    pub fn next(&mut self) -> Result<Option<(u64, &ByteRecord)>> {
        loop {
            let line = self.reader.position().line();
            self.reader.get_mut().set_limit(MAX_ROW_BYTES);
            if !self.reader.read_byte_record(&mut self.row)? {
                return Ok(None);
            }
            ensure!(
                self.reader.position().line() <= line + 1,
                "line {line}: a quote is not closed, and a cell cannot span lines"
            );
            ensure!(
                self.reader.get_ref().limit() > 0,
                "line {line}: the line is over {MAX_ROW_BYTES} bytes long: is this a CSV?"
            );
            if !self.row.as_slice().is_empty() {
                return Ok(Some((line, &self.row)));
            }
        }
    }
}

/// The first separator on the header's line. No column's name has one in it, but a title may.
fn separator(head: &[u8]) -> u8 {
    let head = String::from_utf8_lossy(head);
    let header = head.split(['\r', '\n']).find(|line| is_header(line)).unwrap_or(&head);
    let mut from_first_name = header.bytes().skip_while(|byte| !byte.is_ascii_alphabetic());
    from_first_name.find(|byte| b",;\t".contains(byte)).unwrap_or(b',')
}

/// Whether `line` looks like the header, whatever its separator.
pub fn is_header(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    ["id", "lower", "upper", "size"].iter().all(|name| line.contains(name))
}

/// Ends every line with a space and LF. The parser counts only LF, and passes over empty lines
/// unseen, so this is what makes its line numbers right. Cells are trimmed.
struct LineEnds<R> {
    input: R,
    after_carriage_return: bool,
}

impl<R: BufRead> Read for LineEnds<R> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        // With room for less than a line's end, the row's limit is all but reached.
        if let [only] = output {
            *only = b' ';
            return Ok(1);
        }
        let mut written = 0;
        while written == 0 {
            let input = self.input.fill_buf()?;
            let count = input.len().min(output.len() / 2);
            if count == 0 {
                break;
            }
            for &byte in &input[..count] {
                let text: &[u8] = match byte {
                    b'\n' if self.after_carriage_return => b"",
                    b'\n' | b'\r' => b" \n",
                    _ => &[byte],
                };
                output[written..written + text.len()].copy_from_slice(text);
                written += text.len();
                self.after_carriage_return = byte == b'\r';
            }
            self.input.consume(count);
        }
        Ok(written)
    }
}
