//! The simulator's own symbols, for programs in any language. Each does what the [`crate::Sim`] method
//! that wraps it says. The main ones are:
//!
//! ```c
//! int cudasim_reset(const char *settings);      // a new machine; 0 is success
//! int cudasim_configure(const char *settings);  // the same, on top of CUDA_SIM and CUDA_SIM_FAIL
//! int cudasim_fail(const char *rule);           // NULL removes every rule
//! void cudasim_tick(void);
//! void cudasim_complete(void);                  // runs all queued work
//! // A field of `Stats`, or a name such as "calls:cuMem*" or "peak_physical_bytes:0".
//! uint64_t cudasim_stat(const char *name);
//! // Returns the length of the violations' lines, and takes them if they fit.
//! size_t cudasim_take_violations(char *lines, size_t room);
//! ```

use std::time::Duration;

use super::Text;
use crate::config::{Config, Setup};
use crate::model::{Handle, Mode};
use crate::process::{Locked, calls, life, locked, published, thread};
use crate::status::{Fault, Status};
use crate::violation::Kind;

/// How long a reset waits for host functions, which may be blocked for good.
const RESET_PATIENCE: Duration = Duration::from_secs(1);

fn read<T>(text: Text, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T, Status> {
    let parsed = parse(text.get().map_err(|fault| fault.status)?);
    parsed.inspect_err(|error| eprintln!("cuda-sim: {error}")).or(Err(Status::INVALID_VALUE))
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_reset(config: Text) -> Status {
    reset(read(config, str::parse::<Config>).map(Setup::from))
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_configure(settings: Text) -> Status {
    reset(read(settings, Setup::from_environment))
}

fn reset(setup: Result<Setup, Status>) -> Status {
    locked("cudasim_reset", |machine| {
        let setup = setup?;
        machine.wait_for_jobs(RESET_PATIENCE);
        machine.reset(setup);
        calls::reset();
        published::remove_streams(None);
        life::take_child_calls();
        thread::reset();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_fail(rule: Text) -> Status {
    let mut machine = Locked::new("cudasim_fail");
    match (!rule.0.is_null()).then(|| read(rule, str::parse)) {
        Some(Ok(rule)) => machine.failures.push(rule),
        Some(Err(status)) => return status,
        None => machine.failures.clear(),
    }
    published::update(&machine);
    Status::SUCCESS
}

/// As `locked`, for the controls that cannot fail.
fn control(name: &'static str, body: impl FnOnce(&mut Locked)) {
    locked(name, |machine| {
        body(machine);
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_tick() {
    control("cudasim_tick", |machine| machine.queues.tick());
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_advance(operations: u64) {
    control("cudasim_advance", |machine| machine.advance(operations));
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_complete() {
    locked("cudasim_complete", |machine| {
        machine.queues.release_all();
        machine.advance(u64::MAX);
        let ends = machine.queues.tails(None);
        machine.run_to(&ends).map(|()| machine.wait_for_jobs(Duration::MAX))
    });
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_complete_stream(stream: Handle) {
    locked("cudasim_complete_stream", |machine| {
        let queue = machine.stream(stream)?.queue;
        machine.queues.hold(queue, false);
        let end = machine.queues.tail(queue).clone();
        machine.run_to(&[end])
    });
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_hold(stream: Handle, held: i32) {
    locked("cudasim_hold", |machine| {
        machine.stream(stream).map(|stream| machine.queues.hold(stream.queue, held != 0))
    });
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_set_capacity(device: i32, bytes: u64) -> Status {
    locked("cudasim_set_capacity", |machine| {
        machine.device(device).map(|it| machine.devices[it].capacity = bytes)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_host_access(address: u64, len: u64, write: i32) {
    let mode = if write == 0 { Mode::Read } else { Mode::Write };
    locked("cudasim_host_access", |machine| machine.host_access(address, len, mode));
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_expect_private(address: u64, len: u64) {
    locked("cudasim_expect_private", |machine| {
        if len == 0 { Ok(()) } else { machine.expect_private(address, len) }
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudasim_peek(address: u64, out: *mut u8, len: usize) -> Status {
    if len == 0 {
        return Status::SUCCESS;
    }
    // SAFETY: the caller has room for `len` bytes.
    let out = unsafe { std::slice::from_raw_parts_mut(out, len) };
    Locked::new("cudasim_peek")
        .peek(address, out)
        .map_or_else(|Fault { status, .. }| status, |()| Status::SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn cudasim_stat(name: Text) -> u64 {
    let stat = |name| match name {
        "calls_after_fork" => Some(life::child_calls()),
        "pushed_contexts" => Some(thread::pushed()),
        "calls" => Some(calls::total("*")),
        "memory_calls" => Some(calls::total(calls::MEMORY_CALLS)),
        _ => name
            .strip_prefix("calls:")
            .map(calls::total)
            .or_else(|| Locked::new("cudasim_stat").stat(name)),
    };
    name.get().ok().and_then(stat).unwrap_or(u64::MAX)
}

/// Copies `text` if it fits, and returns its length.
///
/// # Safety
///
/// `out` has room for `capacity` bytes.
unsafe fn offer(text: &str, out: *mut u8, capacity: usize) -> usize {
    if (1..=capacity).contains(&text.len()) {
        // SAFETY: the caller's promise.
        unsafe { out.copy_from(text.as_ptr(), text.len()) };
    }
    text.len()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudasim_take_violations(out: *mut u8, capacity: usize) -> usize {
    let mut machine = Locked::new("a forked child");
    if let calls @ 1.. = life::take_child_calls() {
        machine.report(Kind::Fork, format!("it made {calls} driver calls"));
    }
    let text: String =
        machine.violations.iter().map(|violation| format!("{violation}\n")).collect();
    if text.len() <= capacity {
        machine.violations.clear();
    }
    // SAFETY: the caller has room for `capacity` bytes.
    unsafe { offer(&text, out, capacity) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudasim_call_counts(out: *mut u8, capacity: usize) -> usize {
    let text: String =
        calls::by_name().iter().map(|(name, count)| format!("{name} {count}\n")).collect();
    // SAFETY: the caller has room for `capacity` bytes.
    unsafe { offer(&text, out, capacity) }
}
