//! What a call that has only a pointer needs to know about a page, in one word.

use super::class::Class;
use crate::geometry::PAGE;
use crate::pages::Page;

/// For a page of a span, the low 32 bits of the span's address, with its class plus one in the low
/// byte. For the first page of a live large block that was allocated by pointer, one more than the
/// block's offset in that page, above a zero byte. For any other page, zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(pub u32);

impl Tag {
    pub const NONE: Self = Self(0);

    pub fn of_span(start: Page, class: Class) -> Self {
        Self(start.addr() as u32 | (class.index() as u32 + 1))
    }

    #[inline]
    pub fn of_large(addr: usize) -> Self {
        Self(((addr % PAGE) as u32 + 1) << 8)
    }

    /// The index of the span's class, or `usize::MAX` for a page that is in no span.
    #[inline]
    pub fn class_index(self) -> usize {
        usize::from(self.0 as u8).wrapping_sub(1)
    }

    /// How far `addr`, which is in the page, lies into the span.
    #[inline]
    pub fn offset_of(self, addr: usize) -> u32 {
        (addr as u32).wrapping_sub(self.0 & !0xff)
    }

    /// The class of the small block that starts at `addr`, which is in the page, if one does.
    #[inline]
    pub fn small_block(self, addr: usize) -> Option<Class> {
        let (class, offset) = (Class::nth(self.class_index())?, self.offset_of(addr));
        (class.divides(offset) && class.block_at(offset as usize) < class.span_blocks())
            .then_some(class)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_knows_the_starts_of_its_spans_blocks_and_no_other_address() {
        let start = Page::containing(0x7f12_3456_0000);
        for class in Class::all() {
            let tag = Tag::of_span(start, class);
            for offset in (0..class.span_pages() * PAGE).step_by(8) {
                let is_block =
                    offset % class.size() == 0 && offset / class.size() < class.span_blocks();
                assert_eq!(tag.small_block(start.addr() + offset), is_block.then_some(class));
            }
        }
        assert_eq!(Tag::of_large(start.addr() + 64), Tag(65 << 8));
        assert_eq!(Tag::of_large(start.addr()).small_block(start.addr()), None);
    }
}
