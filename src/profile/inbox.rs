//! Where every thread leaves its events for the profiler.
//!
//! A stack that is pushed one item at a time and only ever emptied whole. So no thread follows a
//! pointer that another may free, and none waits for a push in progress, as the takers of
//! `crossbeam_queue::SegQueue` do: after a fork that wait would never end.

use std::alloc::{self, Layout};
use std::marker::PhantomData;
use std::ptr;

use crate::sync::{Acquire, AtomicPtr, Relaxed, Release, const_fn};

struct Node<T> {
    item: T,
    next: *mut Node<T>,
}

/// There was no memory for an item.
#[derive(Debug)]
pub struct NoMemory;

/// Items from any thread, in an order that agrees with happens-before.
///
/// It leaks its items if it is dropped while open.
pub struct Inbox<T> {
    /// The newest node; null while closed; [`Self::EMPTY`] while open with no items.
    head: AtomicPtr<Node<T>>,
    items: PhantomData<*mut T>,
}

// SAFETY: items only move from one thread to another; none is ever shared.
unsafe impl<T: Send> Send for Inbox<T> {}
// SAFETY: as above.
unsafe impl<T: Send> Sync for Inbox<T> {}

#[allow(clippy::new_without_default, reason = "it lives in a static")]
impl<T> Inbox<T> {
    /// No node is here, since nodes are aligned for a pointer.
    const EMPTY: *mut Node<T> = ptr::without_provenance_mut(1);

    const_fn! {
        /// A closed inbox.
        pub fn new() -> Self {
            Self { head: AtomicPtr::new(ptr::null_mut()), items: PhantomData }
        }
    }

    /// Whether a push would be kept.
    #[inline]
    pub fn is_open(&self) -> bool {
        !self.head.load(Relaxed).is_null()
    }

    /// Opens the inbox, or returns `false` if it is open already.
    pub fn open(&self) -> bool {
        self.head.compare_exchange(ptr::null_mut(), Self::EMPTY, Relaxed, Relaxed).is_ok()
    }

    /// Adds `item`, or drops it if the inbox is closed.
    pub fn push(&self, item: T) -> Result<(), NoMemory> {
        // Not `Box::new`, which would abort in the middle of reporting that memory ran out.
        // SAFETY: a node holds a pointer, so its size is not zero.
        let node = unsafe { alloc::alloc(Layout::new::<Node<T>>()) }.cast::<Node<T>>();
        if node.is_null() {
            return Err(NoMemory);
        }
        // SAFETY: `node` is a new allocation with a node's layout.
        unsafe { node.write(Node { item, next: Self::EMPTY }) };
        // Release: pairs with the Acquire in `detach`. Later pushes continue the release sequence.
        let linked = self.head.fetch_update(Release, Relaxed, |head| {
            // SAFETY: the node is this thread's until the exchange succeeds.
            unsafe { (*node).next = head };
            (!head.is_null()).then_some(node)
        });
        if linked.is_err() {
            // SAFETY: it came from the global allocator with this layout, and was never shared.
            drop(unsafe { Box::from_raw(node) });
        }
        Ok(())
    }

    /// Takes the items so far, oldest first.
    pub fn take(&self) -> Items<T> {
        self.detach(Self::EMPTY)
    }

    /// Takes the last items, oldest first, and refuses any more.
    pub fn close(&self) -> Items<T> {
        self.detach(ptr::null_mut())
    }

    /// Closes the inbox and leaks its items, touching no other memory.
    #[cfg(unix)]
    pub fn abandon(&self) {
        self.head.store(ptr::null_mut(), Relaxed);
    }

    fn detach(&self, replacement: *mut Node<T>) -> Items<T> {
        // Acquire: pairs with the Release in `push`.
        let mut newest = self
            .head
            .fetch_update(Acquire, Relaxed, |head| (!head.is_null()).then_some(replacement))
            .unwrap_or(Self::EMPTY);
        let mut oldest = Self::EMPTY;
        while newest != Self::EMPTY {
            // SAFETY: the exchange made the whole chain this thread's.
            let older = unsafe { ptr::replace(&raw mut (*newest).next, oldest) };
            (oldest, newest) = (newest, older);
        }
        Items { next: oldest }
    }
}

/// Items taken from an [`Inbox`].
pub struct Items<T> {
    next: *mut Node<T>,
}

impl<T> Iterator for Items<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        if self.next == Inbox::EMPTY {
            return None;
        }
        // SAFETY: the chain is this iterator's, and `push` allocated each node as a `Box` would.
        let node = unsafe { Box::from_raw(self.next) };
        self.next = node.next;
        Some(node.item)
    }
}

impl<T> Drop for Items<T> {
    fn drop(&mut self) {
        self.for_each(drop);
    }
}
