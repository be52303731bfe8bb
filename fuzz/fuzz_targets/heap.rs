//! Sequences of calls to the heap.

#![no_main]

#[global_allocator]
static ALLOC: tensalloc::Tensalloc = tensalloc::Tensalloc;

libfuzzer_sys::fuzz_target!(|sizes: Vec<u16>| {
    let blocks: Vec<_> = sizes.iter().map(|&n| vec![n; n.into()]).collect();
    for (block, size) in blocks.iter().zip(sizes) {
        assert!(block.iter().all(|&value| value == size));
    }
});
