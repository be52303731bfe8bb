//! Traces, the profiler and heap recording, through their public calls.

mod trace;
