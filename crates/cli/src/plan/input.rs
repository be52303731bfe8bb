//! Opens the input, and tells a trace from a CSV.

use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Result, ensure};
use tensalloc::Device;

use super::table::{self, Table};
use crate::{progress, source};

/// How much is looked at to tell the format.
const HEAD_BYTES: u64 = 64 << 10;

pub fn read(path: &Path, device: Option<Device>) -> Result<Table> {
    let (input, length) = source::open(path, "one trace or CSV file")?;
    let bar = progress::bar("reading", length);
    let (mut input, mut head) = (bar.wrap_read(input), Vec::new());
    input.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    let input = BufReader::new(head.chain(input));
    let mut table = if is_csv(path, &head) {
        ensure!(device.is_none(), "--device chooses among a trace's blocks, and this is a CSV");
        table::read_csv(input)?
    } else {
        table::read_trace(input, device)?
    };
    if table.rows() == 0 {
        table.warnings.push("there are no buffers".into());
    }
    Ok(table)
}

/// The first line that is not blank or a comment decides. If it is like neither, a header below it
/// does, or the name.
fn is_csv(path: &Path, head: &[u8]) -> bool {
    let head = String::from_utf8_lossy(head);
    let lines = head.trim_start_matches('\u{feff}').split(['\r', '\n']);
    let mut lines = lines.map(|line| line.split('#').next().unwrap_or(line).trim());
    let line = lines.find(|line| !line.is_empty()).unwrap_or_default();
    let is_event = matches!(line.split_whitespace().next(), Some("a" | "f" | "s" | "o" | "v"));
    let is_header = line.contains([',', ';', '\t']) && !line.contains('\u{fffd}');
    let is_named = path.extension().is_some_and(|it| it.eq_ignore_ascii_case("csv"));
    !is_event && (is_header || is_named || lines.any(table::is_header))
}
