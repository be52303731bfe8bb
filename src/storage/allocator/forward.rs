//! Allocators that pass their calls on to another.

use core::alloc::Layout;
use std::sync::Arc;

use crate::storage::{Allocator, Block, Error, Stream};

/// Writes the named methods of [`Allocator`] as calls to the allocator that `$inner` gives.
macro_rules! forward {
    ($this:ident => $inner:expr; $($method:ident),+) => {
        $($crate::storage::allocator::forward!(@$method $this $inner);)+
    };
    (@device $this:ident $inner:expr) => {
        fn device(&$this) -> $crate::Device {
            $inner.device()
        }
    };
    (@fill $this:ident $inner:expr) => {
        unsafe fn fill(
            &$this,
            to: core::ptr::NonNull<u8>,
            len: usize,
            byte: u8,
            stream: &Stream,
        ) -> Result<(), Error> {
            // SAFETY: the caller's contract.
            unsafe { $inner.fill(to, len, byte, stream) }
        }
    };
    (@copy $this:ident $inner:expr) => {
        unsafe fn copy(
            &$this,
            from: ($crate::Device, core::ptr::NonNull<u8>),
            to: ($crate::Device, core::ptr::NonNull<u8>),
            len: usize,
            stream: &Stream,
        ) -> Result<(), Error> {
            // SAFETY: the caller's contract.
            unsafe { $inner.copy(from, to, len, stream) }
        }
    };
    (@record_use $this:ident $inner:expr) => {
        unsafe fn record_use(&$this, block: &Block, stream: &Stream) -> Result<(), Error> {
            // SAFETY: the caller's contract.
            unsafe { $inner.record_use(block, stream) }
        }

        unsafe fn record_read(&$this, block: &Block, stream: &Stream) -> Result<(), Error> {
            // SAFETY: the caller's contract.
            unsafe { $inner.record_read(block, stream) }
        }
    };
    (@synchronize $this:ident $inner:expr) => {
        fn synchronize(&$this, stream: &Stream) -> Result<(), Error> {
            $inner.synchronize(stream)
        }
    };
    (@is_capturing $this:ident $inner:expr) => {
        fn is_capturing(&$this, stream: &Stream) -> bool {
            $inner.is_capturing(stream)
        }
    };
    (@trim $this:ident $inner:expr) => {
        fn trim(&$this) -> usize {
            $inner.trim()
        }
    };
    (@usage $this:ident $inner:expr) => {
        fn usage(&$this) -> $crate::storage::Usage {
            $inner.usage()
        }

        fn reserved(&$this) -> Option<usize> {
            $inner.reserved()
        }
    };
}
pub(crate) use forward;

// SAFETY: every method is the shared allocator's.
unsafe impl<A: Allocator + ?Sized> Allocator for Arc<A> {
    forward!(self => (**self); device, fill, copy, record_use);
    forward!(self => (**self); synchronize, is_capturing, trim, usage);

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block, Error> {
        (**self).allocate(layout, stream)
    }

    fn allocate_zeroed(&self, layout: Layout, stream: &Stream) -> Result<Block, Error> {
        (**self).allocate_zeroed(layout, stream)
    }

    unsafe fn deallocate(&self, block: Block, stream: &Stream) {
        // SAFETY: the caller's contract.
        unsafe { (**self).deallocate(block, stream) }
    }

    unsafe fn resize(&self, block: &mut Block, size: usize, stream: &Stream) -> Result<(), Error> {
        // SAFETY: the caller's contract.
        unsafe { (**self).resize(block, size, stream) }
    }
}
