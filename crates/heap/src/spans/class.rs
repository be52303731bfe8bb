//! Size classes: every multiple of 8 up to 128 bytes, then four to each doubling.
//!
//! A class's size is a multiple of every power of two that divides a request it serves. So rounding
//! a size up to its alignment is all that alignment takes.

use core::alloc::Layout;

use crate::geometry::{PAGE, SMALL_MAX, SPAN_BLOCKS, scaled};
use crate::policy::tuning::{BIN_BLOCKS, BIN_BYTES, SPAN_BYTES};

const GRAIN: usize = 8;
const LINEAR_MAX: usize = 128;
const PER_DOUBLING: usize = 4;

pub const CLASSES: usize =
    LINEAR_MAX / GRAIN + PER_DOUBLING * (SMALL_MAX / LINEAR_MAX).ilog2() as usize;

/// Slots that the bins of one thread cache have together.
pub const BIN_SLOTS: usize =
    (SHAPES[CLASSES - 1].first_slot + SHAPES[CLASSES - 1].bin_blocks) as usize;

/// The offset of a request's last byte, once its size is rounded up to its alignment.
#[inline]
pub fn last_byte(size: usize, align: usize) -> usize {
    size.wrapping_sub(1) | (align - 1)
}

/// A size class. It is always below [`CLASSES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class(u8);

impl Class {
    /// The class that serves `layout`, or `None` if it is large.
    #[inline]
    pub fn of(layout: Layout) -> Option<Self> {
        Self::ending_at(last_byte(layout.size(), layout.align()))
    }

    /// The class that serves a request with this [`last_byte`], or `None` if it is large.
    #[inline]
    pub fn ending_at(last: usize) -> Option<Self> {
        BY_GRAIN.get(last / GRAIN).copied()
    }

    /// The class with this [`index`](Self::index), if there is one.
    #[inline]
    pub fn nth(index: usize) -> Option<Self> {
        (index < CLASSES).then_some(Self(index as u8))
    }

    /// The class with this [`index`](Self::index), or the last one.
    #[inline]
    pub fn from_index(index: u8) -> Self {
        Self(index.min(CLASSES as u8 - 1))
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..CLASSES as u8).map(Self)
    }

    #[inline]
    pub fn index(self) -> usize {
        // SAFETY: every constructor stays below `CLASSES`.
        unsafe { core::hint::assert_unchecked((self.0 as usize) < CLASSES) };
        self.0 as usize
    }

    #[inline]
    fn shape(self) -> &'static Shape {
        &SHAPES[self.index()]
    }

    /// Bytes in a block.
    #[inline]
    pub fn size(self) -> usize {
        self.shape().size as usize
    }

    /// Blocks in a span.
    #[inline]
    pub fn span_blocks(self) -> usize {
        self.shape().span_blocks as usize
    }

    /// Words in a span's bitmap.
    #[inline]
    pub fn span_words(self) -> usize {
        self.span_blocks().div_ceil(64)
    }

    /// Pages in a span.
    #[inline]
    pub fn span_pages(self) -> usize {
        self.shape().span_pages as usize
    }

    /// The alignment of a span, in pages, that aligns every block as its size would.
    pub fn span_align(self) -> usize {
        (1usize << self.size().trailing_zeros()).div_ceil(PAGE)
    }

    /// Which block of a span holds the byte at `offset`.
    #[inline]
    pub fn block_at(self, offset: usize) -> usize {
        (offset * RECIPROCALS[self.index()] as usize) >> 32
    }

    /// Whether `offset` in a span is a multiple of the size: Lemire's test that the quotient has no fraction.
    #[inline]
    pub fn divides(self, offset: u32) -> bool {
        offset.wrapping_mul(RECIPROCALS[self.index()]) < RECIPROCALS[self.index()]
    }

    /// Where this class's bin starts among a cache's slots, and how many it may come to use.
    pub fn bin_slots(self) -> (u32, u32) {
        (self.shape().first_slot, self.shape().bin_blocks)
    }
}

#[derive(Clone, Copy)]
struct Shape {
    size: u32,
    span_blocks: u32,
    span_pages: u32,
    first_slot: u32,
    bin_blocks: u32,
}

const fn clamp(value: usize, low: usize, high: usize) -> usize {
    if value < low {
        low
    } else if value > high {
        high
    } else {
        value
    }
}

impl Shape {
    const fn new(size: usize, first_slot: u32) -> Self {
        let fewest = scaled(BIN_BYTES / SMALL_MAX / 2, 2);
        let mut pages = (clamp(SPAN_BYTES / size, fewest, SPAN_BLOCKS) * size).div_ceil(PAGE);
        // Lengthen the span until what is left after its last block is under 1% of it.
        while !cfg!(tensalloc_loom) && pages * PAGE % size * 100 > pages * PAGE {
            pages += 1;
        }
        Self {
            size: size as u32,
            span_blocks: clamp(pages * PAGE / size, 0, SPAN_BLOCKS) as u32,
            span_pages: pages as u32,
            first_slot,
            bin_blocks: clamp(BIN_BYTES / size, 0, BIN_BLOCKS) as u32,
        }
    }

    const fn next(&self) -> Self {
        let size = self.size as usize;
        let step = if size < LINEAR_MAX { GRAIN } else { (1 << size.ilog2()) / PER_DOUBLING };
        Self::new(size + step, self.first_slot + self.bin_blocks)
    }
}

static SHAPES: [Shape; CLASSES] = {
    let mut shapes = [Shape::new(GRAIN, 0); CLASSES];
    let mut index = 1;
    while index < CLASSES {
        shapes[index] = shapes[index - 1].next();
        index += 1;
    }
    shapes
};

/// `2^32 / size`, rounded up, which divides any offset in a span exactly. A constant, because a shared library
/// would have to load the address of a static first.
const RECIPROCALS: &[u32; CLASSES] = &{
    let (mut reciprocals, mut index) = ([0; CLASSES], 0);
    while index < CLASSES {
        reciprocals[index] = (1u64 << 32).div_ceil(SHAPES[index].size as u64) as u32;
        index += 1;
    }
    reciprocals
};

// A constant, so that a layout known at compile time has its class known too.
#[allow(clippy::large_const_arrays)]
const BY_GRAIN: &[Class; SMALL_MAX / GRAIN] = &{
    let mut classes = [Class(0); SMALL_MAX / GRAIN];
    let (mut grain, mut class) = (0, 0);
    while grain < classes.len() {
        if grain * GRAIN >= SHAPES[class].size as usize {
            class += 1;
        }
        classes[grain] = Class(class as u8);
        grain += 1;
    }
    classes
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_layout_gets_the_smallest_class_that_holds_and_aligns_it() {
        for align in (0..=SMALL_MAX.ilog2() + 1).map(|shift| 1 << shift) {
            for size in 1..=SMALL_MAX + 1 {
                let expected =
                    Class::all().find(|class| class.size() >= size.next_multiple_of(align));
                assert_eq!(Class::of(Layout::from_size_align(size, align).unwrap()), expected);
                if let Some(class) = expected {
                    assert_eq!(class.size() % align, 0);
                    assert_eq!(class.span_align() * PAGE % align, 0);
                }
            }
        }
    }

    #[test]
    fn the_reciprocal_divides_every_offset_in_a_span() {
        for class in Class::all() {
            assert!(class.span_blocks() * class.size() <= class.span_pages() * PAGE);
            for offset in 0..class.span_pages() * PAGE {
                assert_eq!(class.block_at(offset), offset / class.size());
                assert_eq!(class.divides(offset as u32), offset % class.size() == 0);
            }
        }
    }

    #[test]
    fn no_index_makes_a_class_past_the_last() {
        assert_eq!(
            (Class::nth(CLASSES), Some(Class::from_index(u8::MAX))),
            (None, Class::all().last())
        );
    }

    #[test]
    fn a_bitmap_has_a_bit_for_each_block() {
        assert!(Class::all().all(|class| 64 * class.span_words() >= class.span_blocks()));
    }
}
