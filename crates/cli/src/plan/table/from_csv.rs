//! Reads `id,lower,upper,size`, as google/minimalloc has it.

use std::collections::HashMap;
use std::io::BufRead;

use anyhow::{Context, Result, bail, ensure};

use super::columns::Columns;
use super::rows::Rows;
use super::{Table, quote};

pub fn read_csv(input: impl BufRead) -> Result<Table> {
    let mut rows = Rows::new(input)?;
    let columns = Columns::find(&mut rows)?;
    let mut table = Table { has_alignment: columns.has_alignment(), ..Table::default() };
    if columns.has_offset() {
        table.warnings.push("its offsets are not kept: every buffer is placed anew".into());
    }
    while let Some((line, row)) = rows.next()? {
        columns.refuse_constraints(row, line)?;
        let (id, buffer) = columns.parse(row).with_context(|| format!("line {line}"))?;
        table.add_line(line)?;
        table.ids.push(id.into());
        table.buffers.push(buffer);
    }
    for name in columns.others() {
        // With no rows, nothing shows that it is for notes.
        ensure!(table.rows() > 0, columns.unknown(name));
        table.warnings.push(format!("column {} is taken for notes, and is not kept", quote(name)));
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
