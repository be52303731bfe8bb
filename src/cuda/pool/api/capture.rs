//! Captures on the pool's own streams, and the graphs that they make.

use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use super::stream::PoolStream;
use super::{Books, Pool, Shared};
use crate::cuda::driver::{self, CaptureMode, GraphExec, StreamRef};
use crate::cuda::order::{HeldOff, Key, StreamHandle, TimelineId, driver_stream};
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
        let capturing = Capturing::begin(self)?;
        let value = record()?;
        let exec = capturing.end()?.instantiate()?;
        Ok((Graph { exec, pool: self.pool().clone() }, value))
    }
}

/// If `stream`, which is `target` to the driver, is a pool's, no capture begins while the result lives.
fn hold_gate<'a>(stream: &'a Stream, target: StreamRef<'_>) -> Result<Option<HeldOff<'a>>, Error> {
    let Some(handle) = StreamHandle::of(stream) else {
        return Ok(None);
    };
    // First, so that neither a forked child nor a host callback takes the lock.
    let _entered = target.context().enter()?;
    Ok(Some(handle.state().gate().hold_off()))
}

impl Shared {
    /// Prepares for a fill or copy that touches the blocks at `pointers`. Another thread may have begun a
    /// capture since they were handed out, and then its graph must keep them. No capture begins on a
    /// pool's stream while the result lives.
    pub(super) fn keep_for_capture<'a>(
        &self,
        stream: &'a Stream,
        target: StreamRef<'_>,
        pointers: &[NonNull<u8>],
    ) -> Result<Option<HeldOff<'a>>, Error> {
        let held = hold_gate(stream, target)?;
        if StreamHandle::of(stream).is_some_and(|handle| handle.state().is_capturing()) {
            let mut released = Vec::new();
            let kept = {
                let Books { placer, uses } = &mut *self.lock()?;
                placer.blocks_at(pointers).into_iter().try_for_each(|id| {
                    uses.add(placer, id, stream, None).map(|users| released.extend(users))
                })
            };
            self.drop_streams(released);
            kept?;
        }
        Ok(held)
    }

    /// Fails if `stream`, which is `target` to the driver, is capturing. If it is a pool's, no capture
    /// begins while the result lives.
    pub(super) fn keep_uncaptured<'a>(
        stream: &'a Stream,
        target: StreamRef<'_>,
    ) -> Result<Option<HeldOff<'a>>, Error> {
        let held = hold_gate(stream, target)?;
        if target.is_capturing()? {
            return Err(Error::Unsupported("capturing a storage's copy to or from the host"));
        }
        Ok(held)
    }
}

/// Ends its capture however the caller leaves.
struct Capturing<'a> {
    on: &'a PoolStream,
    key: Option<Key>,
}

impl<'a> Capturing<'a> {
    fn begin(on: &'a PoolStream) -> Result<Self, Error> {
        let (state, stream) = (on.state(), on.state().stream());
        driver::unless_forked()?;
        let admission = state.gate().admit();
        let mut books = on.pool().0.lock()?;
        let placer = &mut books.placer;
        if state.is_capturing() && stream.is_capturing()? {
            return Err(Error::Unsupported("a capture inside a capture"));
        }
        placer.prepare_capture(state)?;
        admission.begin();
        // Thread-local, so that other threads' calls neither fail nor break it.
        stream.begin_capture(CaptureMode::ThreadLocal).inspect_err(|_| state.gate().end())?;
        let watched = placer.identify(stream).map(|it| placer.timelines()[it.timeline].key());
        drop(books);
        let mut this = Self { on, key: None };
        this.key = watched?;
        Ok(this)
    }

    fn end(self) -> Result<driver::Graph, Error> {
        ManuallyDrop::new(self).finish()
    }

    fn finish(&self) -> Result<driver::Graph, Error> {
        let (mut books, stream) = (self.on.pool().0.lock()?, self.on.state().stream());
        let graph = stream.end_capture();
        let is_over = || stream.is_capturing() == Ok(false);
        // Where the driver will not say, the flag stays set, and each call asks again.
        if graph.is_ok() || is_over() || stream.end_capture().is_ok() || is_over() {
            self.on.state().gate().end();
            if let Some(Key::Capture(id, _)) = self.key {
                books.placer.timelines_mut().end_capture(id);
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
        let placer = &mut shared.lock()?.placer;
        let (resolved, timelines) = (placer.resolve(stream).ok(), placer.timelines_mut());
        timelines.sync_point(resolved.map_or(TimelineId::UNKNOWN, |it| it.timeline));
        resolved.into_iter().for_each(|it| timelines.record_if_foreign(it));
        Ok(())
    }
}
