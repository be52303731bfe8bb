//! Raw blocks from the global allocator.

use std::alloc::{self, Layout};
use std::hint::black_box;
use std::ptr::NonNull;

/// A block aligned as most structs are.
pub type Object = Block<8>;
/// A block aligned as tensor libraries ask.
pub type Buffer = Block<64>;

/// An owned block whose contents are unspecified.
pub struct Untouched<const ALIGN: usize> {
    start: NonNull<u8>,
    size: usize,
}

// SAFETY: the block is owned, and a global allocator accepts it back from any thread.
unsafe impl<const ALIGN: usize> Send for Untouched<ALIGN> {}

impl<const ALIGN: usize> Untouched<ALIGN> {
    /// Allocates `size` bytes, or one byte for an empty request.
    #[inline]
    pub fn new(size: usize) -> Self {
        let size = size.max(1);
        let layout = Layout::from_size_align(size, ALIGN).unwrap();
        // SAFETY: the size is not zero. `black_box` keeps the compiler from removing the call.
        let start = black_box(unsafe { alloc::alloc(layout) });
        let start = NonNull::new(start).unwrap_or_else(|| alloc::handle_alloc_error(layout));
        Self { start, size }
    }

    /// The size, spoilt if the block is misaligned.
    #[inline]
    pub fn checksum(&self) -> u64 {
        (self.size + self.start.addr().get() % ALIGN) as u64
    }
}

impl<const ALIGN: usize> Drop for Untouched<ALIGN> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `new` validated this layout and allocated the block with it.
        unsafe {
            let layout = Layout::from_size_align_unchecked(self.size, ALIGN);
            alloc::dealloc(self.start.as_ptr(), layout);
        }
    }
}

/// An owned block of which at least the first and last bytes are written.
pub struct Block<const ALIGN: usize>(Untouched<ALIGN>);

impl<const ALIGN: usize> Block<ALIGN> {
    /// Writes `tag` to both ends of a new block.
    #[inline]
    pub fn tagged(size: usize, tag: u8) -> Self {
        let block = Untouched::new(size);
        // SAFETY: both bytes are inside the block, which is not empty.
        unsafe {
            block.start.write(tag);
            block.start.add(block.size - 1).write(tag);
        }
        Self(block)
    }

    /// Writes `tag` to every byte of a new block.
    pub fn filled(size: usize, tag: u8) -> Self {
        let block = Untouched::new(size);
        // SAFETY: exactly the block is written.
        unsafe { block.start.write_bytes(tag, block.size) };
        // Or the compiler may drop the writes that nobody reads before the free.
        black_box(block.start);
        Self(block)
    }

    /// Reads both ends and frees the block.
    #[inline]
    pub fn finish(self) -> u64 {
        let Untouched { start, size } = self.0;
        // SAFETY: every constructor writes these two bytes.
        let (first, last) = unsafe { (start.read(), start.add(size - 1).read()) };
        self.0.checksum() + u64::from(first) * u64::from(last)
    }
}
