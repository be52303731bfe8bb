//! The setting for transparent huge pages, which exists on every target.

/// When the heap asks for transparent huge pages. See [`set_huge_pages`](crate::set_huge_pages).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum HugePages {
    /// As far as the program has been seen to fill them.
    #[default]
    Auto,
    /// Not at all.
    Never,
    /// For everything but big zeroed blocks, which may be sparse.
    Always,
}
