//! Drops that must wait for the right thread.

use core::fmt;
use core::marker::PhantomData;
use core::ops::Deref;
use core::ptr::{self, NonNull};

use crate::sync::{Acquire, AtomicPtr, Relaxed, Release, UnsafeCell, const_fn};

/// Holds owners whose `drop` needs a special thread, or a lock such as Python's GIL, until that
/// thread calls [`drain`](Self::drain). What is never drained is never dropped.
///
/// Joining the queue neither allocates nor waits, so the last reference to a storage may go on any
/// thread, whatever it holds.
///
/// ```
/// use tensalloc::{Storage, storage::DropQueue};
///
/// static QUEUE: DropQueue = DropQueue::new(|| println!("something to drain"));
///
/// let storage = Storage::from_owner(QUEUE.defer(vec![1u8, 2, 3]))?;
/// std::thread::spawn(move || drop(storage)).join().unwrap();
/// assert_eq!(QUEUE.drain(), 1);
/// # Ok::<(), tensalloc::storage::Error>(())
/// ```
pub struct DropQueue {
    /// A stack that is only ever emptied whole, so it has no ABA problem. Unlike a general queue,
    /// it never waits for a push that was cut short by a fork.
    newest: AtomicPtr<Link>,
    wake: fn(),
}

struct Link {
    next: UnsafeCell<*mut Link>,
    /// Drops the `Node` that starts with this link.
    destroy: unsafe fn(*mut Link),
}

#[repr(C)]
struct Node<T> {
    link: Link,
    value: T,
}

impl DropQueue {
    const_fn! {
        /// An empty queue. `wake` is called, on the thread that dropped something, each time the
        /// queue stops being empty.
        pub fn new(wake: fn()) -> Self {
            Self {
                newest: AtomicPtr::new(ptr::null_mut()),
                wake,
            }
        }
    }

    /// Wraps `value` so that dropping it puts it in this queue. It allocates as a `Box` does.
    pub fn defer<T: Send + 'static>(&'static self, value: T) -> Deferred<T> {
        let link = Link {
            next: UnsafeCell::new(ptr::null_mut()),
            // SAFETY: it is called once, with the box that is leaked below.
            destroy: |link| drop(unsafe { Box::from_raw(link.cast::<Node<T>>()) }),
        };
        let node = NonNull::from(Box::leak(Box::new(Node { link, value })));
        Deferred { node, queue: self, _exactly: PhantomData }
    }

    /// Drops, on this thread, what is in the queue and what those drops add to it. Says how many.
    pub fn drain(&self) -> usize {
        let mut taken = Taken { queue: self, first: ptr::null_mut() };
        let mut dropped = 0;
        loop {
            if taken.first.is_null() {
                // Acquire pairs with `push`.
                taken.first = self.newest.swap(ptr::null_mut(), Acquire);
            }
            let Some(link) = taken.pop() else {
                return dropped;
            };
            // SAFETY: the node has left the queue, so it is ours alone.
            unsafe { (link.as_ref().destroy)(link.as_ptr()) };
            dropped += 1;
        }
    }

    /// # Safety
    ///
    /// The caller gives up the node that starts with `link`.
    unsafe fn push(&self, link: NonNull<Link>) {
        // Release pairs with `drain`.
        let before = self.newest.fetch_update(Release, Relaxed, |newest| {
            // SAFETY: the node is ours until the exchange succeeds.
            unsafe { link.as_ref().next.with_mut(|next| *next = newest) };
            Some(link.as_ptr())
        });
        if before.is_ok_and(<*mut Link>::is_null) {
            (self.wake)();
        }
    }
}

/// Nodes that have left the queue. If one's drop panics, the others go back.
struct Taken<'a> {
    queue: &'a DropQueue,
    first: *mut Link,
}

impl Taken<'_> {
    fn pop(&mut self) -> Option<NonNull<Link>> {
        let link = NonNull::new(self.first)?;
        // SAFETY: every node on this list is alive, and ours alone.
        self.first = unsafe { link.as_ref().next.with(|next| *next) };
        Some(link)
    }
}

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        while let Some(link) = self.pop() {
            // SAFETY: the node has just left this list.
            unsafe { self.queue.push(link) };
        }
    }
}

impl fmt::Debug for DropQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DropQueue").finish_non_exhaustive()
    }
}

/// A value that goes to a [`DropQueue`] instead of being dropped.
#[must_use = "the value is queued as soon as this is dropped"]
pub struct Deferred<T: Send + 'static> {
    node: NonNull<Node<T>>,
    queue: &'static DropQueue,
    /// Invariant, since the node is dropped as the type it was made with.
    _exactly: PhantomData<*mut T>,
}

// SAFETY: it owns a `T`, as a box would.
unsafe impl<T: Send> Send for Deferred<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Deferred<T> {}

impl<T: Send> Deref for Deferred<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the node is ours until we are dropped.
        unsafe { &self.node.as_ref().value }
    }
}

impl<T: Send + AsRef<[E]>, E> AsRef<[E]> for Deferred<T> {
    fn as_ref(&self) -> &[E] {
        T::as_ref(self)
    }
}

impl<T: Send + AsMut<[E]>, E> AsMut<[E]> for Deferred<T> {
    fn as_mut(&mut self) -> &mut [E] {
        // SAFETY: the node is ours until we are dropped.
        unsafe { self.node.as_mut().value.as_mut() }
    }
}

impl<T: Send> Drop for Deferred<T> {
    fn drop(&mut self) {
        // SAFETY: a node starts with its link, and we do not use it again.
        unsafe { self.queue.push(self.node.cast()) }
    }
}

impl<T: Send + fmt::Debug> fmt::Debug for Deferred<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Deferred").field(&**self).finish()
    }
}
