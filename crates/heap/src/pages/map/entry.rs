//! What the page map records about the pages that are in use.

use crate::records::Id;

/// What a page in use belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// Nothing, or a large block that starts on an earlier page.
    None,
    /// Any page of a span.
    Span(Id),
    /// The first page of a large block. It is `watched` if it was big and zeroed.
    Large { pages: usize, watched: bool },
}

impl Entry {
    /// Bit 31 marks a large block, bit 30 a watched one. The rest hold its pages, or a span's id.
    const LARGE: u32 = 1 << 31;
    const WATCHED: u32 = 1 << 30;

    /// The most pages in a block: 4 TiB.
    pub const MAX_PAGES: usize = Self::WATCHED as usize - 1;

    #[inline]
    pub(super) fn pack(self) -> u32 {
        match self {
            Self::None => 0,
            Self::Span(id) => id.bits(),
            Self::Large { pages, watched } => {
                Self::LARGE | if watched { Self::WATCHED } else { 0 } | pages as u32
            }
        }
    }

    #[inline]
    pub(super) fn unpack(bits: u32) -> Self {
        if bits & Self::LARGE == 0 {
            return Id::from_bits(bits).map_or(Self::None, Self::Span);
        }
        Self::Large { pages: bits as usize & Self::MAX_PAGES, watched: bits & Self::WATCHED != 0 }
    }
}
