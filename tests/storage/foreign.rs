//! Memory that something else owns, and drops that wait for their thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use tensalloc::storage::{Access, DropQueue, Error};
use tensalloc::{Storage, WeakStorage};

use crate::refused;
use crate::support::{OnDrop, bytes};

fn wrap(mut owner: Vec<u8>, access: Access) -> Storage {
    let (start, len) = (NonNull::new(owner.as_mut_ptr()).unwrap(), owner.len());
    // SAFETY: the vector keeps its bytes where they are, and nothing else writes them.
    unsafe { Storage::builder().foreign(start, len, access, owner) }.unwrap()
}

#[test]
fn a_weak_reference_is_dead_before_the_owner_drops() {
    let (weak, (sender, upgrades)) = (Arc::new(Mutex::new(None::<WeakStorage>)), mpsc::channel());
    let seen = weak.clone();
    let report = move || sender.send(seen.lock().unwrap().take().unwrap().upgrade()).unwrap();
    let storage = Storage::from_owner_mut(OnDrop(vec![1], report)).unwrap();
    *weak.lock().unwrap() = Some(storage.downgrade());
    drop(storage);
    assert!(matches!(upgrades.iter().collect::<Vec<_>>()[..], [None]));
}

#[test]
fn an_owner_may_hold_its_bytes_inline() {
    let mut storage = Storage::from_owner_mut([1u16, 2, 3]).unwrap();
    storage.as_mut_slice::<u16>().unwrap()[1] = 5;
    assert_eq!(storage.as_slice::<u16>().unwrap(), [1, 5, 3]);
    // It would be a second way to the bytes.
    assert!(storage.owner::<[u16; 3]>().is_none());
}

#[test]
fn an_owner_that_panics_is_dropped_once() {
    static DROPS: AtomicUsize = AtomicUsize::new(0);
    let owner = OnDrop(vec![], || panic!("drop {}", DROPS.fetch_add(1, SeqCst)));
    let storage = Storage::from_owner_mut(owner).unwrap();
    let weak = storage.downgrade();
    assert!(catch_unwind(|| drop(storage)).is_err());
    assert!(weak.upgrade().is_none());
    drop(weak);
    assert_eq!(DROPS.load(SeqCst), 1);
}

#[test]
fn a_refused_owner_is_dropped() {
    let owner = Arc::new(());
    // SAFETY: the length is refused before anything relies on it.
    let result = unsafe {
        Storage::builder().foreign(NonNull::dangling(), usize::MAX, Access::ReadOnly, owner.clone())
    };
    refused!(result, Error::InvalidLayout { .. });
    assert_eq!(Arc::strong_count(&owner), 1);
}

#[test]
fn read_only_memory_is_never_written() {
    static TABLE: &[u8] = &[1, 2];
    let mut storage = Storage::from_owner(TABLE).unwrap();
    refused!(storage.as_mut_slice::<u8>(), Error::ReadOnly);
    refused!(storage.fill(0), Error::ReadOnly);
    refused!(storage.export_mut(), Error::ReadOnly);
    refused!(storage.resize(1), Error::NotResizable);
    // SAFETY: nothing else uses the bytes.
    unsafe {
        refused!(storage.as_mut_slice_unchecked::<u8>(), Error::ReadOnly);
        refused!(storage.export_mut_unchecked(), Error::ReadOnly);
    }
    storage.make_mut::<u8>().unwrap()[0] = 9;
    assert_eq!(bytes(&storage), [9, 2]);
}

#[test]
fn safe_code_cannot_touch_memory_that_others_may_write() {
    let mut exported = Storage::from_slice(&[1u8, 2]).unwrap();
    let _export = exported.export_mut().unwrap();
    for mut storage in
        [wrap(vec![1, 2], Access::Shared), wrap(vec![1, 2], Access::SharedReadOnly), exported]
    {
        refused!(storage.as_slice::<u8>(), Error::OthersMayWrite);
        refused!(storage.view(1..).unwrap().as_slice::<u8>(), Error::OthersMayWrite);
        refused!(storage.make_unique(), Error::OthersMayWrite);
        refused!(Storage::builder().copy_of(&storage), Error::OthersMayWrite);
        refused!(Storage::zeroed(2).unwrap().copy_from(&storage), Error::OthersMayWrite);
        assert!(storage.as_mut_slice::<u8>().is_err() && storage.fill(0).is_err());
        // SAFETY: nothing does write the bytes.
        let bytes = unsafe { storage.as_slice_unchecked::<u8>() };
        assert_eq!(bytes.unwrap(), [1, 2]);
        assert!(storage.into_view_mut::<u8>().is_err());
    }
}

#[test]
fn the_owner_can_be_found_from_any_view() {
    let view = wrap(vec![1, 2], Access::ReadOnly).view(1..).unwrap();
    assert_eq!(view.owner::<Vec<u8>>().unwrap(), &[1, 2]);
    assert!(view.owner::<String>().is_none() && view.allocator().is_none());
}

#[test]
fn deferred_owners_drop_on_the_thread_that_drains() {
    static WAKES: AtomicUsize = AtomicUsize::new(0);
    static QUEUE: DropQueue = DropQueue::new(|| _ = WAKES.fetch_add(1, SeqCst));

    let (sender, dropped_on) = mpsc::channel();
    thread::scope(|scope| {
        for _ in 0..4 {
            let sender = sender.clone();
            let owner = OnDrop(vec![1], move || sender.send(thread::current().id()).unwrap());
            let storage = Storage::from_owner_mut(QUEUE.defer(QUEUE.defer(owner))).unwrap();
            scope.spawn(move || assert_eq!(bytes(&storage), [1]));
        }
    });
    assert_eq!((dropped_on.try_iter().count(), WAKES.load(SeqCst)), (0, 1));
    assert_eq!(QUEUE.drain(), 8);
    assert_eq!(dropped_on.try_iter().collect::<Vec<_>>(), [thread::current().id(); 4]);
}

#[test]
fn a_drop_that_panics_leaves_the_others_queued() {
    static QUEUE: DropQueue = DropQueue::new(|| ());
    let others = Arc::new(());
    drop(QUEUE.defer(others.clone()));
    drop(QUEUE.defer(OnDrop(vec![], || panic!("on purpose"))));
    drop(QUEUE.defer(others.clone()));
    assert!(catch_unwind(AssertUnwindSafe(|| QUEUE.drain())).is_err());
    assert_eq!((QUEUE.drain(), Arc::strong_count(&others)), (1, 1));
}
