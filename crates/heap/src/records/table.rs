//! Numbered records, and Treiber stacks of them.
//!
//! A record is never unmapped, so a thread may read one that has just been taken from under it, and
//! a stack's head carries a count of its changes, so that thread's compare-and-swap then fails.

use core::num::NonZeroU32;

use super::chunked::Chunked;
use crate::os::{Blank, Os, blank, fatal};
use crate::sync::{Acquire, AtomicU32, AtomicU64, AtomicUsize, Relaxed, Release};

/// A record's number in its table, from one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(NonZeroU32);

impl Id {
    #[inline]
    pub fn from_bits(bits: u32) -> Option<Self> {
        NonZeroU32::new(bits).map(Self)
    }

    #[inline]
    pub fn bits(self) -> u32 {
        self.0.get()
    }

    #[inline]
    pub fn index(self) -> usize {
        self.bits() as usize - 1
    }
}

/// A record that can be on one [`Stack`] at a time.
pub trait Record: Blank + Sync {
    /// The [`Id`] of the record below it, or zero.
    fn link(&self) -> &AtomicU32;
}

/// The records of one kind.
pub struct RecordTable<T, const CHUNK: usize, const CHUNKS: usize> {
    records: Chunked<T, CHUNK, CHUNKS>,
    len: AtomicUsize,
}

// SAFETY: both fields are `Blank`.
unsafe impl<T, const CHUNK: usize, const CHUNKS: usize> Blank for RecordTable<T, CHUNK, CHUNKS> {
    fn blank() -> Self {
        Self { records: Blank::blank(), len: Blank::blank() }
    }
}

impl<T: Record, const CHUNK: usize, const CHUNKS: usize> RecordTable<T, CHUNK, CHUNKS> {
    /// Adds a blank record, which is the caller's.
    pub fn add(&self, os: &impl Os) -> Option<Id> {
        // The likely chunk comes first, so that a failure uses up a number only if other threads
        // fill that chunk meanwhile. Such a record stays blank, and nobody's.
        self.records.get_or_create(self.len(), os)?;
        let index = self.len.fetch_add(1, Relaxed);
        self.records.get_or_create(index, os)?;
        Id::from_bits(index as u32 + 1)
    }

    #[inline]
    pub fn get(&self, id: Id) -> &T {
        self.records.get(id.index()).unwrap_or_else(|| fatal("the heap's metadata is corrupt", 0))
    }

    pub fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    /// The record at `index`, unless it is too new for this thread to see.
    pub fn nth(&self, index: usize) -> Option<(Id, &T)> {
        Some((Id::from_bits(index as u32 + 1)?, self.records.get(index)?))
    }

    /// Every record, whoever is using it.
    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        (0..self.len()).filter_map(|index| self.nth(index))
    }

    /// Pushes the caller's record.
    pub fn push(&self, stack: &Stack, id: Id) {
        let link = self.get(id).link();
        // Release pairs with the Acquire in `pop`, and hands over the record and its link.
        let _ = stack.head.fetch_update(Release, Relaxed, |head| {
            link.store(Head(head).top().map_or(0, Id::bits), Relaxed);
            Some(Head(head).followed_by(id.bits()).0)
        });
    }

    /// Pops a record, which becomes the caller's.
    pub fn pop(&self, stack: &Stack) -> Option<Id> {
        // Reading a head acquires it from its `push`. A swap that succeeds read nothing newer.
        let mut head = Head(stack.head.load(Acquire));
        loop {
            let top = head.top()?;
            let next = head.followed_by(self.get(top).link().load(Relaxed));
            if stack.head.compare_exchange(head.0, next.0, Relaxed, Relaxed).is_ok() {
                return Some(top);
            }
            head = Head(stack.head.load(Acquire));
        }
    }

    /// The records on a stack that no thread is changing.
    pub fn walk(&self, stack: &Stack) -> impl Iterator<Item = Id> {
        let top = Head(stack.head.load(Relaxed)).top();
        core::iter::successors(top, |&id| Id::from_bits(self.get(id).link().load(Relaxed)))
    }
}

/// A stack of one table's records.
pub struct Stack {
    head: AtomicU64,
}
blank!(Stack { head });

/// Bits 0..32: the top record's [`Id`], or zero. Bits 32..64: changes so far, wrapping.
#[derive(Clone, Copy)]
struct Head(u64);

impl Head {
    #[inline]
    fn top(self) -> Option<Id> {
        Id::from_bits(self.0 as u32)
    }

    #[inline]
    fn followed_by(self, top: u32) -> Self {
        Self(((self.0 >> 32) + 1) << 32 | u64::from(top))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Or a pop that stalled would take a stack with the same top for one that had not changed.
    #[test]
    fn a_head_that_has_the_same_top_again_is_another_head() {
        let mut head = Head(0);
        for changes in 1..10 {
            head = head.followed_by(7);
            assert_eq!(head.0, changes << 32 | 7);
        }
    }
}
