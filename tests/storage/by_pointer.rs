//! Counts by pointer.
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each test takes no slice, and owns its counts"
)]

use std::{ptr, thread};

use tensalloc::Storage;
use tensalloc::storage::Error;
use tensalloc::storage::by_pointer::{adopt, forget, get, release, retain};

use crate::refused;
use crate::support::{Meter, OnDrop, alone, bytes};

#[test]
fn unknown_and_released_pointers_are_errors() {
    alone(|| unsafe {
        let live = adopt(Storage::zeroed(128).unwrap()).unwrap().as_ptr();
        let released = adopt(Storage::zeroed(128).unwrap()).unwrap().as_ptr();
        release(released).unwrap();
        for pointer in
            [ptr::null_mut(), ptr::without_provenance_mut(usize::MAX), live.add(64), released]
        {
            refused!(retain(pointer), Error::UnknownPointer(_));
            refused!(release(pointer), Error::UnknownPointer(_));
            refused!(forget(pointer), Error::UnknownPointer(_));
            refused!(get(pointer), Error::UnknownPointer(_));
        }
        assert_eq!(release(live).unwrap(), 0);
    });
}

#[test]
fn forget_hands_the_storage_back_with_what_was_written() {
    let meter = Meter::new();
    unsafe {
        let pointer = adopt(meter.builder().zeroed(2).unwrap()).unwrap().as_ptr();
        pointer.write(5);
        refused!(get(pointer).unwrap().as_slice::<u8>(), Error::OthersMayWrite);

        assert_eq!(adopt(get(pointer).unwrap()).unwrap().as_ptr(), pointer);
        refused!(forget(pointer), Error::NotUnique { others: 1, .. });
        assert_eq!(release(pointer).unwrap(), 1);

        let storage = forget(pointer).unwrap();
        assert_eq!((bytes(&storage), storage.is_unique(), meter.live()), (&[5, 0][..], true, 2));
    }
}

#[test]
fn one_address_is_one_storage() {
    let storage = Storage::zeroed(8).unwrap();
    unsafe {
        let pointer = adopt(storage.clone()).unwrap().as_ptr();
        refused!(adopt(storage.view(..4).unwrap()), Error::PointerTaken(_));

        let empties = [Storage::zeroed(0), Storage::zeroed(0), storage.view(..0)];
        let empties = empties.map(|empty| adopt(empty.unwrap()).unwrap().as_ptr());
        for pointer in empties.into_iter().chain([pointer]) {
            assert_eq!(release(pointer).unwrap(), 0);
        }
    }
    assert!(storage.is_unique());
}

#[test]
fn an_owner_may_release_other_pointers_as_it_drops() {
    let meter = Meter::new();
    // More than there are shards, so that some share the owner's.
    let inner: Vec<_> = (0..4000)
        .map(|_| unsafe { adopt(meter.builder().zeroed(1).unwrap()).unwrap().addr() })
        .collect();
    let owner = OnDrop(vec![0], move || {
        for address in &inner {
            unsafe { release(ptr::without_provenance(address.get())).unwrap() };
        }
    });
    unsafe { release(adopt(Storage::from_owner_mut(owner).unwrap()).unwrap().as_ptr()).unwrap() };
    assert_eq!(meter.live(), 0);
}

#[test]
fn no_count_is_lost_between_threads() {
    let storage = Storage::zeroed(1).unwrap();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| unsafe {
                for _ in 0..20_000 {
                    let pointer = adopt(storage.clone()).unwrap().as_ptr();
                    assert!(retain(pointer).unwrap() >= 2);
                    assert!(release(pointer).unwrap() >= 1);
                    release(pointer).unwrap();
                }
            });
        }
    });
    assert!(storage.is_unique());
}
