//! Allocated storages: layout, views, splits, resizing and copy-on-write.

use std::alloc::Layout;
use std::ops::Bound;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use rayon::prelude::*;
use tensalloc::storage::{Allocator, Block, Error, Stream, by_pointer};
use tensalloc::{Storage, Tensalloc};

use crate::refused;
use crate::support::{Meter, bytes};

#[test]
fn storages_are_aligned_and_zeroed_after_dirty_reuse() {
    for len in [0, 1, 63, 64, 65, 4096, 16 << 10, (1 << 20) + 1] {
        for align in [1, 64, 4096, 2 << 20] {
            let builder = Storage::builder().align(align);
            drop(builder.filled(len, 0xee).unwrap());
            let storage = builder.zeroed(len).unwrap();
            assert_eq!(storage.as_ptr().addr() % align.max(64), 0);
            assert_eq!(bytes(&storage), vec![0; len]);
        }
    }
}

#[test]
fn size_zero_never_meets_the_allocator() {
    let meter = Meter::new();
    let mut storage = meter.builder().zeroed(0).unwrap();
    storage.clone().make_unique().unwrap();
    assert_eq!(meter.calls(), 0);

    storage.resize(5).unwrap();
    assert_eq!((bytes(&storage), meter.live()), (&[0; 5][..], 5));
    storage.resize(0).unwrap();
    assert_eq!((meter.calls(), meter.live()), (1, 0));
}

#[test]
fn impossible_requests_are_errors() {
    refused!(Storage::zeroed(usize::MAX), Error::InvalidLayout { .. });
    for align in [0, 3, 96] {
        refused!(
            Storage::builder().align(align).copy_of_slice(&[0u64]),
            Error::InvalidLayout { .. }
        );
    }
    refused!(Storage::builder().generate(usize::MAX / 2, |_| 0u32), Error::InvalidLayout { .. });

    let mut storage = Storage::from_slice(&[1u8; 8]).unwrap();
    refused!(storage.resize(usize::MAX), Error::InvalidLayout { .. });
    refused!(storage.view(..9), Error::OutOfBounds { end: 9, len: 8, .. });
    refused!(storage.view(..=usize::MAX), Error::OutOfBounds { .. });
    refused!(
        storage.view((Bound::Excluded(usize::MAX), Bound::Unbounded)),
        Error::OutOfBounds { .. }
    );
    refused!(storage.view(1..5).unwrap().as_slice::<u32>(), Error::ElementMismatch { .. });
    refused!(storage.view(..6).unwrap().as_slice::<u32>(), Error::ElementMismatch { len: 6, .. });
    refused!(
        storage.copy_from(&Storage::zeroed(7).unwrap()),
        Error::LengthMismatch { from: 7, to: 8 }
    );
    assert_eq!(bytes(&storage), [1; 8]);
}

#[test]
fn a_view_holds_its_parent() {
    let meter = Meter::new();
    let parent = meter.builder().generate(100, |index| index as u8).unwrap();
    let mut view = parent.view(10..50).unwrap().view(5..=7).unwrap();
    drop(parent);
    assert_eq!((bytes(&view), view.offset(), meter.live()), (&[15, 16, 17][..], 15, 100));
    view.fill(1).unwrap();
    refused!(view.resize(4), Error::NotResizable);
    drop(view);
    assert_eq!(meter.live(), 0);
}

#[test]
fn every_kind_of_reference_blocks_writing_resizing_and_moving() {
    struct Pointer(*mut u8);

    impl Drop for Pointer {
        fn drop(&mut self) {
            // SAFETY: the count is ours.
            unsafe { by_pointer::release(self.0).unwrap() };
        }
    }

    type Hold = fn(&mut Storage) -> Box<dyn std::any::Any>;
    let holds: [Hold; 6] = [
        |storage| Box::new(storage.clone()),
        |storage| Box::new(storage.view(0..0).unwrap()),
        |storage| Box::new(storage.downgrade()),
        |storage| Box::new(storage.export()),
        |storage| Box::new(storage.export_mut().unwrap()),
        |storage| {
            // SAFETY: no slice is in use.
            let pointer = unsafe { by_pointer::adopt(storage.clone()) };
            Box::new(Pointer(pointer.unwrap().as_ptr()))
        },
    ];
    for hold in holds {
        let (mut storage, meter) = (Storage::from_slice(&[1u8, 2]).unwrap(), Meter::new());
        let held = hold(&mut storage);
        refused!(storage.as_mut_slice::<u8>(), Error::NotUnique { .. });
        refused!(storage.fill(0), Error::NotUnique { .. });
        refused!(storage.resize(3), Error::NotUnique { .. });
        refused!(storage.move_to(&meter.builder()), Error::NotUnique { .. });
        storage = storage.into_view_mut::<u8>().unwrap_err().storage;

        drop(held);
        storage.resize(3).unwrap();
        storage.move_to(&meter.builder()).unwrap();
        assert_eq!((bytes(&storage), meter.live()), (&[1, 2, 0][..], 3));
    }
}

#[test]
fn resizing_keeps_the_start_and_zeroes_the_rest() {
    for builder in [Storage::builder(), Meter::new().builder()] {
        let mut storage = builder.clone().align(256).zeroed(0).unwrap();
        for len in [100, 101, 20_000, 5 << 20, 3 << 20, 70_000, 9, 9, 4000] {
            let mut expected = vec![7; storage.len()];
            expected.resize(len, 0);
            storage.fill(7).unwrap();
            storage.resize(len).unwrap();
            assert!(bytes(&storage) == expected && storage.as_ptr().addr() % 256 == 0);
        }
        refused!(builder.fixed_size().zeroed(8).unwrap().resize(9), Error::NotResizable);
    }
}

#[test]
fn a_panic_in_the_middle_of_a_resize_leaves_the_storage_within_its_block() {
    struct PanicsOnFree;

    // SAFETY: every block is `Tensalloc`'s.
    unsafe impl Allocator for PanicsOnFree {
        fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block, Error> {
            Tensalloc.allocate(layout, stream)
        }

        unsafe fn deallocate(&self, block: Block, stream: &Stream) {
            let size = block.size();
            // SAFETY: the caller's contract.
            unsafe { Tensalloc.deallocate(block, stream) };
            assert_ne!(size, 100);
        }
    }

    for len in [0, 10, 200] {
        let mut storage =
            Storage::builder().allocator(Arc::new(PanicsOnFree)).filled(100, 3).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| storage.resize(len))).is_err());
        assert_eq!(bytes(&storage), vec![3; len.min(100)]);
        assert_eq!(storage.offset(), 0);
        storage.resize(storage.len()).expect("it covers the whole of its memory");
    }
}

#[test]
fn copy_on_write_copies_once_from_the_same_allocator() {
    let meter = Meter::new();
    let original = meter.builder().copy_of_slice(&[1u32, 2, 3]).unwrap();
    let mut tail = original.view(4..).unwrap();
    tail.make_mut::<u32>().unwrap()[0] = 8;
    tail.make_mut::<u32>().unwrap()[1] = 9;
    assert_eq!(original.as_slice::<u32>().unwrap(), [1, 2, 3]);
    assert_eq!(tail.as_slice::<u32>().unwrap(), [8, 9]);
    assert_eq!((meter.calls(), meter.live()), (2, 12 + 8));
}

#[test]
fn a_weak_reference_holds_neither_the_block_nor_the_allocator() {
    let meter = Meter::new();
    let weak = meter.builder().zeroed(64).unwrap().downgrade();
    assert_eq!((meter.live(), Arc::strong_count(&meter), weak.strong_count()), (0, 1, 0));
    assert!(weak.clone().upgrade().is_none());
}

#[test]
fn threads_write_disjoint_parts() {
    const COUNT: u32 = 100_003;
    let storage = Storage::zeroed(4 * COUNT as usize).unwrap();
    let parts: Vec<_> = storage.into_view_mut::<u32>().unwrap().into_chunks(1000).collect();
    let wholes: Vec<_> = (parts.into_par_iter().enumerate())
        .filter_map(|(index, mut part)| {
            part.iter_mut()
                .zip(1000 * index as u32..)
                .for_each(|(element, value)| *element = value);
            part.finish()
        })
        .collect();
    let [whole] = &wholes[..] else { panic!("{wholes:?}") };
    assert!(whole.is_unique() && whole.as_slice::<u32>().unwrap().iter().copied().eq(0..COUNT));
}

#[test]
#[should_panic = "cannot split 2 elements at 3"]
fn a_split_past_the_end_panics() {
    let _ = Storage::zeroed(8).unwrap().into_view_mut::<u32>().unwrap().split_off(3);
}

#[test]
fn counts_and_identity_follow_the_memory() {
    let (storage, other) = (Storage::zeroed(8).unwrap(), Storage::zeroed(8).unwrap());
    let (view, weak) = (storage.view(4..).unwrap(), storage.downgrade());
    assert!(view.shares_memory_with(&storage) && !view.shares_memory_with(&other));
    assert_eq!(weak.strong_count(), 2);
    drop((storage, view));
    assert_eq!(weak.strong_count(), 0);
}
