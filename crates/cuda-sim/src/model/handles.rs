//! Opaque handles, and tables that notice a dead one.

use std::collections::BTreeMap;

use crate::status::{Fault, Result, Status};
use crate::violation::Kind;

/// The sort of object behind a handle.
#[derive(Clone, Copy, Debug)]
pub enum Tag {
    Context = 1,
    Stream,
    DefaultStream,
    Event,
    Graph,
    Executable,
    UserObject,
    Module,
    Function,
    Memory,
    Pool,
    Blas,
}

/// It looks like an aligned user-space pointer. Bits 4..32 are an index, 32..36 the tag, and
/// 36..47 the number of the reset that it follows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Handle(pub u64);

impl Handle {
    pub const NULL: Self = Self(0);

    pub fn new(tag: Tag, epoch: u64, index: u64) -> Self {
        Self((epoch % (1 << 11)) << 36 | (tag as u64) << 32 | (index % (1 << 28)) << 4)
    }

    pub fn index(self) -> u64 {
        (self.0 >> 4) % (1 << 28)
    }

    /// The error for a handle that names nothing. One from before a reset is nobody's fault.
    pub fn dead(self, tag: Tag, epoch: u64) -> Fault {
        if self.0 >> 32 & 0xf == tag as u64
            && self != Self::new(tag, epoch, self.index())
            && self.0.is_multiple_of(16)
        {
            return Status::INVALID_HANDLE.into();
        }
        Status::INVALID_HANDLE
            .blame(Kind::DeadHandle, format!("{:#x} is not a live {tag:?}", self.0))
    }
}

/// Objects of one sort. It does not reuse a handle.
pub struct Table<T> {
    tag: Tag,
    epoch: u64,
    issued: u64,
    pub live: BTreeMap<Handle, T>,
}

impl<T> Table<T> {
    pub fn new(tag: Tag, epoch: u64) -> Self {
        Self { tag, epoch, issued: 0, live: BTreeMap::new() }
    }

    pub fn len(&self) -> usize {
        self.live.len()
    }

    pub fn insert(&mut self, object: T) -> Handle {
        self.issued += 1;
        let handle = Handle::new(self.tag, self.epoch, self.issued);
        self.live.insert(handle, object);
        handle
    }

    pub fn get(&self, handle: Handle) -> Result<&T> {
        self.live.get(&handle).ok_or_else(|| handle.dead(self.tag, self.epoch))
    }

    pub fn get_mut(&mut self, handle: Handle) -> Result<&mut T> {
        self.live.get_mut(&handle).ok_or_else(|| handle.dead(self.tag, self.epoch))
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.live.remove(&handle).ok_or_else(|| handle.dead(self.tag, self.epoch))
    }
}
