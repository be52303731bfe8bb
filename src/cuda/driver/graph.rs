//! The graphs that captures make.

use core::ffi::c_void;
use core::ptr;

use cudarc::driver::sys;

use super::error::Result;
use super::library::call;
use super::{Context, StreamRef};

/// What a capture recorded.
#[derive(Debug)]
pub struct Graph {
    pub(super) raw: sys::CUgraph,
    pub(super) context: Context,
}

// SAFETY: any one thread at a time may use a graph.
unsafe impl Send for Graph {}

impl Graph {
    /// The `CUgraph`.
    pub fn handle(&self) -> *mut c_void {
        self.raw.cast()
    }

    /// Prepares the graph for launching. The result does not need the graph.
    pub fn instantiate(&self) -> Result<GraphExec> {
        let (mut raw, context) = (ptr::null_mut(), self.context);
        context.run_relaxed(|| {
            // SAFETY: the graph is alive, and `raw` is writable.
            unsafe { call!(cuGraphInstantiateWithFlags(&mut raw, self.raw, 0)) }
        })?;
        Ok(GraphExec { raw, context })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle again.
        let _ = self.context.run_relaxed(|| unsafe { call!(cuGraphDestroy(self.raw)) });
    }
}

/// A graph that is ready to launch.
#[derive(Debug)]
pub struct GraphExec {
    raw: sys::CUgraphExec,
    context: Context,
}

// SAFETY: any one thread at a time may use a graph.
unsafe impl Send for GraphExec {}

impl GraphExec {
    /// The `CUgraphExec`.
    pub fn handle(&self) -> *mut c_void {
        self.raw.cast()
    }

    /// Queues the graph's work on `stream`.
    ///
    /// # Safety
    ///
    /// The memory that the graph uses is the caller's to use so until the work is done.
    pub unsafe fn launch(&self, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the caller's contract; both handles are alive.
        stream.context().run(|| unsafe { call!(cuGraphLaunch(self.raw, stream.raw())) })
    }
}

impl Drop for GraphExec {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle again. Launches in flight complete first.
        let _ = self.context.run_relaxed(|| unsafe { call!(cuGraphExecDestroy(self.raw)) });
    }
}
