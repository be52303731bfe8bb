//! What a replay on a device reports.

use std::fmt;
use std::time::Duration;

use serde_json::{Value, json};

use super::summary::{Size, Tally};

/// The driver calls so far that take, place or give back memory.
#[derive(Clone, Copy, Default)]
pub struct Calls {
    pub count: u64,
    /// What they would cost on an H100. Only the simulator knows.
    pub nanos: Option<u64>,
}

#[derive(Default)]
pub struct DeviceSummary {
    pub tally: Tally,
    pub time: Duration,
    pub peak_reserved: u64,
    pub stream_waits: u64,
    pub moves: u64,
    pub calls: Calls,
    pub calls_before_step: Vec<Calls>,
}

impl DeviceSummary {
    fn calls_by_step(&self) -> Vec<u64> {
        let ends = self.calls_before_step.iter().skip(1).chain([&self.calls]);
        self.calls_before_step
            .iter()
            .zip(ends)
            .map(|(start, end)| end.count - start.count)
            .collect()
    }

    /// The calls after the first step, and their mean cost in milliseconds a step.
    fn after_first_step(&self) -> Option<(u64, Option<f64>)> {
        let start = self.calls_before_step.get(1)?;
        let steps = (self.calls_before_step.len() - 1) as f64;
        let nanos = self.calls.nanos.zip(start.nanos).map(|(end, start)| end - start);
        Some((self.calls.count - start.count, nanos.map(|nanos| nanos as f64 / 1e6 / steps)))
    }

    pub fn to_json(&self) -> Value {
        let (later_calls, later_ms) = self.after_first_step().unzip();
        self.tally.to_json_with(json!({
            "peak_reserved_bytes": self.peak_reserved,
            "stream_waits": self.stream_waits,
            "moves": self.moves,
            "driver_calls": self.calls.count,
            "driver_calls_by_step": self.calls_by_step(),
            "driver_calls_after_first_step": later_calls,
            "driver_ms": self.calls.nanos.map(|nanos| nanos as f64 / 1e6),
            "driver_ms_per_step_after_first": later_ms.flatten(),
            "seconds": self.time.as_secs_f64(),
        }))
    }
}

impl fmt::Display for DeviceSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tally, .. } = self;
        writeln!(f, "allocations     {}", tally.allocations)?;
        writeln!(f, "frees           {}", tally.frees)?;
        writeln!(f, "steps           {}", tally.steps)?;
        if tally.failed_requests > 0 {
            writeln!(f, "failed          {} when recorded, not replayed", tally.failed_requests)?;
        }
        writeln!(f, "time            {:.3?}", self.time)?;
        writeln!(f, "peak requested  {}", Size(tally.peak_live))?;
        write!(f, "peak reserved   {}", Size(self.peak_reserved))?;
        if tally.peak_live > 0 {
            write!(f, ", {:.3} times that", self.peak_reserved as f64 / tally.peak_live as f64)?;
        }
        write!(f, "\nstream waits    {}\ndriver calls    {}", self.stream_waits, self.calls.count)?;
        if let Some((calls, milliseconds)) = self.after_first_step() {
            write!(f, ", {calls} of them after the first step")?;
            if let Some(milliseconds) = milliseconds {
                write!(f, ": {milliseconds:.2} ms a step at an H100's prices")?;
            }
        }
        Ok(())
    }
}
