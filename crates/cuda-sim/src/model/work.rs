//! What a stream can be asked to do: how it is checked when queued, and what it does when run.

use std::ffi::c_void;
use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::slice;

use super::clock::{Clock, Point};
use super::contents::Data;
use super::history::{Access, Mode};
use super::memory::Place;
use super::{Handle, Machine, Product};
use crate::violation::Kind;

/// How many bytes at each end of a pinned source are watched while its copy is pending.
const WATCHED: usize = 4096;

/// A `CUhostFn` and its argument.
#[derive(Clone, Copy)]
pub struct HostFunction {
    pub function: unsafe extern "C" fn(*mut c_void),
    pub argument: usize,
}

#[derive(Clone)]
pub enum Work {
    /// Only orders: an event's record, or a wait.
    Marker,
    /// A kernel that touches no memory.
    Spin,
    Store {
        to: Place,
        data: Data,
    },
    /// `digest` is of a pinned source that nothing may change before the copy runs.
    Copy {
        to: Place,
        from: Place,
        digest: Option<u64>,
    },
    /// Adds the number of other words to `errors`.
    Check {
        from: Place,
        word: [u8; 4],
        errors: Place,
    },
    /// The places are those of its matrices.
    Multiply(Product, Box<[Place; 3]>),
    /// An allocation or a free in a driver pool. It counts as a write, so that every access must
    /// be ordered between the two.
    Discard(Place),
    /// `before` is the work that the host learns is complete when the function starts.
    Call {
        function: HostFunction,
        before: Clock,
    },
    /// The end of a graph's launch, which lets go of its user objects.
    Release(Vec<Handle>),
}

impl Work {
    pub fn fill(to: Place, pattern: [u8; 4]) -> Self {
        Self::Store { data: Data::repeat(pattern, to.len), to }
    }

    pub fn copy(to: Place, from: Place) -> Self {
        Self::Copy { to, from, digest: None }
    }

    pub fn call(function: HostFunction) -> Self {
        Self::Call { function, before: Clock::default() }
    }

    /// Whether it takes no time on a card, and so does not lag.
    pub(super) fn is_instant(&self) -> bool {
        matches!(self, Self::Marker | Self::Discard(_) | Self::Release(_))
    }

    pub(super) fn starts_jobs(&self) -> bool {
        matches!(self, Self::Call { .. } | Self::Release(_))
    }

    pub(super) fn accesses(&self) -> impl Iterator<Item = (&Place, Mode)> {
        let (reads, update) = match self {
            Self::Store { to, .. } | Self::Discard(to) => (&[][..], Some((to, Mode::Write))),
            Self::Copy { to, from, .. } => (slice::from_ref(from), Some((to, Mode::Write))),
            Self::Check { from, errors, .. } => {
                (slice::from_ref(from), Some((errors, Mode::Atomic)))
            }
            Self::Multiply(_, places) => (&places[..2], Some((&places[2], Mode::Write))),
            Self::Marker | Self::Spin | Self::Call { .. } | Self::Release(_) => (&[][..], None),
        };
        reads.iter().map(|place| (place, Mode::Read)).chain(update)
    }

    pub(super) fn accesses_mut(&mut self) -> impl Iterator<Item = (&mut Place, Mode)> {
        let modes: Vec<_> = self.accesses().map(|(_, mode)| mode).collect();
        let places = match self {
            Self::Store { to, .. } | Self::Discard(to) => vec![to],
            Self::Copy { from, to, .. } | Self::Check { from, errors: to, .. } => vec![from, to],
            Self::Multiply(_, places) => places.iter_mut().collect(),
            Self::Marker | Self::Spin | Self::Call { .. } | Self::Release(_) => Vec::new(),
        };
        places.into_iter().zip(modes)
    }
}

impl Machine {
    /// Checks and records the accesses of work that is being queued `at` a point.
    pub(super) fn admit(&mut self, work: &mut Work, at: &Point) {
        for (place, mode) in work.accesses() {
            self.check_order(place, mode, &at.clock, format_args!("queue {}", at.stamp.queue));
            let access = Access { stamp: at.stamp, mode, call: self.caller.call };
            place.extents.iter().for_each(|extent| self.history.record(extent, access, &at.clock));
            self.space.note_use(place, at.stamp);
        }
        match work {
            Work::Call { before, .. } => *before = at.clock.clone(),
            // The driver stages a pageable source before the call returns.
            Work::Copy { to, from, .. } if from.is_pageable() => {
                *work = Work::Store { data: self.load(from), to: to.clone() };
            }
            Work::Copy { from, digest, .. } if from.on_host => {
                let queues = &self.queues;
                let written = |extent: &Range<u64>| {
                    self.history.conflict(extent, Mode::Read, &queues.known).is_some()
                };
                // Earlier work, or a host function, may write the source by right.
                let settled = queues.queued_jobs + queues.running_jobs == 0
                    && !from.extents.iter().any(written);
                *digest = settled.then(|| digest_of(from));
            }
            _ => {}
        }
    }

    /// Reports a race if an access that conflicts with this one is not `before` it.
    pub(super) fn check_order(
        &mut self,
        place: &Place,
        mode: Mode,
        before: &Clock,
        by: std::fmt::Arguments,
    ) {
        if let Some(other) =
            place.extents.iter().find_map(|extent| self.history.conflict(extent, mode, before))
        {
            let this = format!("{mode:?} of {} bytes at {:#x} by {by}", place.len, place.address);
            let other =
                format!("{:?} by {} on queue {}", other.mode, other.call, other.stamp.queue);
            self.report(Kind::Race, format!("{this} is not ordered after a {other}"));
        }
    }

    /// Does the work, or returns the host function that does it.
    pub(super) fn perform(&mut self, work: Work) -> Option<HostFunction> {
        match work {
            Work::Marker | Work::Spin => {}
            Work::Store { to, data } => self.store(&to, &data),
            Work::Copy { to, from, digest } => {
                if digest.is_some_and(|digest| digest != digest_of(&from)) {
                    self.report(
                        Kind::Race,
                        format!("the host wrote to {:#x} before a copy from it ran", from.address),
                    );
                }
                self.store(&to, &self.load(&from));
            }
            Work::Check { from, word, errors } => {
                let wrong = self.load(&from).words_other_than(word) as u32;
                let mut count = [0; 4];
                self.load(&errors).copy_to(&mut count);
                self.store(
                    &errors,
                    &Data::of(&u32::from_le_bytes(count).wrapping_add(wrong).to_le_bytes()),
                );
            }
            Work::Multiply(product, places) => {
                self.store(&places[2], &self.evaluate(product, &places))
            }
            Work::Discard(place) => {
                place.extents.into_iter().for_each(|extent| self.contents.forget(extent))
            }
            Work::Call { function, before } => {
                self.queues.known.join(&before);
                return Some(function);
            }
            Work::Release(objects) => self.release_objects(objects),
        }
        None
    }

    pub(super) fn load(&self, from: &Place) -> Data {
        if from.on_host {
            // SAFETY: the call that named host memory promised that it is valid until its work has run.
            Data::of(unsafe { &*from.host_bytes() })
        } else {
            self.contents.read(&from.extents)
        }
    }

    fn store(&mut self, to: &Place, data: &Data) {
        if to.on_host {
            // SAFETY: as in `load`; the host must also leave a destination alone until then.
            data.copy_to(unsafe { &mut *to.host_bytes() })
        } else {
            self.contents.write(&to.extents, data)
        }
    }
}

fn digest_of(source: &Place) -> u64 {
    // SAFETY: as in `load`: its copy has not run yet.
    let bytes = unsafe { &*source.host_bytes() };
    let watched = bytes.len().min(WATCHED);
    let mut hasher = DefaultHasher::new();
    hasher.write(&bytes[..watched]);
    hasher.write(&bytes[bytes.len() - watched..]);
    hasher.finish()
}
