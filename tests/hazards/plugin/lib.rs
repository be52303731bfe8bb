//! A shared library with a heap of its own, as a Python extension would have.
//!
//! It uses no thread-local of its own: one with a destructor would keep it loaded.

use std::hint::black_box;

#[global_allocator]
static HEAP: tensalloc::Tensalloc = tensalloc::Tensalloc;

/// Fills `count` blocks of `size` bytes, frees them, and returns how many had kept their contents.
#[unsafe(no_mangle)]
pub extern "C" fn fill_and_free(count: usize, size: usize) -> usize {
    let blocks: Vec<Vec<u8>> = (0..count).map(|index| vec![index as u8 | 1; size]).collect();
    let intact = |(index, block): &(usize, &Vec<u8>)| block[size - 1] == *index as u8 | 1;
    black_box(&blocks).iter().enumerate().filter(intact).count()
}
