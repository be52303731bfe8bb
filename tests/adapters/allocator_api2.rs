use std::alloc::Layout;

use allocator_api2::alloc::Allocator;
use tensalloc::{Storage, Tensalloc};

#[test]
fn collections_of_both_versions_grow_and_shrink() {
    let mut old = allocator_api2_02::vec::Vec::new_in(Tensalloc);
    let mut new = allocator_api2::vec::Vec::new_in(Tensalloc);
    for n in 0..300_000u32 {
        old.push(n);
        new.push(n);
    }
    old.truncate(10);
    old.shrink_to_fit();
    assert!(old.iter().copied().eq(0..10) && new.iter().copied().eq(0..300_000));

    let address = new.as_ptr();
    assert_eq!(Storage::from_owner_mut::<u32, _>(new).unwrap().as_ptr(), address as *mut u8);
}

#[test]
fn a_block_keeps_its_bytes_between_any_two_layouts() {
    let layouts = [0, 1, 100, 5000, 3 << 20]
        .map(|size| [1, 64, 8192].map(|align| Layout::from_size_align(size, align).unwrap()));
    let layouts = layouts.as_flattened();
    for (&old, &new) in layouts.iter().flat_map(|old| layouts.iter().map(move |new| (old, new))) {
        // SAFETY: each block is used within its length, and given back once with its layout.
        unsafe {
            let mut block = Tensalloc.allocate_zeroed(old).unwrap();
            assert!(block.as_ref() == vec![0; old.size()]);
            block.as_mut().fill(7);
            let block = if new.size() >= old.size() {
                Tensalloc.grow(block.cast(), old, new)
            } else {
                Tensalloc.shrink(block.cast(), old, new)
            };
            let (block, kept) = (block.unwrap(), old.size().min(new.size()));
            assert_eq!((block.len(), block.addr().get() % new.align()), (new.size(), 0));
            assert!(std::slice::from_raw_parts(block.cast::<u8>().as_ptr(), kept) == vec![7; kept]);
            Tensalloc.deallocate(block.cast(), new);
        }
    }
}

#[test]
fn a_failed_growth_keeps_the_block() {
    let mut values = allocator_api2::vec![in Tensalloc; 1u8, 2, 3];
    assert!(std::hint::black_box(&mut values).try_reserve(isize::MAX as usize - 8).is_err());
    assert_eq!(values[..], [1, 2, 3]);
}
