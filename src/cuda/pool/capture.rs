//! Captures on the pool's own streams, and the graphs that they make.

use core::mem::ManuallyDrop;
use core::ptr::NonNull;
use std::sync::{PoisonError, RwLockReadGuard};

use super::lane::Key;
use super::mark::LaneId;
use super::pieces::{Piece, Status};
use super::resolve::driver_stream;
use super::stream::Own;
use super::uses::Ordering;
use super::{Pool, PoolStream, Shared};
use crate::cuda::driver::{self, Address, CaptureMode, GraphExec, StreamRef};
use crate::storage::{Error, Stream};

impl PoolStream {
    /// Records the work that `record` queues on this stream as a graph, without running it.
    ///
    /// Every block that is made, used or freed on the stream meanwhile keeps its address, and goes to
    /// nobody else, until the graph and its launches are gone. Within the capture, freed blocks are
    /// reused. A storage that is made meanwhile holds arbitrary bytes until the graph has run.
    ///
    /// Work that other threads queue on the stream is recorded too. A storage's copy to or from the host
    /// is refused, because it must be complete on return; a [`PinnedBuffer`](crate::cuda::PinnedBuffer)'s
    /// can be captured.
    ///
    /// ```
    /// # #[cfg(not(target_os = "linux"))] return Ok(());
    /// # #[cfg(target_os = "linux")] let _sim = cuda_sim::Sim::new(Default::default());
    /// let stream = tensalloc::cuda::Pool::new(0)?.stream()?;
    /// let (graph, output) = stream.capture(|| stream.builder().filled(4, 7))?;
    /// // SAFETY: all work on `output` is on this stream.
    /// unsafe { graph.launch(&stream) }?;
    /// assert_eq!(tensalloc::Storage::builder().copy_of(&output)?.as_slice::<u8>()?, [7; 4]);
    /// # Ok::<(), tensalloc::storage::Error>(())
    /// ```
    pub fn capture<T>(
        &self,
        record: impl FnOnce() -> Result<T, Error>,
    ) -> Result<(Graph, T), Error> {
        let capturing = Capturing::begin(&self.own)?;
        let value = record()?;
        let exec = capturing.end()?.instantiate()?;
        Ok((Graph { exec, pool: self.own.pool.clone() }, value))
    }
}

/// If `stream`, which is `target` to the driver, is a pool's, no capture begins while the result lives.
fn hold_gate<'a>(
    stream: &'a Stream,
    target: StreamRef<'_>,
) -> Result<Option<RwLockReadGuard<'a, ()>>, Error> {
    let Some(own) = stream.downcast_ref::<Own>() else {
        return Ok(None);
    };
    // First, so that neither a forked child nor a host callback takes the lock.
    let _entered = target.context().enter()?;
    Ok(Some(own.queue.gate.read().unwrap_or_else(PoisonError::into_inner)))
}

impl Shared {
    /// Prepares for a fill or copy that touches the blocks at `pointers`. Another thread may have begun a
    /// capture since they were handed out, and then its graph must keep them. No capture begins on a
    /// pool's stream while the result lives.
    pub fn keep_for_capture<'a>(
        &self,
        stream: &'a Stream,
        target: StreamRef<'_>,
        pointers: &[NonNull<u8>],
    ) -> Result<Option<RwLockReadGuard<'a, ()>>, Error> {
        let held = hold_gate(stream, target)?;
        if stream.downcast_ref::<Own>().is_some_and(|own| own.queue.is_capturing()) {
            let mut state = self.lock()?;
            let is_touched = |piece: &Piece| {
                piece.status == Status::Taken
                    && pointers.iter().any(|&it| piece.holds(Address::of(it).0))
            };
            let touched =
                state.pieces.iter().filter_map(|(id, piece)| is_touched(piece).then_some(id));
            let forgotten = (touched.collect::<Vec<_>>().into_iter())
                .map(|id| self.add_use(&mut state, id, stream, Ordering::Callers))
                .collect::<Result<Vec<_>, _>>();
            drop(state);
            // Dropping a cudarc stream makes its context current.
            let _entered = self.context.enter();
            drop(forgotten?);
        }
        Ok(held)
    }
}

/// Fails if `stream`, which is `target` to the driver, is capturing. If it is a pool's, no capture
/// begins while the result lives.
pub fn keep_uncaptured<'a>(
    stream: &'a Stream,
    target: StreamRef<'_>,
) -> Result<Option<RwLockReadGuard<'a, ()>>, Error> {
    let held = hold_gate(stream, target)?;
    if target.is_capturing()? {
        return Err(Error::Unsupported("capturing a storage's copy to or from the host"));
    }
    Ok(held)
}

/// Ends its capture however the caller leaves.
struct Capturing<'a> {
    own: &'a Own,
    key: Option<Key>,
}

impl<'a> Capturing<'a> {
    fn begin(own: &'a Own) -> Result<Self, Error> {
        let Own { queue, pool } = own;
        driver::unless_forked()?;
        // Before the device's lock, since its readers may be waiting for the device.
        let _gate = queue.gate.write().unwrap_or_else(PoisonError::into_inner);
        let mut state = pool.0.lock()?;
        if queue.is_capturing() && queue.stream().is_capturing()? {
            return Err(Error::Unsupported("a capture inside a capture"));
        }
        // The last event until the capture ends, so that what is free now can serve meanwhile.
        state.drain(queue.lane, true);
        state.order.mark(queue.lane);
        state.order.fence(queue.lane, queue.stream())?;
        queue.set_capturing(true);
        // Thread-local, so that other threads' calls neither fail nor break it.
        let begun = queue.stream().begin_capture(CaptureMode::ThreadLocal);
        begun.inspect_err(|_| queue.set_capturing(false))?;
        let watched = state.identify(queue.stream()).map(|visit| state.order[visit.lane].key);
        drop(state);
        let mut this = Self { own, key: None };
        this.key = watched?;
        Ok(this)
    }

    fn end(self) -> Result<driver::Graph, Error> {
        ManuallyDrop::new(self).finish()
    }

    fn finish(&self) -> Result<driver::Graph, Error> {
        let Own { queue, pool } = self.own;
        let (mut state, stream) = (pool.0.lock()?, queue.stream());
        let graph = stream.end_capture();
        let is_over = || stream.is_capturing() == Ok(false);
        // Where the driver will not say, the flag stays set, and each call asks again.
        if graph.is_ok() || is_over() || stream.end_capture().is_ok() || is_over() {
            queue.set_capturing(false);
            if let Some(Key::Capture(id, _)) = self.key {
                state.order.end_capture(id);
            }
        }
        Ok(graph?)
    }
}

impl Drop for Capturing<'_> {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

/// Work that [`PoolStream::capture`] recorded. Its memory returns to the pool once it is dropped and
/// its launches are done.
#[derive(Debug)]
pub struct Graph {
    exec: GraphExec,
    pool: Pool,
}

impl Graph {
    /// Queues the recorded work on `stream`.
    ///
    /// # Safety
    ///
    /// The launch is ordered with all other work on the memory that the graph uses, as it is when all
    /// of that is on `stream`. Memory that is not the pool's, or whose use in the capture the pool was
    /// not told of, stays allocated until the launch is done.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<(), Error> {
        let shared = &*self.pool.0;
        // SAFETY: the caller's contract.
        unsafe { self.exec.launch(driver_stream(shared.context, stream)?) }?;
        // So that a trim, or the pool's end, waits for the launch.
        let state = &mut *shared.lock()?;
        let visit = shared.visit(state, stream).ok();
        state.order.mark(visit.map_or(LaneId::UNKNOWN, |visit| visit.lane));
        visit.into_iter().for_each(|visit| state.leave(visit));
        Ok(())
    }
}
