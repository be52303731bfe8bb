//! A pool for another device plugs in, and is told the right stream at each call.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use tensalloc::host::{Cache, Padded};
use tensalloc::storage::{Access, Allocator, Block, Builder, Error, Scope, Stream, registry};
use tensalloc::{Device, Storage, Tensalloc};

use crate::refused;
use crate::support::bytes;

/// Host memory posing as a device's. Its work runs only when the host waits for it.
struct Pool {
    device: Device,
    log: Mutex<Vec<String>>,
    queued: Mutex<Vec<Work>>,
    fails_at: Mutex<&'static str>,
}

struct Work(Box<dyn FnOnce()>);

// SAFETY: it holds only pointers into blocks.
unsafe impl Send for Work {}

fn stream(name: &'static str) -> Stream {
    Stream::new(Arc::new(name))
}

impl Pool {
    fn new(index: u16) -> Arc<Self> {
        let (log, queued, fails_at) = Default::default();
        Arc::new(Self { device: Device::Cuda(index), log, queued, fails_at })
    }

    fn on(self: &Arc<Self>, name: &'static str) -> Builder {
        Storage::builder().allocator(self.clone()).stream(stream(name))
    }

    fn call(&self, name: &str, stream: &Stream) -> Result<(), Error> {
        let stream = stream.downcast_ref::<&str>().unwrap_or(&"default");
        self.log.lock().unwrap().push(format!("{name}:{stream}"));
        if *self.fails_at.lock().unwrap() == name {
            return Err(Error::Backend("injected".into()));
        }
        Ok(())
    }

    fn queue(&self, work: impl FnOnce() + 'static) {
        self.queued.lock().unwrap().push(Work(Box::new(work)));
    }

    fn calls(&self) -> String {
        std::mem::take(&mut *self.log.lock().unwrap()).join(" ")
    }
}

// SAFETY: the blocks are `Tensalloc`'s, and one queue keeps all the work in order.
unsafe impl Allocator for Pool {
    fn device(&self) -> Device {
        self.device
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block, Error> {
        self.call("allocate", stream)?;
        Tensalloc.allocate(layout, stream)
    }

    unsafe fn deallocate(&self, block: Block, stream: &Stream) {
        self.call("free", stream).unwrap();
        // SAFETY: the caller's contract.
        self.queue(move || unsafe { Tensalloc.deallocate(block, &Stream::DEFAULT) });
    }

    unsafe fn fill(
        &self,
        to: NonNull<u8>,
        len: usize,
        byte: u8,
        stream: &Stream,
    ) -> Result<(), Error> {
        self.call("fill", stream)?;
        // SAFETY: the caller's contract.
        self.queue(move || unsafe { to.write_bytes(byte, len) });
        Ok(())
    }

    unsafe fn copy(
        &self,
        from: (Device, NonNull<u8>),
        to: (Device, NonNull<u8>),
        len: usize,
        stream: &Stream,
    ) -> Result<(), Error> {
        self.call("copy", stream)?;
        // SAFETY: the caller's contract.
        self.queue(move || unsafe { to.1.copy_from_nonoverlapping(from.1, len) });
        Ok(())
    }

    unsafe fn record_use(&self, _: &Block, stream: &Stream) -> Result<(), Error> {
        self.call("use", stream)
    }

    fn synchronize(&self, stream: &Stream) -> Result<(), Error> {
        self.queued.lock().unwrap().drain(..).for_each(|work| (work.0)());
        self.call("wait", stream)
    }
}

fn download(storage: &Storage) -> Vec<u8> {
    bytes(&Storage::builder().copy_of(storage).unwrap()).to_vec()
}

#[test]
fn work_stays_on_the_storages_stream_and_only_host_copies_wait() {
    let pool = Pool::new(0);
    let mut storage = pool.on("a").copy_of_slice(&[1u8, 2]).unwrap();
    assert_eq!(pool.calls(), "allocate:a use:a copy:a wait:a");
    refused!(storage.as_slice::<u8>(), Error::NotOnHost(Device::Cuda(0)));
    refused!(storage.make_mut::<u8>(), Error::NotOnHost(_));

    storage.resize(3).unwrap();
    assert_eq!(pool.calls(), "use:a allocate:a copy:a free:a fill:a");

    let mut twin = storage.clone();
    twin.make_unique().unwrap();
    twin.fill(9).unwrap();
    assert_eq!(pool.calls(), "allocate:a use:a use:a copy:a use:a fill:a");

    storage.record_use(&stream("c")).unwrap();
    storage.move_to(&pool.on("b")).unwrap();
    assert_eq!(pool.calls(), "use:c allocate:b use:b use:b copy:b free:a");

    assert_eq!(download(&storage), [1, 2, 0]);
    assert_eq!(pool.calls(), "use:b copy:b wait:b");
    assert_eq!(download(&twin), [9; 3]);
}

#[test]
fn foreign_device_memory_is_waited_for_before_its_owner_can_go() {
    let pool = Pool::new(1);
    let _scope = Scope::enter(pool.clone());
    let mut owner = vec![4u8, 5];
    let start = NonNull::new(owner.as_mut_ptr()).unwrap();
    let builder = Storage::builder().device(pool.device).stream(stream("theirs"));
    // SAFETY: to this pool, a vector is device memory.
    let mut storage = unsafe { builder.foreign(start, 2, Access::Exclusive, owner) }.unwrap();
    refused!(storage.record_use(&stream("b")), Error::Unsupported(_));

    storage.fill(6).unwrap();
    assert_eq!(pool.calls(), "wait:theirs fill:theirs wait:theirs");
    storage.move_to(&pool.on("b")).unwrap();
    assert_eq!(pool.calls(), "allocate:b wait:theirs use:b copy:b wait:b");
    assert_eq!(download(&storage), [6, 6]);
}

#[test]
fn foreign_memory_is_served_by_the_allocator_that_its_builder_names() {
    static THEIRS: [u8; 2] = [4, 5];
    let (pool, start) = (Pool::new(5), NonNull::from(&THEIRS).cast());
    // SAFETY: to this pool, a static is device memory.
    let mut storage = unsafe { pool.on("a").foreign(start, 2, Access::ReadOnly, ()) }.unwrap();
    assert_eq!(download(&storage), [4, 5]);
    storage.make_unique().unwrap();
    storage.resize(3).unwrap();
    assert_eq!(download(&storage), [4, 5, 0]);
}

#[test]
fn device_memory_that_others_may_write_is_copied_by_unsafe_code() {
    let mut storage = Pool::new(6).on("a").zeroed(2).unwrap();
    let _export = storage.export_mut().unwrap();
    let (ones, mut seen) = (Storage::from_owner([1u8; 2]).unwrap(), Storage::zeroed(2).unwrap());
    refused!(seen.copy_from(&storage), Error::OthersMayWrite);
    // SAFETY: nothing writes through the export.
    unsafe {
        storage.copy_from_unchecked(&ones).unwrap();
        seen.copy_from_unchecked(&storage).unwrap();
        refused!(ones.clone().copy_from_unchecked(&storage), Error::ReadOnly);
    }
    assert_eq!(bytes(&seen), [1, 1]);
}

#[test]
fn one_devices_default_stream_is_not_taken_for_anothers() {
    let (from, to) = (Pool::new(7), Pool::new(8));
    let source = from.on("a").filled(2, 9).unwrap();
    from.calls();
    let copy = Storage::builder().allocator(to.clone()).copy_of(&source).unwrap();
    assert_eq!(from.calls(), "use:a wait:a");
    assert_eq!(to.calls(), "allocate:default use:default copy:default wait:default");
    assert_eq!(download(&copy), [9, 9]);

    // A counted stream means the same to both, so the host need not wait.
    to.on("b").copy_of(&source).unwrap();
    assert_eq!(from.calls(), "use:b");
    assert!(to.calls().ends_with("allocate:b use:b copy:b free:b"));
}

#[test]
fn a_failed_call_leaves_the_storage_whole_and_leaks_no_block() {
    for failing in ["use", "allocate", "copy", "fill"] {
        let pool = Pool::new(2);
        let mut storage = pool.on("a").copy_of_slice(&[1u8, 2]).unwrap();
        *pool.fails_at.lock().unwrap() = failing;
        refused!(storage.resize(100), Error::Backend(_));
        *pool.fails_at.lock().unwrap() = "";
        assert_eq!(download(&storage), [1, 2]);
        storage.resize(3).unwrap();
        assert_eq!(download(&storage), [1, 2, 0]);

        drop(storage);
        let calls = pool.calls();
        let made = calls.matches("allocate").count() - usize::from(failing == "allocate");
        assert_eq!(calls.matches("free").count(), made, "{calls}");
    }
}

#[test]
fn each_device_has_its_own_slot_and_default() {
    let (first, second, device) = (Pool::new(3), Pool::new(3), Device::Cuda(3));
    let builder = Storage::builder().device(device);
    refused!(builder.zeroed(1), Error::NoAllocator(Device::Cuda(3)));
    assert!(registry::default(device).is_err());

    registry::register(first.clone(), 1).unwrap();
    registry::register(second.clone(), 1).unwrap();
    assert_eq!(builder.zeroed(1).unwrap().device(), device);
    assert_eq!(Storage::zeroed(1).unwrap().device(), Device::Host);
    assert_eq!(
        (&*first.calls(), &*second.calls()),
        ("", "allocate:default fill:default free:default")
    );

    let default: Arc<dyn Allocator> = first.clone();
    assert!(Arc::ptr_eq(&registry::default(device).unwrap(), &default));
    registry::reset(device);
    builder.zeroed(1).unwrap();
    assert_eq!((first.calls().is_empty(), second.calls().is_empty()), (false, true));
}

#[test]
fn wrappers_that_touch_the_bytes_refuse_a_device() {
    let wrappers: [Arc<dyn Allocator>; 2] =
        [Cache::new(Pool::new(4), 64), Arc::new(Padded::new(Pool::new(4)))];
    for wrapper in wrappers {
        refused!(Storage::builder().allocator(wrapper).zeroed(1), Error::Unsupported(_));
    }
}
