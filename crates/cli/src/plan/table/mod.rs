//! Buffers with their names: read from a CSV or a trace, and written with their offsets.
//!
//! The fuzzers include this module, so it uses nothing else of the command.

mod columns;
mod from_csv;
mod from_trace;
mod lifetimes;
mod number;
mod rows;

use std::alloc::{GlobalAlloc, Layout};
use std::io::{self, Write};

use anyhow::{Error, Result, anyhow, ensure};
use tensalloc::Tensalloc;
use tensalloc::plan::{Buffer, Plan, PlanError, Problem};

pub use from_csv::read_csv;
pub use from_trace::read_trace;
pub use rows::is_header;

/// The memory that a first plan takes for a buffer, with a margin.
const PLANNING_BYTES: usize = 300;

/// Reading checks for that much memory each time it has this many more rows.
const ROWS_PER_CHECK: usize = 1 << 14;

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

    /// Notes where the next buffer comes from, unless it is one too many.
    fn add_line(&mut self, line: u64) -> Result<()> {
        self.lines.push(line);
        let count = self.lines.len();
        ensure!(count <= Problem::MAX_BUFFERS, "line {line}: {}", PlanError::TooManyBuffers);
        ensure!(
            !count.is_multiple_of(ROWS_PER_CHECK) || can_allocate(count * PLANNING_BYTES),
            "line {line}: there is no memory to plan {count} buffers: plan fewer steps at once, \
             or set TENSALLOC_LIMIT or `ulimit -v` higher"
        );
        Ok(())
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

/// Whether the heap would grant this much. The planner cannot go on from a refusal of its own.
pub fn can_allocate(bytes: usize) -> bool {
    // SAFETY: the size is not zero, and the block is freed with its layout.
    Layout::array::<u8>(bytes.max(1)).is_ok_and(|layout| unsafe {
        let block = Tensalloc.alloc(layout);
        if !block.is_null() {
            Tensalloc.dealloc(block, layout);
        }
        !block.is_null()
    })
}

/// A cell, for a message: short, and with nothing that a terminal would act on.
fn quote(cell: &[u8]) -> String {
    const MOST_CHARACTERS: usize = 40;
    let text = String::from_utf8_lossy(cell);
    let start: String = text.chars().take(MOST_CHARACTERS).collect();
    format!("{start:?}{}", if start.len() < text.len() { "..." } else { "" })
}
