//! A block that only grows, for models that take turns.

use core::alloc::Layout;
use core::fmt;
use std::sync::Arc;

use super::recorder::Recorder;
use super::region::{Region, Reports};
use super::server::Server;
use super::{Lease, LeaseError, Recording, Replay, Run};
use crate::plan::planner::{Plan, Problem};
use crate::storage::{ALIGN, Allocator, Error, Stream, block, out_of_memory};

/// One block of an [`Allocator`], as large as the largest model that has used it.
///
/// A model either takes a [`Lease`] for the buffers of a plan, or is [recorded](Self::record) and
/// [replayed](Self::replay). Storages may outlive the arena: the block goes back with the last.
///
/// The arena grows by taking a new block, and the old block stays until its last storage is dropped. So
/// that an output which you keep does not hold the old block, copy it outside the run.
///
/// ```
/// use std::sync::Arc;
/// use std::time::Duration;
/// use tensalloc::plan::{Arena, Run};
/// use tensalloc::{Storage, Tensalloc};
///
/// let model = |width| move |_: &Run| Storage::zeroed(width).map(drop);
///
/// let mut arena = Arena::new(Arc::new(Tensalloc));
/// for width in [4096, 1024] {
///     let replay = arena.record(model(width)).0.plan(Duration::ZERO)?;
///     arena.replay(&replay, model(width))??;
///     assert_eq!(arena.capacity(), 4096);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// A model borrows the arena mutably, so two cannot run in it together. Threads share one in a `Mutex`.
///
/// ```compile_fail,E0499
/// # use tensalloc::plan::{Arena, Plan, Problem};
/// fn both(arena: &mut Arena, problem: &Problem, plan: &Plan) {
///     let first = arena.lease(problem, plan).unwrap();
///     let second = arena.lease(problem, plan).unwrap();
///     first.zeroed(0).unwrap();
/// }
/// ```
///
/// # Streams
///
/// A *slot* is the range of the block that a plan gives to one request. Reusing a slot on the same
/// stream costs no driver call. When a slot passes to another stream, the GPU makes the new stream wait
/// for the old one, and the host goes on. The pool knows the arena only as one block, and orders all
/// the uses of it that it is told of. So the new stream also waits for every other stream that has ever
/// given or received a slot. If streams should overlap, give each its own [worker](Run::enter), since
/// workers share no slots.
///
/// - Name every other stream that uses a storage with `Storage::record_use`, as usual.
/// - Keep a raw stream valid until the arena's block is freed.
/// - Host memory that is not the heap's may be pinned. In an arena of such memory, the host waits for a
///   slot's streams before it reuses the slot.
///
/// # Graphs
///
/// A CUDA graph uses its slots again at each launch. So for the rest of the run that captured the
/// graph, only captured work gets those slots, and the next run takes a new block. Graphs from one run
/// or one lease share slots: launch them in the order of their capture, as with PyTorch's graphs that
/// share a pool.
pub struct Arena {
    region: Arc<Region>,
}

impl Arena {
    /// An arena with no block yet, on the default stream.
    pub fn new(allocator: Arc<dyn Allocator>) -> Self {
        Self::on_stream(allocator, Stream::DEFAULT)
    }

    /// An arena whose block is allocated and freed on `stream`. Its storages may be on any.
    pub fn on_stream(allocator: Arc<dyn Allocator>, stream: Stream) -> Self {
        Self { region: Region::empty(allocator, stream) }
    }

    /// The size of the block, in bytes.
    pub fn capacity(&self) -> usize {
        self.region.layout().size()
    }

    /// Makes the block at least `size` bytes, aligned to `align` and to [`ALIGN`]. A model that needs no
    /// more than that never makes the arena call its allocator, unless a graph has captured the block:
    /// the arena then leaves it to the graph, and takes another.
    ///
    /// Growing takes a new block. The old one is freed first, or with the last storage that is in it.
    /// After a failure the arena has its old capacity, unless another thread took that memory meanwhile.
    pub fn reserve(&mut self, size: usize, align: usize) -> Result<(), Error> {
        let (old, asked) = (self.region.layout(), block::layout(size, align)?);
        let new = block::layout(size.max(old.size()), asked.align().max(old.align()).max(ALIGN))?;
        let is_captured = self.region.is_captured();
        if new == old && !is_captured || new.size() == 0 {
            return Ok(());
        }
        let (allocator, stream) = (self.region.allocator().clone(), self.region.home().clone());
        if is_captured || Arc::strong_count(&self.region) == 1 {
            self.region = Region::empty(allocator.clone(), stream.clone());
        }
        let mut take = |layout: Layout| {
            if self.region.layout() != layout {
                self.region = Region::new(&allocator, layout, &stream, Reports::HandOvers)?;
            }
            Ok(())
        };
        let grown = out_of_memory::retrying(&*allocator, new.size(), &stream, || take(new));
        grown.inspect_err(|_| _ = take(old))
    }

    /// Grows to fit `plan`, which was made for `problem`, and hands out its buffers.
    pub fn lease<'a>(
        &'a mut self,
        problem: &'a Problem,
        plan: &'a Plan,
    ) -> Result<Lease<'a>, LeaseError> {
        let layout = Lease::layout(problem, plan)?;
        self.reserve(layout.size(), layout.align())?;
        Ok(Lease::new(&self.region, problem, plan))
    }

    /// Runs `step` on the arena's allocator, and notes the storages that it makes on that device: those
    /// of this thread and of the workers that [enter](Run::enter), unless they name an allocator.
    ///
    /// That includes a `cuda::Buffer`. It does not include a `Vec`, a `Box`, a storage's small header,
    /// or the resizing or copy-on-write of a storage that is older than the run.
    pub fn record<T>(&self, step: impl FnOnce(&Run) -> T) -> (Recording, T) {
        let recorder = Arc::new(Recorder::new(self.region.allocator().clone()));
        let finish = recorder.finish_on_drop();
        let output = Run::start(recorder.clone(), step);
        (finish.recording(), output)
    }

    /// Grows to fit `replay`, then runs `step` with its storages in their planned slots. An error is
    /// from growing, and `step` has not run.
    ///
    /// Requests take the recorded slots in order, and a slot serves any request that is no larger and
    /// no more aligned. A request that does not fit, or whose slot is still in use, goes to the
    /// allocator, and [`Replay::stats`] counts it. If a run adds or replaces requests, or leaves out up
    /// to four in a row, later requests still find their slots. If the sequence varies more than that,
    /// keep a [`Replay`] for each sequence; one arena serves them all.
    pub fn replay<T>(&mut self, replay: &Replay, step: impl FnOnce(&Run) -> T) -> Result<T, Error> {
        self.reserve(replay.size(), replay.align())?;
        Ok(Run::start(Arc::new(Server::new(&self.region, replay.begin_run())), step))
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena")
            .field("device", &self.region.allocator().device())
            .field("stream", self.region.home())
            .field("capacity", &self.capacity())
            .finish()
    }
}
