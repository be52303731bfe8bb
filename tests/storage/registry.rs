//! Which allocator a new storage gets.

use std::cell::RefCell;
use std::sync::Arc;
use std::thread;

use tensalloc::storage::{Error, Scope, registry};
use tensalloc::{Device, Storage};

use crate::refused;
use crate::support::{Meter, OnDrop, alone};

/// How many bytes each meter supplies for a new storage of one byte.
fn served<const N: usize>(meters: [&Meter; N]) -> [usize; N] {
    let _storage = Storage::zeroed(1).unwrap();
    meters.map(Meter::live)
}

#[test]
fn equal_or_higher_priority_replaces_and_the_default_stays_reachable() {
    alone(|| {
        let [a, b] = [Meter::new(), Meter::new()];
        registry::register(a.clone(), 3).unwrap();
        refused!(registry::register(b.clone(), 2), Error::Outranked { offered: 2, current: 3 });
        assert_eq!(served([&a, &b]), [1, 0]);
        registry::register(b.clone(), 3).unwrap();
        assert_eq!(thread::scope(|scope| scope.spawn(|| served([&a, &b])).join().unwrap()), [0, 1]);

        let default = Scope::enter(registry::default(Device::Host).unwrap());
        assert_eq!(served([&a, &b]), [0, 0]);
        drop(default);
        registry::reset(Device::Host);
        assert_eq!(served([&a, &b]), [0, 0]);
    });
}

#[test]
fn a_replaced_allocator_lives_exactly_as_long_as_its_storages() {
    alone(|| {
        let meter = Meter::new();
        let alive = Arc::downgrade(&meter);
        registry::register(meter, 0).unwrap();
        let mut storage = Storage::zeroed(1).unwrap();
        registry::reset(Device::Host);

        storage.resize(9).unwrap();
        assert_eq!(alive.upgrade().unwrap().live(), 9);
        drop(storage);
        assert!(alive.upgrade().is_none());
    });
}

#[test]
fn allocation_goes_on_while_allocators_are_swapped() {
    alone(|| {
        let meters: Vec<_> = (0..2000).map(|_| Meter::new()).collect();
        registry::register(meters[0].clone(), 0).unwrap();
        let made = thread::scope(|scope| {
            let swapper = scope.spawn(|| {
                meters.iter().for_each(|meter| registry::register(meter.clone(), 0).unwrap());
            });
            let work = std::iter::repeat_with(|| Storage::zeroed(8).unwrap());
            work.take_while(|_| !swapper.is_finished()).count() + 1
        });
        registry::reset(Device::Host);
        assert_eq!(meters.iter().map(|meter| meter.calls()).sum::<usize>(), made);
        assert!(meters.iter().all(|meter| meter.live() == 0 && Arc::strong_count(meter) == 1));
    });
}

#[test]
fn scopes_nest_end_in_any_order_and_stay_on_their_thread() {
    let [a, b, c] = [Meter::new(), Meter::new(), Meter::new()];
    let serving = || served([&a, &b, &c]);
    let [outer, middle, inner] = [&a, &b, &c].map(|meter| Scope::enter(meter.clone()));
    assert_eq!(serving(), [0, 0, 1]);
    assert_eq!(thread::scope(|scope| scope.spawn(serving).join().unwrap()), [0, 0, 0]);
    drop(middle);
    assert_eq!(serving(), [0, 0, 1]);
    drop(inner);
    assert_eq!(serving(), [1, 0, 0]);
    drop(outer);
    assert_eq!(serving(), [0, 0, 0]);
}

#[test]
fn storages_and_scopes_work_while_a_thread_exits() {
    type Destructor = OnDrop<fn()>;
    thread_local!(static LATE: RefCell<Option<Destructor>> = const { RefCell::new(None) });

    alone(|| {
        let meter = Meter::new();
        registry::register(meter.clone(), 0).unwrap();
        let exiting = thread::spawn(|| {
            // First, so that it is destroyed after the crate's own thread-local values.
            LATE.set(Some(OnDrop(vec![], || {
                drop(Storage::zeroed(1).unwrap());
                drop(Scope::enter(Meter::new()));
            })));
            drop(Storage::zeroed(1).unwrap());
            drop(Scope::enter(Meter::new()));
        });
        exiting.join().unwrap();
        assert_eq!((meter.calls(), meter.live()), (2, 0));
    });
}
