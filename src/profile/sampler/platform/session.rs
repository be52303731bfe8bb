//! Starts and stops this copy's sampler, and follows the process through its forks.

use std::ffi::c_int;
use std::sync::OnceLock;
// Not `crate::sync`: the interval orders nothing. The switch orders starts and stops, and the tables'
// readiness orders their use.
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, ptr, slice};

use rustix::io::Errno;
use tensalloc_heap::global::{self, Sampler};
use tensalloc_heap::internal::global::{keeping_errno, weigh};
use tensalloc_heap::os::warn;

use super::collector::{Block, Collector};
use super::exchange::{Address, VARIABLE};
use super::mapping::Mapping;
use super::stack;
use crate::profile::sampler::calls::{self, Calls, Note};
use crate::profile::sampler::switch::Switch;

/// This copy's sampler.
pub const fn own_calls() -> Calls {
    Calls { interval: &INTERVAL, start, stop, log, allocated, freeing, set_note }
}

static HEAP_SAMPLER: Sampler = Sampler {
    interval: || INTERVAL.load(Relaxed),
    sampled: |address, size, weight| add(Block { memory: 0, address }, size, weight),
    freeing: |address| collector().is_some_and(|it| it.remove(Block { memory: 0, address })),
    size_of: |address| collector()?.size_of(Block { memory: 0, address }),
};

static INTERVAL: AtomicUsize = AtomicUsize::new(0);
/// It stays off under the command, whose sampling nothing stops.
static SWITCH: Switch = Switch::off();
/// Set by the first start, once the tables are ready. So under the command, only a forked child finds them
/// blank. Reading it never waits.
static MAPPING: OnceLock<Mapping> = OnceLock::new();
/// These two are set at load, and reading one never waits.
static COMMAND: OnceLock<Address> = OnceLock::new();
static NOTES: OnceLock<libc::pthread_key_t> = OnceLock::new();

pub fn at_load() {
    static OWN: Calls = own_calls();
    if calls::calls().is_some_and(|calls| !ptr::eq(calls.interval, &INTERVAL)) {
        return;
    }
    calls::connect(&OWN);
    // SAFETY: the handler only reads and writes atomics.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    let mut key = 0;
    // SAFETY: `key` is writable.
    if unsafe { libc::pthread_key_create(&mut key, None) } == 0 {
        NOTES.get_or_init(|| key);
    }
    // SAFETY: the call has no precondition.
    let is_privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    let variable = env::var(VARIABLE).ok().filter(|_| !is_privileged);
    if let Some(address) = variable.as_deref().and_then(Address::parse) {
        match begin_under(address) {
            // The command has ended, and this process is what the program left running.
            Ok(()) | Err(Errno::NOENT) => {}
            Err(error) => {
                warn(format_args!("process {} is not profiled: {error}", std::process::id()))
            }
        }
    }
}

extern "C" fn in_child() {
    // Before there is a mapping, the first start may be inside a `OnceLock`. The switch then stays stuck,
    // so that the child's starts are refused and do not wait for ever.
    if mapping().is_some() {
        SWITCH.after_fork(INTERVAL.load(Relaxed) != 0);
    }
}

fn mapping() -> Option<Mapping> {
    MAPPING.get().copied()
}

/// A process that cannot reach the command is left as if there were none, so it can sample for itself.
fn begin_under(command: Address) -> Result<(), Errno> {
    let mapping = Mapping::new()?;
    mapping.wipe_live_on_fork()?;
    command.join(mapping)?;
    begin(mapping, COMMAND.get_or_init(|| command).interval);
    Ok(())
}

fn begin_alone(interval: usize) -> Result<(), Errno> {
    let mapping = mapping().map_or_else(Mapping::new, Ok)?;
    mapping.clear().map(|()| begin(mapping, interval))
}

fn begin(mapping: Mapping, interval: usize) {
    stack::bind();
    Collector(mapping).begin(interval);
    mapping.readiness().set_ready();
    MAPPING.get_or_init(|| mapping);
    INTERVAL.store(interval, Relaxed);
    global::sample(Some(&HEAP_SAMPLER));
}

/// `None` while the sampler is off. Under the command, a forked child's first call gets it a log.
fn collector() -> Option<Collector> {
    let mapping = mapping().filter(|_| INTERVAL.load(Relaxed) != 0)?;
    if !mapping.readiness().is_ready() {
        let command = COMMAND.get()?;
        // Other threads take no samples until this one is done, and none ever if it fails.
        mapping.readiness().claim().then_some(())?;
        command.join(mapping).ok()?;
        Collector(mapping).begin(command.interval);
        mapping.readiness().set_ready();
    }
    Some(Collector(mapping))
}

fn add(block: Block, size: usize, weight: u64) -> bool {
    // SAFETY: the key holds null or this thread's note, whose scope is live by `set_scope`'s contract.
    let scope = unsafe {
        match NOTES.get().and_then(|&key| libc::pthread_getspecific(key).cast::<Note>().as_ref()) {
            Some(note) if note.is_muted.get() => return false,
            Some(note) => slice::from_raw_parts(note.scope.get(), note.scope_len.get()),
            None => &[],
        }
    };
    collector().is_some_and(|collector| collector.add(block, size, weight, scope))
}

extern "C" fn start(interval: usize) -> c_int {
    if COMMAND.get().is_some() {
        return 0;
    }
    let started = SWITCH.turn_on(|| begin_alone(interval)).unwrap_or(Err(Errno::BUSY));
    started.err().map_or(0, Errno::raw_os_error)
}

extern "C" fn stop() {
    SWITCH.turn_off(|| {
        INTERVAL.store(0, Relaxed);
        global::sample(None);
        // Only to give the pages back. The next start clears them again, and reports a failure.
        let _ = mapping().map(Mapping::clear);
    });
}

extern "C" fn log() -> *const u64 {
    collector().map_or(ptr::null(), |collector| collector.0.as_ptr().cast_const().cast())
}

extern "C" fn allocated(memory: u32, address: usize, size: usize) {
    if let Some(weight) = weigh(size, INTERVAL.load(Relaxed)).filter(|_| size > 0) {
        keeping_errno(|| add(Block { memory, address }, size, weight));
    }
}

extern "C" fn freeing(memory: u32, address: usize) {
    if let Some(collector) = collector() {
        collector.remove(Block { memory, address });
    }
}

unsafe extern "C" fn set_note(note: *const Note) {
    if let Some(&key) = NOTES.get() {
        // SAFETY: setting a key only stores the value.
        unsafe { libc::pthread_setspecific(key, note.cast()) };
    }
}
