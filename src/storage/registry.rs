//! Which allocator serves each device.
//!
//! A new storage takes the allocator that its [`Builder`](super::Builder) names, or else that of the
//! thread's innermost [`Scope`](super::Scope), or else the registered one. Looking it up takes no
//! lock. A storage keeps its allocator alive, so replacing one is safe at any time.
//!
//! The builder of a GPU pool's stream uses that pool in place of the registered allocator.
//!
//! ```
//! use std::sync::Arc;
//! use tensalloc::storage::{Error, registry};
//! use tensalloc::{Device, Tensalloc};
//!
//! registry::register(Arc::new(Tensalloc), 5)?;
//! let refused = registry::register(Arc::new(Tensalloc), 4);
//! assert!(matches!(refused, Err(Error::Outranked { current: 5, .. })));
//!
//! registry::reset(Device::Host);
//! registry::register(Arc::new(Tensalloc), 4)?;
//! # Ok::<(), Error>(())
//! ```

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};

use crossbeam_epoch::{Collector, Guard};

use super::allocation::Supplier;
use super::lock::Mutex;
use super::{Allocator, Error, scope};
use crate::Device;
use crate::sync::{
    Acquire, AtomicBool, AtomicPtr, Relaxed, Release, UnsafeCell, shared_static, spin_loop,
};

struct Slot {
    default: Supplier,
    current: Supplier,
    priority: u8,
}

/// What readers see of a slot.
struct Published {
    device: Device,
    /// Weak, since an old snapshot is dropped late, on any thread, or never.
    current: Weak<dyn Allocator>,
    /// Its slot holds it for good.
    default: Supplier,
}

/// The slots whose current allocator is not the heap.
struct Snapshot(UnsafeCell<Vec<Published>>);

impl Drop for Snapshot {
    fn drop(&mut self) {
        // Freeing is a write, and loom must check it as one.
        self.0.with_mut(|_| ());
    }
}

shared_static! {
    static SLOTS: Mutex<BTreeMap<Device, Slot>> = Mutex::new(BTreeMap::new());
    static SNAPSHOT: AtomicPtr<Snapshot> = AtomicPtr::new(core::ptr::null_mut());
    /// Lets the host's default be found without pinning an epoch.
    static HOST_REPLACED: AtomicBool = AtomicBool::new(false);
    /// Our own, so that pinning runs nobody else's destructors. It is made under `SLOTS`' lock, where
    /// a fork cannot interrupt it.
    static EPOCHS: OnceLock<Collector> = OnceLock::new();
}

/// Makes `allocator` serve its device, unless the one in place has a higher `priority`.
///
/// The host's default is [`Tensalloc`](crate::Tensalloc), at priority 0. Any other device's default
/// is the first allocator registered for it.
pub fn register(allocator: Arc<dyn Allocator>, priority: u8) -> Result<(), Error> {
    let device = allocator.device();
    let mut other = Supplier::Counted(allocator);
    // Whichever allocator loses is dropped with `other`, outside the lock.
    SLOTS.with(|slots| {
        let slot = slots.entry(device).or_insert_with(|| Slot {
            default: if device == Device::Host { Supplier::Heap } else { other.clone() },
            current: Supplier::Heap,
            priority,
        });
        if priority < slot.priority {
            return Err(Error::Outranked { offered: priority, current: slot.priority });
        }
        slot.priority = priority;
        core::mem::swap(&mut slot.current, &mut other);
        publish(slots);
        Ok(())
    })
}

/// Puts the default allocator of `device` back, at priority 0.
pub fn reset(device: Device) {
    let _replaced = SLOTS.with(|slots| {
        let slot = slots.get_mut(&device)?;
        slot.priority = 0;
        let replaced = core::mem::replace(&mut slot.current, slot.default.clone());
        publish(slots);
        Some(replaced)
    });
}

/// The allocator that a new storage on `device` would use on this thread.
pub fn current(device: Device) -> Result<Arc<dyn Allocator>, Error> {
    supplier(device).map(Supplier::into_arc)
}

/// The default allocator of `device`, whatever has replaced it.
pub fn default(device: Device) -> Result<Arc<dyn Allocator>, Error> {
    let default = match device {
        Device::Host => Some(Supplier::Heap),
        _ => EPOCHS
            .get()
            .and_then(|collector| Some(published(device, &pin(collector))?.default.clone())),
    };
    default.map(Supplier::into_arc).ok_or(Error::NoAllocator(device))
}

/// [`current`], without counting the heap.
#[inline]
pub(super) fn supplier(device: Device) -> Result<Supplier, Error> {
    if is_heap(device) {
        return Ok(Supplier::Heap);
    }
    scope::innermost(device)
        .map_or_else(|| registered(device), |scoped| Ok(Supplier::Counted(scoped)))
}

/// Whether the current allocator of `device` is the heap.
#[inline]
pub(super) fn is_heap(device: Device) -> bool {
    device == Device::Host && !scope::any_open() && !HOST_REPLACED.load(Relaxed)
}

/// The allocator of `device` outside any scope.
fn registered(device: Device) -> Result<Supplier, Error> {
    let may_be_published = device != Device::Host || HOST_REPLACED.load(Relaxed);
    if let Some(collector) = EPOCHS.get().filter(|_| may_be_published) {
        let guard = pin(collector);
        while let Some(slot) = published(device, &guard) {
            if let Some(allocator) = slot.current.upgrade() {
                return Ok(Supplier::Counted(allocator));
            }
            // An allocator is dropped only after its successor has been published.
            spin_loop();
        }
    }
    match device {
        Device::Host => Ok(Supplier::Heap),
        _ => Err(Error::NoAllocator(device)),
    }
}

/// [`registered`] for when memory has run out: a thread's first pin of an epoch allocates.
pub(super) fn registered_under_lock(device: Device) -> Option<Supplier> {
    SLOTS.with(|slots| Some(slots.get(&device)?.current.clone()))
}

fn published(device: Device, _pinned: &Guard) -> Option<&Published> {
    // Acquire pairs with `publish`.
    let snapshot = SNAPSHOT.load(Acquire);
    // SAFETY: a snapshot never changes, and outlives every guard that was pinned while it was current.
    let entries = unsafe { snapshot.as_ref()?.0.with(|entries| &*entries) };
    entries.iter().find(|slot| slot.device == device)
}

fn publish(slots: &BTreeMap<Device, Slot>) {
    let counted = |(&device, slot): (&Device, &Slot)| match &slot.current {
        Supplier::Heap => None,
        Supplier::Counted(allocator) => Some(Published {
            device,
            current: Arc::downgrade(allocator),
            default: slot.default.clone(),
        }),
    };
    let entries: Vec<_> = slots.iter().filter_map(counted).collect();
    let host_replaced = entries.iter().any(|slot| slot.device == Device::Host);
    // Not `pin`: a thread's first use of its handle can wait for the dynamic loader's lock.
    let guard = EPOCHS.get_or_init(Collector::new).register().pin();
    // Release pairs with `published`. The old snapshot was made under the lock that we hold.
    let old = SNAPSHOT.swap(Box::into_raw(Box::new(Snapshot(UnsafeCell::new(entries)))), Release);
    HOST_REPLACED.store(host_replaced, Relaxed);
    if !old.is_null() {
        // SAFETY: no reader that pins from now on can find the old box, and its contents are `Send`.
        unsafe { guard.defer_unchecked(move || drop(Box::from_raw(old))) };
        guard.flush();
    }
}

fn pin(collector: &Collector) -> Guard {
    #[cfg(not(tensalloc_loom))]
    {
        thread_local! {
            static HANDLE: core::cell::OnceCell<crossbeam_epoch::LocalHandle> =
                const { core::cell::OnceCell::new() };
        }
        if let Ok(guard) =
            HANDLE.try_with(|handle| handle.get_or_init(|| collector.register()).pin())
        {
            return guard;
        }
    }
    // The thread is exiting, or is loom's. The guard keeps its registration alive.
    collector.register().pin()
}
