//! Buffers with their names: read from a CSV or a trace, and written with their offsets.
//!
//! The fuzzers include this module, so it uses nothing else of the command.

mod from_csv;
mod from_trace;
mod rows;

use std::io::{self, Write};

use anyhow::{Error, Result, anyhow};
use tensalloc::plan::{Buffer, Plan, PlanError, Problem};

pub use from_csv::read_csv;
pub use from_trace::read_trace;

#[derive(Default)]
pub struct Table {
    /// Unique. They are bytes, so that an id in any encoding is written as it was read.
    ids: Vec<Box<[u8]>>,
    /// The line of the input that each buffer came from.
    lines: Vec<u64>,
    buffers: Vec<Buffer>,
    has_alignment: bool,
    pub warnings: Vec<String>,
}

impl Table {
    pub fn rows(&self) -> usize {
        self.ids.len()
    }

    pub fn id(&self, index: usize) -> &[u8] {
        &self.ids[index]
    }

    /// Moves the buffers into a problem.
    pub fn take_problem(&mut self) -> Result<Problem> {
        Problem::new(std::mem::take(&mut self.buffers)).map_err(|error| self.explain(error))
    }

    /// Names a buffer by its line and id, where the planner gave its index.
    pub fn explain(&self, error: PlanError) -> Error {
        match error {
            PlanError::Buffer { index, flaw } => {
                anyhow!("line {}: buffer {}: {flaw}", self.lines[index], quote(self.id(index)))
            }
            other => other.into(),
        }
    }

    pub fn write(&self, problem: &Problem, plan: &Plan, output: impl Write) -> io::Result<()> {
        let mut writer = csv::Writer::from_writer(output);
        let alignment = self.has_alignment.then_some("alignment");
        let header = ["id", "lower", "upper", "size"].into_iter().chain(alignment);
        writer.write_record(header.chain(["offset"]))?;
        for ((id, buffer), &offset) in self.ids.iter().zip(problem.buffers()).zip(plan.offsets()) {
            let alignment = self.has_alignment.then_some(buffer.alignment);
            let numbers = [buffer.lower, buffer.upper, buffer.size].into_iter().chain(alignment);
            writer.write_field(id)?;
            writer.write_record(numbers.chain([offset]).map(|number| number.to_string()))?;
        }
        writer.flush()
    }
}

/// A cell, for a message: short, and with nothing that a terminal would act on.
fn quote(cell: &[u8]) -> String {
    const MOST_CHARACTERS: usize = 40;
    let text = String::from_utf8_lossy(cell);
    let start: String = text.chars().take(MOST_CHARACTERS).collect();
    format!("{start:?}{}", if start.len() < text.len() { "..." } else { "" })
}
