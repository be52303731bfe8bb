//! A small first-fit device that knows which of its work is ordered.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tensalloc::plan::{Arena, Replay, Run};
use tensalloc::storage::{Allocator, Block, Builder, Error, OutOfMemory, Stream};
use tensalloc::{Device, Storage};

/// Asserts that a result is an error that matches a pattern.
#[macro_export]
macro_rules! refused {
    ($result:expr, $error:pat) => {
        match $result {
            Err($error) => {}
            other => panic!("expected {}, got {other:?}", stringify!($error)),
        }
    };
}

pub const GPU: Device = Device::Cuda(9);
pub const KIB: usize = 1024;
/// The default stream, and three others.
const STREAMS: usize = 4;

/// How much of each stream's work is known to come first.
type Clock = [u32; STREAMS];

fn join(clock: &mut Clock, other: Clock) {
    *clock = std::array::from_fn(|index| clock[index].max(other[index]));
}

/// Does its work at once, and panics if a real device could have done it in another order. It orders no
/// more than `Allocator` demands: a recorded use follows only the block's last.
pub struct Mock {
    device: Device,
    memory: Storage,
    pub streams: [Stream; STREAMS],
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    /// Each block's end and last stream, by its offset.
    blocks: BTreeMap<usize, (usize, usize)>,
    /// The stream and time of each byte's last access.
    accesses: Vec<(u8, u32)>,
    clocks: [Clock; STREAMS],
    waited_for: Clock,
    freed: Clock,
    pub calls: Vec<&'static str>,
    /// Which entry of `calls` fails.
    pub fails_at: Option<usize>,
    /// Whether it fails by a panic.
    pub panics: bool,
}

impl State {
    fn call(&mut self, name: &'static str) -> Result<(), Error> {
        self.calls.push(name);
        match self.fails_at == Some(self.calls.len() - 1) {
            true if self.panics => std::panic::resume_unwind(Box::new(())),
            true => Err(Error::Backend("injected".into())),
            false => Ok(()),
        }
    }

    fn access(&mut self, bytes: Range<usize>, stream: usize) {
        let clock = &mut self.clocks[stream];
        join(clock, self.waited_for);
        clock[stream] += 1;
        for access in &mut self.accesses[bytes] {
            assert!(
                access.1 <= clock[access.0 as usize],
                "stream {stream} races with {}",
                access.0
            );
            *access = (stream as u8, clock[stream]);
        }
    }

    fn follow_last_use(&mut self, offset: usize, stream: usize) {
        let last = std::mem::replace(&mut self.blocks.get_mut(&offset).unwrap().1, stream);
        let earlier = self.clocks[last];
        join(&mut self.clocks[stream], earlier);
    }
}

impl Mock {
    pub fn new(device: Device, capacity: usize) -> Arc<Self> {
        let memory = Storage::builder().align(4096).filled(capacity, 0xdd).unwrap();
        let stream =
            |index| if index == 0 { Stream::DEFAULT } else { Stream::new(Arc::new(index)) };
        let state = Mutex::new(State { accesses: vec![(0, 0); capacity], ..State::default() });
        Arc::new(Self { device, memory, streams: std::array::from_fn(stream), state })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// The calls since this was last asked.
    pub fn calls(&self) -> String {
        std::mem::take(&mut self.state().calls).join(" ")
    }

    /// Makes one call fail, after `calls` that succeed.
    pub fn fail_after(&self, calls: usize) {
        let mut state = self.state();
        state.fails_at = Some(state.calls.len() + calls);
    }

    pub fn live(&self) -> usize {
        self.state().blocks.iter().map(|(start, (end, _))| end - start).sum()
    }

    pub fn largest_hole(&self) -> usize {
        let (mut largest, mut last_end) = (0, 0);
        for (&start, &(end, _)) in &self.state().blocks {
            (largest, last_end) = (largest.max(start - last_end), end);
        }
        largest.max(self.memory.len() - last_end)
    }

    /// Builds with the device's current allocator.
    pub fn on(&self, stream: usize) -> Builder {
        Storage::builder().device(self.device).stream(self.streams[stream].clone())
    }

    fn offset(&self, address: NonNull<u8>) -> usize {
        address.addr().get() - self.memory.as_ptr().addr()
    }

    fn access(&self, state: &mut State, start: NonNull<u8>, len: usize, stream: &Stream) {
        if self.device != Device::Host {
            state.access(self.offset(start)..self.offset(start) + len, index(stream));
        }
    }
}

fn index(stream: &Stream) -> usize {
    stream.downcast_ref().copied().unwrap_or(0)
}

// SAFETY: the blocks are disjoint parts of `memory`, and the work is done on return.
unsafe impl Allocator for Mock {
    fn device(&self) -> Device {
        self.device
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block, Error> {
        let state = &mut *self.state();
        state.call("allocate")?;
        assert!(layout.align() <= 4096);
        let mut start = 0;
        for (&next, &(end, _)) in &state.blocks {
            if start + layout.size() > next {
                start = end.next_multiple_of(layout.align());
            }
        }
        if start + layout.size() > self.memory.len() {
            return Err(OutOfMemory::new(self.device, layout.size()).into());
        }
        state.blocks.insert(start, (start + layout.size(), index(stream)));
        join(&mut state.clocks[index(stream)], state.freed);
        Ok(Block::new(NonNull::new(self.memory.as_ptr().wrapping_add(start)).unwrap(), layout))
    }

    unsafe fn deallocate(&self, block: Block, stream: &Stream) {
        let (state, offset) = (&mut *self.state(), self.offset(block.start()));
        state.calls.push("free");
        state.follow_last_use(offset, index(stream));
        self.access(state, block.start(), block.size(), stream);
        join(&mut state.freed, state.clocks[index(stream)]);
        assert_eq!(state.blocks.remove(&offset).unwrap().0, offset + block.size());
    }

    unsafe fn fill(
        &self,
        to: NonNull<u8>,
        len: usize,
        byte: u8,
        stream: &Stream,
    ) -> Result<(), Error> {
        let state = &mut *self.state();
        state.call("fill")?;
        self.access(state, to, len, stream);
        // SAFETY: the caller's contract.
        unsafe { to.write_bytes(byte, len) };
        Ok(())
    }

    unsafe fn copy(
        &self,
        from: (Device, NonNull<u8>),
        to: (Device, NonNull<u8>),
        len: usize,
        stream: &Stream,
    ) -> Result<(), Error> {
        let state = &mut *self.state();
        state.call("copy")?;
        for (_, start) in [from, to].into_iter().filter(|end| end.0 == self.device) {
            self.access(state, start, len, stream);
        }
        // SAFETY: the caller's contract.
        unsafe { to.1.copy_from_nonoverlapping(from.1, len) };
        Ok(())
    }

    unsafe fn record_use(&self, block: &Block, stream: &Stream) -> Result<(), Error> {
        let mut state = self.state();
        state.call("use")?;
        state.follow_last_use(self.offset(block.start()), index(stream));
        Ok(())
    }

    fn synchronize(&self, stream: &Stream) -> Result<(), Error> {
        if self.device == Device::Host && *stream == Stream::DEFAULT {
            // No test here queues work there. Those on the simulator do.
            return Ok(());
        }
        let state = &mut *self.state();
        join(&mut state.waited_for, state.clocks[index(stream)]);
        state.call("wait")
    }
}

/// The bytes of a storage on the host or a [`Mock`], with no wait that would hide a race.
pub fn peek(storage: &Storage) -> Vec<u8> {
    // SAFETY: both are host memory, and their work is done.
    unsafe { std::slice::from_raw_parts(storage.as_ptr(), storage.len()) }.to_vec()
}

/// Records a step and plans it.
pub fn planned<T>(arena: &Arena, step: impl FnOnce(&Run) -> T) -> Replay {
    arena.record(step).0.plan(Duration::ZERO).unwrap()
}

/// The requests that were served, that deviated and that were blocked.
pub fn counts(replay: &Replay) -> [u64; 3] {
    let stats = replay.stats();
    [stats.served, stats.deviated, stats.blocked]
}

pub fn host_arena(capacity: usize) -> (Arc<Mock>, Arena) {
    let mock = Mock::new(Device::Host, capacity);
    (mock.clone(), Arena::new(mock))
}

pub fn filled(len: usize, byte: u8) -> Storage {
    Storage::builder().filled(len, byte).unwrap()
}
