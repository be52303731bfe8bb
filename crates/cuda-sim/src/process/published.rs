//! Copies of a few facts about the machine, for the calls that take no lock.
//!
//! They are written under the lock. A program that depends on one has ordered its call after the
//! call that changed it, so relaxed accesses are enough.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use super::thread;
use crate::model::{ContextId, Handle, LEGACY, Machine, slot_of};

/// Streams beyond this many take the lock.
const SLOTS: usize = 1024;

static FAILURES: AtomicBool = AtomicBool::new(false);
static CAPTURING: AtomicBool = AtomicBool::new(false);
/// A bit for each primary context that is alive.
static PRIMARIES: AtomicU32 = AtomicU32::new(0);
/// The handle and id of each created stream, and its context.
static STREAMS: [[AtomicU64; 3]; SLOTS] = [const { [const { AtomicU64::new(0) }; 3] }; SLOTS];

/// Stores only changes, so that readers keep their cache lines.
pub fn update(machine: &Machine) {
    for (flag, value) in
        [(&FAILURES, !machine.failures.is_empty()), (&CAPTURING, machine.is_capturing())]
    {
        if flag.load(Relaxed) != value {
            flag.store(value, Relaxed);
        }
    }
    let primaries = machine.live_primaries();
    if PRIMARIES.load(Relaxed) != primaries {
        PRIMARIES.store(primaries, Relaxed);
    }
}

pub fn has_failures() -> bool {
    FAILURES.load(Relaxed)
}

pub fn is_live_primary(context: ContextId) -> bool {
    PRIMARIES.load(Relaxed).checked_shr(context.0).is_some_and(|bits| bits & 1 == 1)
}

pub fn add_stream(handle: Handle, id: u64, context: ContextId) {
    for (word, value) in
        STREAMS.get(slot_of(handle)).into_iter().flatten().zip([handle.0, id, context.0.into()])
    {
        word.store(value, Relaxed);
    }
}

pub fn remove_stream(handle: Handle) {
    STREAMS.get(slot_of(handle)).into_iter().for_each(|slot| slot[0].store(0, Relaxed));
}

/// Forgets the streams of a context, or all.
pub fn remove_streams(context: Option<ContextId>) {
    let slots =
        STREAMS.iter().filter(|slot| context.is_none_or(|it| slot[2].load(Relaxed) == it.0.into()));
    slots.for_each(|slot| slot[0].store(0, Relaxed));
}

/// The id and context of a stream, if it is surely alive and no capture is under way.
pub fn plain_stream(handle: Handle) -> Option<(u64, ContextId)> {
    if CAPTURING.load(Relaxed) {
        return None;
    } else if handle <= LEGACY {
        return thread::current()
            .filter(|&it| is_live_primary(it))
            .map(|it| (it.legacy_stream_id(), it));
    }
    let [stored, id, context] =
        STREAMS.get(slot_of(handle))?.each_ref().map(|word| word.load(Relaxed));
    (stored == handle.0).then_some((id, ContextId(context as u32)))
}
