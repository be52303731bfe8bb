//! Traces, the profiler and heap recording, through their public calls.

#[cfg(unix)]
mod process;
mod profiler;
#[cfg(has_heap)]
mod record;
mod trace;

#[global_allocator]
static ALLOC: tensalloc::Tensalloc = tensalloc::Tensalloc;
