//! Memory of another process's pool, mapped in this one.

use super::context::Context;
use super::error::Result;
use super::memory::{Address, Handle};

/// Handles that lie in a row, as they do in the process that exported them.
#[derive(Debug)]
pub struct Imported {
    context: Context,
    start: Address,
    size: usize,
    /// Those that are mapped.
    handles: Vec<Handle>,
}

impl Imported {
    /// Maps `handles` for the device of `context` and its peers.
    pub fn map(context: Context, handles: Vec<Handle>) -> Result<Self> {
        let size = handles.iter().map(Handle::size).sum();
        let start = context.reserve(size, context.granularity()?)?;
        let (mut this, mut at) = (Self { context, start, size, handles: Vec::new() }, start);
        for handle in handles {
            // SAFETY: the addresses are reserved, and nothing is mapped at these yet.
            unsafe { context.map(at, &handle) }?;
            at = at.add(handle.size());
            this.handles.push(handle);
        }
        // A device may refuse a peer that it could have on its own, once it has too many.
        // SAFETY: the mappings are this value's.
        let allow = |devices: &[u16]| unsafe { context.set_access(start, size, devices) };
        allow(&context.with_peers()?).or_else(|_| allow(&[context.ordinal()]))?;
        Ok(this)
    }

    /// The first byte.
    pub fn start(&self) -> Address {
        self.start
    }
}

impl Drop for Imported {
    /// Waits for the device, since any stream may be using the memory. If it cannot, the mapping leaks.
    fn drop(&mut self) {
        let mapped: usize = self.handles.iter().map(Handle::size).sum();
        let unmap = || {
            self.context.synchronize_beside_captures()?;
            // SAFETY: the mappings are this value's, and their work is complete.
            unsafe { self.context.unmap(self.start, mapped) }
        };
        if mapped == 0 || unmap().is_ok() {
            // SAFETY: the range is this value's, and nothing is mapped in it.
            let _ = unsafe { self.context.unreserve(self.start, self.size) };
        }
    }
}
