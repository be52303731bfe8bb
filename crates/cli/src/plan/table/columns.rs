//! A CSV's header, and the buffer that it makes of a row.

use anyhow::{Context, Result, bail, ensure};
use csv::ByteRecord;
use tensalloc::plan::Buffer;

use super::number::number;
use super::quote;
use super::rows::Rows;

const NAMES: [&str; 6] = ["id", "lower", "upper", "size", "alignment", "offset"];

const USAGE: &str = "the first row must name id, lower, upper, size and perhaps alignment";

/// The most rows above the header, such as a title or the date of an export.
const MAX_TITLE_ROWS: usize = 32;

/// Where each column is.
pub struct Columns {
    /// The header's line.
    line: u64,
    /// Spreadsheets add columns whose name is empty.
    names: ByteRecord,
    id: usize,
    lower: usize,
    upper: usize,
    size: usize,
    alignment: Option<usize>,
    offset: Option<usize>,
    /// Those that have some other name.
    others: Vec<usize>,
}

impl Columns {
    /// Reads up to the header: the first row with two of the [`NAMES`].
    pub fn find(rows: &mut Rows<'_>) -> Result<Self> {
        let mut fault = None;
        for _ in 0..=MAX_TITLE_ROWS {
            let Some((line, row)) = rows.next()? else { break };
            if row.iter().filter_map(known).count() >= 2 {
                return Self::new(row, line).with_context(|| format!("line {line}"));
            }
            let first = row.iter().find(|cell| !cell.is_empty()).unwrap_or_default();
            fault.get_or_insert_with(|| match known(first) {
                Some(_) => format!("line {line}: columns are missing: {USAGE}"),
                None => unknown(first, line),
            });
            // Passing over a row with a lifetime and a size could lose a buffer.
            if row.iter().filter(|cell| is_numeric(cell)).count() >= 3 {
                break;
            }
        }
        bail!(fault.unwrap_or_else(|| format!("line 1: no rows: {USAGE}")))
    }

    fn new(header: &ByteRecord, line: u64) -> Result<Self> {
        let (mut places, mut others) = ([None; NAMES.len()], Vec::new());
        for (place, cell) in header.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
            match known(cell) {
                Some(name) => {
                    let earlier = places[name].replace(place);
                    ensure!(earlier.is_none(), "two columns are {}", quote(cell));
                }
                None => others.push(place),
            }
        }
        let [id, lower, upper, size, alignment, offset] = places;
        let need = |place: Option<_>, name| place.context(format!("no column {name}: {USAGE}"));
        Ok(Self {
            line,
            names: header.clone(),
            id: need(id, "id")?,
            lower: need(lower, "lower")?,
            upper: need(upper, "upper")?,
            size: need(size, "size")?,
            alignment,
            offset,
            others,
        })
    }

    pub fn has_alignment(&self) -> bool {
        self.alignment.is_some()
    }

    pub fn has_offset(&self) -> bool {
        self.offset.is_some()
    }

    /// The names of the columns that mean nothing to a plan.
    pub fn others(&self) -> impl Iterator<Item = &[u8]> {
        self.others.iter().map(|&place| &self.names[place])
    }

    /// The refusal of one of those.
    pub fn unknown(&self, name: &[u8]) -> String {
        unknown(name, self.line)
    }

    /// Fails if one of those holds a number. Passing over it could drop a constraint, such as a
    /// misspelt alignment.
    pub fn refuse_constraints(&self, row: &ByteRecord, line: u64) -> Result<()> {
        match self.others.iter().find(|&&place| row.get(place).is_some_and(is_numeric)) {
            Some(&place) => bail!(
                "{}; this one has {} on line {line}, which might be a constraint: rename the \
                 column, or remove it",
                self.unknown(&self.names[place]),
                quote(&row[place]),
            ),
            None => Ok(()),
        }
    }

    pub fn parse<'a>(&self, row: &'a ByteRecord) -> Result<(&'a [u8], Buffer)> {
        for (place, cell) in row.iter().enumerate() {
            ensure!(
                cell.is_empty() || self.names.get(place).is_some_and(|name| !name.is_empty()),
                "{} is in column {}, which has no name: is there a separator too many?",
                quote(cell),
                place + 1,
            );
        }
        let cell = |place| row.get(place).filter(|cell| !cell.is_empty());
        let need = |place, name| cell(place).with_context(|| format!("{name} is missing"));
        let id = need(self.id, "id")?;
        let field = |place, name| number(name, need(place, name)?);
        let lifetime = field(self.lower, "lower")?..field(self.upper, "upper")?;
        let buffer = Buffer::new(lifetime, field(self.size, "size")?);
        let alignment = self.alignment.and_then(cell).map(|cell| number("alignment", cell));
        Ok((id, buffer.aligned(alignment.unwrap_or(Ok(1))?)))
    }
}

/// Which of the [`NAMES`] `cell` is.
fn known(cell: &[u8]) -> Option<usize> {
    NAMES.iter().position(|name| cell.eq_ignore_ascii_case(name.as_bytes()))
}

/// Loosely, so that `64 B` and `0x40` count.
fn is_numeric(cell: &[u8]) -> bool {
    cell.first().is_some_and(u8::is_ascii_digit)
}

fn unknown(name: &[u8], line: u64) -> String {
    format!("line {line}: unknown column {}: {USAGE}", quote(name))
}
