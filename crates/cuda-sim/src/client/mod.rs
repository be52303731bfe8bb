//! The Rust side of the control symbols.

mod library;

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use library::{library, link_dir};

use crate::{Config, Failure, Violation};
use library::*;

/// A `CUstream` or a host address, as a pointer or a number.
pub trait Address {
    /// Its value.
    fn address(self) -> usize;
}

impl Address for usize {
    fn address(self) -> usize {
        self
    }
}

impl<T> Address for *mut T {
    fn address(self) -> usize {
        self.addr()
    }
}

impl<T> Address for *const T {
    fn address(self) -> usize {
        self.addr()
    }
}

macro_rules! stats {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Totals since the reset, and how many objects are alive.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Stats {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Sim {
            /// The current figures.
            pub fn stats(&self) -> Stats {
                Stats { $($name: self.stat(stringify!($name)),)* }
            }
        }
    };
}

stats! {
    /// Driver calls.
    calls,
    /// Calls that take, place or give back memory.
    memory_calls,
    /// What those would have cost on an H100.
    memory_nanos,
    /// Calls that wait for the device, whether or not it was busy.
    host_waits,
    /// Calls that a [`Failure`] failed.
    injected,
    /// Violations, taken or not.
    violations,
    /// Operations that are queued.
    pending,
    /// Streams, without the default ones.
    streams,
    /// Events.
    events,
    /// Graphs and their executables.
    graphs,
    /// Pieces of memory from `cuMemCreate`.
    handles,
    /// Mappings of those.
    mappings,
    /// Reserved address ranges.
    reservations,
    /// Blocks from `cuMemAlloc` and from the driver's pools.
    allocations,
    /// Bytes of pinned and registered host memory.
    pinned_bytes,
}

/// The simulator, taken by one test at a time. Make it before anything that calls the driver.
///
/// Dropping it panics if a violation has not been taken, or if its thread has pushed a context and
/// not popped it.
#[must_use]
pub struct Sim {
    _turn: MutexGuard<'static, ()>,
}

impl Sim {
    /// Waits for its turn, loads the simulator if need be, and resets it.
    ///
    /// Only the primary contexts outlive a reset. Other handles then give `INVALID_HANDLE`.
    pub fn new(config: Config) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the text outlives the call.
        let status = unsafe { cudasim_reset(text(config).as_ptr()) };
        assert_eq!(status, 0, "bad configuration {config:?}");
        Self { _turn: turn }
    }

    /// Moves the clock of [`Schedule::Lag`](crate::Schedule::Lag) on by one.
    pub fn tick(&self) {
        // SAFETY: it takes no pointer.
        unsafe { cudasim_tick() }
    }

    /// Runs up to this many operations, on random streams that are not held.
    pub fn advance(&self, operations: u64) {
        // SAFETY: it takes no pointer.
        unsafe { cudasim_advance(operations) }
    }

    /// Runs all queued work, and waits for host functions and destructors. The program has no
    /// proof of that until it asks the driver.
    pub fn complete(&self) {
        // SAFETY: it takes no pointer.
        unsafe { cudasim_complete() }
    }

    /// Runs a stream's work, and what that waits for.
    pub fn complete_stream(&self, stream: impl Address) {
        // SAFETY: the simulator checks the handle.
        unsafe { cudasim_complete_stream(stream.address()) }
    }

    /// Stops a stream until it is released, completed or waited for.
    pub fn hold(&self, stream: impl Address) {
        // SAFETY: the simulator checks the handle.
        unsafe { cudasim_hold(stream.address(), 1) }
    }

    /// Lets a held stream go on.
    pub fn release(&self, stream: impl Address) {
        // SAFETY: the simulator checks the handle.
        unsafe { cudasim_hold(stream.address(), 0) }
    }

    /// Adds a rule that fails calls.
    pub fn fail(&self, failure: Failure) {
        check_pattern(&failure.calls);
        check_pattern(&failure.except);
        // SAFETY: the text outlives the call.
        assert_eq!(unsafe { cudasim_fail(text(&failure).as_ptr()) }, 0, "bad rule {failure:?}");
    }

    /// Removes every such rule.
    pub fn stop_failing(&self) {
        // SAFETY: null is allowed.
        unsafe { cudasim_fail(std::ptr::null()) };
    }

    /// How many calls matched a pattern, as [`Failure`] defines one.
    pub fn calls(&self, pattern: &str) -> u64 {
        let pattern = pattern.replace(' ', "");
        check_pattern(&pattern);
        self.stat(&format!("calls:{pattern}"))
    }

    /// How often each entry point was called, if at all.
    pub fn call_counts(&self) -> BTreeMap<String, u64> {
        let entry = |line: &str| {
            line.split_once(' ').and_then(|(name, count)| Some((name.into(), count.parse().ok()?)))
        };
        read(cudasim_call_counts)
            .lines()
            .map(|line| entry(line).expect("a name and a count"))
            .collect()
    }

    /// The bytes of a device that are in use.
    pub fn physical_bytes(&self, device: usize) -> u64 {
        self.stat(&format!("physical_bytes:{device}"))
    }

    /// The most that were in use at once.
    pub fn peak_physical_bytes(&self, device: usize) -> u64 {
        self.stat(&format!("peak_physical_bytes:{device}"))
    }

    /// Changes a device's size, as another process on it would.
    pub fn set_capacity(&self, device: usize, bytes: u64) {
        // SAFETY: it takes no pointer.
        let status = unsafe { cudasim_set_capacity(device as i32, bytes) };
        assert_eq!(status, 0, "there is no device {device}");
    }

    /// Declares that the CPU reads or writes pinned memory now, which may race with a copy.
    pub fn host_access(&self, pointer: impl Address, len: usize, write: bool) {
        // SAFETY: the pointer is not followed.
        unsafe { cudasim_host_access(pointer.address(), len, write.into()) }
    }

    /// Declares that device memory has a new owner, which is a violation if a live graph uses it.
    pub fn expect_private(&self, address: u64, len: usize) {
        // SAFETY: the simulator checks the address.
        unsafe { cudasim_expect_private(address, len) }
    }

    /// What device memory holds now. It is not an access, and waits for nothing.
    pub fn peek(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        // SAFETY: there is room for `len` bytes.
        let status = unsafe { cudasim_peek(address, bytes.as_mut_ptr(), len) };
        assert_eq!(status, 0, "no memory at {address:#x}");
        bytes
    }

    /// The violations since they were last taken.
    pub fn take_violations(&self) -> Vec<Violation> {
        read(cudasim_take_violations)
            .lines()
            .map(|line| Violation::parse(line).expect("a violation"))
            .collect()
    }

    /// Panics if there are violations to take.
    #[track_caller]
    pub fn assert_clean(&self) {
        let violations = self.take_violations();
        let first: String =
            violations.iter().take(10).map(|violation| format!("\n  {violation}")).collect();
        assert!(
            violations.is_empty(),
            "{} violations of the driver's rules:{first}",
            violations.len()
        );
    }

    fn stat(&self, name: &str) -> u64 {
        // SAFETY: the text outlives the call.
        let value = unsafe { cudasim_stat(text(name).as_ptr()) };
        assert_ne!(value, u64::MAX, "there is no {name}");
        value
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        self.stop_failing();
        if std::thread::panicking() {
            self.take_violations()
                .iter()
                .take(10)
                .for_each(|violation| eprintln!("cuda-sim: {violation}"));
            return;
        }
        self.assert_clean();
        // An injected failure may have been that of the pop.
        assert!(
            self.stat("pushed_contexts") == 0 || self.stat("injected") > 0,
            "a context was pushed and not popped"
        );
    }
}

fn text(value: impl ToString) -> CString {
    CString::new(value.to_string()).expect("the text has no NUL")
}

fn read(source: unsafe fn(*mut u8, usize) -> usize) -> String {
    let mut bytes = Vec::new();
    loop {
        // SAFETY: it writes at most the length that it is given.
        let len = unsafe { source(bytes.as_mut_ptr(), bytes.len()) };
        let fitted = len <= bytes.len();
        bytes.resize(len, 0);
        if fitted {
            return String::from_utf8(bytes).expect("the simulator writes UTF-8");
        }
    }
}

/// A misspelt name would make a test pass for nothing.
fn check_pattern(pattern: &str) {
    for name in pattern.split(',').filter(|name| !name.is_empty() && !name.ends_with('*')) {
        let exists =
            ["", "_v2"].iter().any(|version| symbol(&text(format!("{name}{version}"))).is_some());
        assert!(
            exists && !name.contains("_v"),
            "`{name}` is not a simulated call, named without its version"
        );
    }
}
