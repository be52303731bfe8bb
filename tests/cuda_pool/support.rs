use std::ffi::c_void;
use std::process::Command;
use std::{env, thread};

use cuda_sim::{Config, Schedule, Sim};
use tensalloc::Storage;
use tensalloc::cuda::Pool;
use tensalloc::internal::cuda::{Address, Context, OwnedStream, StreamRef};
use tensalloc::storage::{Builder, Error, OutOfMemory, Stream};

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

pub const MIB: usize = 1 << 20;

/// A machine on which no work runs until the host waits for it.
pub fn stalled() -> Config {
    Config { schedule: Schedule::Manual, ..Config::default() }
}

/// Runs `test` on such a machine, and checks that the pool is whole and gives everything back.
pub fn on(config: Config, test: impl FnOnce(&Sim, &Pool) -> Outcome) -> Outcome {
    let sim = Sim::new(config);
    let pool = Pool::new(0)?;
    test(&sim, &pool)?;
    sim.stop_failing();
    pool.check();
    sim.complete();
    drop(pool);
    assert_no_memory_is_held(&sim);
    Ok(())
}

/// [`on`] a stalled device with virtual memory management, and on one without.
pub fn on_each(test: impl Fn(&Sim, &Pool) -> Outcome) -> Outcome {
    [true, false].into_iter().try_for_each(|vmm| on(Config { vmm, ..stalled() }, &test))
}

#[track_caller]
pub fn assert_no_memory_is_held(sim: &Sim) {
    let left = sim.stats();
    let memory = [left.handles, left.mappings, left.reservations, left.allocations];
    assert_eq!((memory, sim.physical_bytes(0)), ([0; 4], 0), "{left:?}");
}

/// What the pool still holds after a trim.
pub fn trimmed(pool: &Pool) -> usize {
    pool.trim();
    pool.stats().resident
}

pub fn builder(pool: &Pool, stream: Stream) -> Builder {
    Storage::builder().allocator(std::sync::Arc::new(pool.clone())).stream(stream)
}

pub fn download(storage: &Storage) -> Outcome<Vec<u8>> {
    Ok(Storage::builder().copy_of(storage)?.as_slice()?.to_vec())
}

/// Makes a block, writes it and frees it. Returns where it was.
pub fn scratch(builder: &Builder, len: usize) -> Outcome<usize> {
    Ok(builder.zeroed(len)?.as_ptr().addr())
}

#[track_caller]
pub fn shortage<T>(result: Result<T, Error>) -> OutOfMemory {
    match result.err() {
        Some(Error::OutOfMemory(shortage)) => shortage,
        other => panic!("{other:?} is not out of memory"),
    }
}

/// Queues a write, of which the pool is told nothing.
pub fn write(stream: *mut c_void, block: *mut u8, len: usize) -> Outcome {
    // SAFETY: the simulator checks the handle and the access.
    unsafe {
        StreamRef::new(Context::open(0)?, stream).fill(Address(block.addr() as u64), len, 1)
    }?;
    Ok(())
}

/// A stream that a pool knows by its handle alone.
pub struct Foreign(OwnedStream);

impl Foreign {
    pub fn new() -> Outcome<Self> {
        Ok(Self(OwnedStream::new(Context::open(0)?)?))
    }

    pub fn driver(&self) -> StreamRef<'_> {
        self.0.as_ref()
    }

    pub fn handle(&self) -> *mut c_void {
        self.driver().handle()
    }
}

/// Makes a block by pointer, and writes it.
pub fn allocate(pool: &Pool, stream: *mut c_void, len: usize) -> Outcome<*mut u8> {
    // SAFETY: the simulator checks the handle.
    let block = unsafe { pool.allocate_raw(len, stream) }?;
    write(stream, block, len)?;
    Ok(block)
}

pub fn record(pool: &Pool, block: *mut u8, stream: *mut c_void) -> Result<(), Error> {
    // SAFETY: the simulator checks the handle.
    unsafe { pool.record_stream(block, stream) }
}

pub fn free(pool: &Pool, block: *mut u8) -> Result<(), Error> {
    // SAFETY: the simulator checks later accesses.
    unsafe { pool.free_raw(block) }
}

/// As [`scratch`], by pointer.
pub fn scratch_raw(pool: &Pool, stream: *mut c_void, len: usize) -> Outcome<*mut u8> {
    let block = allocate(pool, stream, len)?;
    free(pool, block)?;
    Ok(block)
}

/// Runs the calling test's `body` in a process of its own, which must also exit cleanly.
pub fn alone(body: impl FnOnce() -> Outcome) -> Outcome {
    const MARK: &str = "TENSALLOC_TEST_ALONE";
    if env::var_os(MARK).is_some() {
        return body();
    }
    let mut command = Command::new(env::current_exe()?);
    command.args(["--exact", thread::current().name().expect("a test's thread")]).env(MARK, "1");
    let output = command.output()?;
    let printed = String::from_utf8([output.stdout, output.stderr].concat())?;
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
    Ok(())
}
