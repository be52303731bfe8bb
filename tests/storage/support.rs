//! An allocator and an owner that keep count, and a process to oneself.

use std::alloc::Layout;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{env, thread};

use tensalloc::storage::{Allocator, Block, Builder, Error, OutOfMemory, Stream, Usage};
use tensalloc::{Device, Storage, Tensalloc};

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

/// Runs `body` in a new process, for a test that changes or depends on the state of the whole one.
pub fn alone(body: impl FnOnce()) {
    const ALONE: &str = "STORAGE_TEST_IS_ALONE";
    if env::var_os(ALONE).is_some() {
        return body();
    }
    let mut test = Command::new(env::current_exe().unwrap());
    test.args(["--exact", thread::current().name().unwrap()]);
    let output = test.env(ALONE, "1").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{}\n{report}", output.status);
}

/// The heap with a capacity. Its blocks start out dirty, and it checks the context that comes back.
pub struct Meter {
    capacity: usize,
    live: AtomicUsize,
    calls: AtomicUsize,
}

impl Meter {
    pub fn new() -> Arc<Self> {
        Self::with_capacity(usize::MAX)
    }

    pub fn with_capacity(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, live: AtomicUsize::new(0), calls: AtomicUsize::new(0) })
    }

    pub fn builder(self: &Arc<Self>) -> Builder {
        Storage::builder().allocator(self.clone())
    }

    pub fn live(&self) -> usize {
        self.live.load(SeqCst)
    }

    /// How often `allocate` was called.
    pub fn calls(&self) -> usize {
        self.calls.load(SeqCst)
    }
}

// SAFETY: every block is `Tensalloc`'s.
unsafe impl Allocator for Meter {
    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block, Error> {
        self.calls.fetch_add(1, SeqCst);
        if layout.size() > self.capacity - self.live() {
            return Err(OutOfMemory::new(Device::Host, layout.size()).into());
        }
        let block = Tensalloc.allocate(layout, stream)?;
        self.live.fetch_add(layout.size(), SeqCst);
        let start = block.start().as_ptr();
        // SAFETY: the block is new.
        unsafe { start.write_bytes(0xdd, layout.size()) };
        Ok(block.with_context(start.cast()))
    }

    unsafe fn deallocate(&self, block: Block, stream: &Stream) {
        assert_eq!(block.context(), block.start().as_ptr().cast());
        self.live.fetch_sub(block.size(), SeqCst);
        // SAFETY: the caller's contract.
        unsafe { Tensalloc.deallocate(block, stream) }
    }

    fn usage(&self) -> Usage {
        Usage::new(self.live(), 0)
    }
}

/// Bytes that run a function when they are dropped.
pub struct OnDrop<F: FnMut()>(pub Vec<u8>, pub F);

impl<F: FnMut()> AsMut<[u8]> for OnDrop<F> {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.1)();
    }
}

pub fn bytes(storage: &Storage) -> &[u8] {
    storage.as_slice().unwrap()
}
