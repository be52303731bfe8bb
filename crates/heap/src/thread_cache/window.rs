//! A thread's short cut into the page map: the tags of the region that it last freed a small block in.
//!
//! Most programs have all their spans in one region, so `free` finds a class with one load.

use core::ptr;

use crate::os::blank;
use crate::pages::Page;
use crate::spans::Tag;
use crate::sync::{AtomicU32, Cell, Relaxed};

/// Blank, it shows no page. The alignment keeps each of the bins that follow it in one cache line.
#[repr(align(16))]
pub struct Window {
    first: Cell<usize>,
    len: Cell<usize>,
    /// The exposed address of the tag of page `first`.
    tags: Cell<usize>,
}
blank!(Window { first, len, tags });

impl Window {
    /// The tag of the page that holds `addr`, if the window shows it.
    #[inline]
    pub fn tag(&self, addr: usize) -> Option<Tag> {
        let index = Page::containing(addr).0.wrapping_sub(self.first.get());
        if index >= self.len.get() {
            return None;
        }
        let tags = ptr::with_exposed_provenance::<AtomicU32>(self.tags.get());
        // SAFETY: `move_to` was given `len` tags that outlive the window.
        Some(Tag(unsafe { &*tags.add(index) }.load(Relaxed)))
    }

    /// Shows `tags`, which start at page `first`.
    ///
    /// # Safety
    ///
    /// `tags` outlives the window.
    #[inline]
    pub unsafe fn move_to(&self, first: Page, tags: &[AtomicU32]) {
        self.first.set(first.0);
        self.len.set(tags.len());
        self.tags.set(tags.as_ptr().expose_provenance());
    }
}
