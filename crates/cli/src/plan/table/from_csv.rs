//! Reads `id,lower,upper,size`, as google/minimalloc has it.

use std::collections::HashMap;
use std::io::BufRead;

use anyhow::{Context, Result, bail, ensure};
use csv::ByteRecord;
use tensalloc::plan::Buffer;

use super::rows::Rows;
use super::{Table, quote};

const USAGE: &str =
    "the first row must name id, lower, upper, size, perhaps alignment, and no others";

pub fn read_csv(input: impl BufRead) -> Result<Table> {
    let mut rows = Rows::new(input)?;
    let columns = loop {
        let (line, row) = rows.next()?.with_context(|| format!("line 1: no rows: {USAGE}"))?;
        // A line that tells Excel the separator.
        if !row[0].starts_with(b"sep=") {
            break Columns::new(row).with_context(|| format!("line {line}"))?;
        }
    };
    let mut table = Table { has_alignment: columns.alignment.is_some(), ..Table::default() };
    if columns.offset.is_some() {
        table.warnings.push("its offsets are not kept: every buffer is placed anew".into());
    }
    while let Some((line, row)) = rows.next()? {
        let (id, buffer) = columns.parse(row).with_context(|| format!("line {line}"))?;
        table.add_line(line)?;
        table.ids.push(id.into());
        table.buffers.push(buffer);
    }
    let mut seen = HashMap::with_capacity(table.rows());
    for (id, line) in table.ids.iter().zip(&table.lines) {
        if let Some(first) = seen.insert(id, line) {
            bail!("line {line}: id {} is already on line {first}", quote(id));
        }
    }
    refuse_totals(&table)?;
    Ok(table)
}

/// A spreadsheet's last row of sums can look like one more buffer, and a large one.
fn refuse_totals(table: &Table) -> Result<()> {
    let Some((last, others)) = table.buffers.split_last() else { return Ok(()) };
    let (id, line) = (table.id(others.len()), table.lines[others.len()]);
    let names = ["total", "totals", "grand total", "sum"];
    let is_named = names.iter().any(|name| id.eq_ignore_ascii_case(name.as_bytes()));
    let sum: u128 = others.iter().map(|buffer| u128::from(buffer.size)).sum();
    ensure!(
        !(is_named && others.len() > 1 && sum == last.size.into()),
        "line {line}: {} adds up the other rows: remove it, or rename it if it is a buffer",
        quote(id),
    );
    Ok(())
}

/// Where each column is.
struct Columns {
    id: usize,
    lower: usize,
    upper: usize,
    size: usize,
    alignment: Option<usize>,
    offset: Option<usize>,
    /// For each column, whether it has a name. Spreadsheets add empty ones.
    named: Vec<bool>,
}

impl Columns {
    fn new(header: &ByteRecord) -> Result<Self> {
        const NAMES: [&str; 6] = ["id", "lower", "upper", "size", "alignment", "offset"];
        let mut places = [None; NAMES.len()];
        for (place, cell) in header.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
            // Passing over it could drop a constraint, such as a misspelt alignment.
            let known = NAMES.iter().position(|name| cell.eq_ignore_ascii_case(name.as_bytes()));
            let known =
                known.with_context(|| format!("unknown column {}: {USAGE}", quote(cell)))?;
            ensure!(places[known].replace(place).is_none(), "two columns are {}", quote(cell));
        }
        let [id, lower, upper, size, alignment, offset] = places;
        let need = |place: Option<_>, name| place.context(format!("no column {name}: {USAGE}"));
        Ok(Self {
            id: need(id, "id")?,
            lower: need(lower, "lower")?,
            upper: need(upper, "upper")?,
            size: need(size, "size")?,
            alignment,
            offset,
            named: header.iter().map(|cell| !cell.is_empty()).collect(),
        })
    }

    fn parse<'a>(&self, row: &'a ByteRecord) -> Result<(&'a [u8], Buffer)> {
        for (place, cell) in row.iter().enumerate() {
            ensure!(
                cell.is_empty() || self.named.get(place) == Some(&true),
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

fn number(name: &str, cell: &[u8]) -> Result<u64> {
    let text = str::from_utf8(cell).unwrap_or_default().trim();
    let digits = match text.split_once(['.', ',']) {
        // Three zeros could be thousands.
        Some((whole, "0" | "00")) => whole,
        _ => text,
    };
    if !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()) {
        let overflow = || format!("{name} overflows: the most is {}", u64::MAX);
        return digits.parse().ok().with_context(overflow);
    }
    let advice = if text.starts_with('-') {
        "it cannot be negative"
    } else if text.to_ascii_uppercase().contains("E+") {
        "this form can drop digits, so format the column as a number with no decimals"
    } else {
        "write a whole number in digits, with no unit and no separator of thousands"
    };
    bail!("{name} is {}: {advice}", quote(cell))
}
