//! Reads the blocks of a trace as buffers.

use std::collections::HashMap;
use std::io::BufRead;

use anyhow::{Context, Result, bail, ensure};
use tensalloc::Device;
use tensalloc::profile::Action;
use tensalloc::profile::trace::Reader;

use super::Table;
use super::lifetimes::Lifetimes;

/// Takes the blocks of `wanted`. Without it, they must all be on one device.
pub fn read_trace(input: impl BufRead, wanted: Option<Device>) -> Result<Table> {
    let mut table = Table { has_alignment: true, ..Table::default() };
    let (mut reader, mut lifetimes) = (Reader::new(input), Lifetimes::default());
    let (mut device, mut other) = (wanted, None);
    while let Some(event) = reader.next().transpose()? {
        let (line, mut action) = (reader.line(), event.action);
        if let Action::Alloc(block) = action {
            let device = *device.get_or_insert(block.device);
            if block.device == device {
                table.add_line(line)?;
            } else if wanted.is_some() {
                // It keeps its place in time.
                (action, other) = (Action::Step, Some(block.device));
            } else {
                let both = format!("blocks are on both {device} and {}", block.device);
                bail!("line {line}: {both}, and a plan is for one: choose it with --device");
            }
        }
        lifetimes.record(&action).with_context(|| format!("line {line}"))?;
    }
    let blocks = lifetimes.finish();
    if let (Some(wanted), Some(other)) = (wanted, other) {
        ensure!(!blocks.is_empty(), "no block is on {wanted}: try --device {other}");
    }
    if blocks.windows(2).any(|pair| pair[0].0.stream != pair[1].0.stream) {
        let warning = "it has several streams: the plan holds if they keep to the trace's order";
        table.warnings.push(warning.into());
    }
    let mut uses = HashMap::<u64, u32>::with_capacity(blocks.len());
    for (block, buffer) in blocks {
        let id = match uses.entry(block.id).and_modify(|count| *count += 1).or_insert(1) {
            1 => block.id.to_string(),
            count => format!("{}_{count}", block.id),
        };
        table.ids.push(id.as_bytes().into());
        table.buffers.push(buffer);
    }
    Ok(table)
}
