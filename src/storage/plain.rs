//! The short way in and out for the commonest storage: a block of the heap on the default stream,
//! made or dropped while no profiler runs.
//!
//! The general way takes over at any failure, and can release whatever is made here.

use core::alloc::{GlobalAlloc, Layout};
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use super::allocation::{Allocation, Init, Supplier};
use super::header::Header;
use super::memory::{Memory, Source};
use super::{ALIGN, Access, Block, Error, Storage, Stream};
use crate::{Device, Tensalloc, profile};

/// Written whole and then filled in: built from its parts, it would be put together on the stack.
const BLANK: Memory = Memory {
    source: Source::Allocated(Allocation {
        block: Block::new(NonNull::dangling(), Layout::new::<()>()),
        supplier: Supplier::Heap,
        stream: Stream::DEFAULT,
        embedded: false,
    }),
    len: 0,
    device: Device::Host,
    access: Access::Exclusive,
    resizable: true,
};

/// A block up to this size shares one allocation with its header. Larger ones take long enough to
/// fill that a second allocation does not show, and a weak reference should not hold them.
const MAX_EMBEDDED: usize = 256;

/// Always inlined, so that the options fold away and the storage stays in registers.
#[inline(always)]
pub fn create(len: usize, align: usize, init: Init, resizable: bool) -> Option<Storage> {
    let layout = Layout::from_size_align(len, align).ok()?;
    if len == 0 || profile::is_on() {
        return None;
    }
    let embedded = len <= MAX_EMBEDDED && align <= align_of::<Header>();
    let tail = if embedded { len.next_multiple_of(ALIGN) as u16 } else { 0 };
    // SAFETY: no size is zero; an embedded block is the header's tail; and the header is freed only
    // if nothing has been put in it.
    unsafe {
        let header = NonNull::new(Tensalloc.alloc(Header::layout(tail)))?.cast::<Header>();
        let start = match (embedded, init) {
            (true, _) => header.add(1).cast().as_ptr(),
            (false, Init::Zeros) => Tensalloc.alloc_zeroed(layout),
            (false, Init::Anything) => Tensalloc.alloc(layout),
        };
        let Some(start) = NonNull::new(start) else {
            Tensalloc.dealloc(header.as_ptr().cast(), Header::layout(tail));
            return None;
        };
        if embedded && init == Init::Zeros {
            // The tail is whole cache lines. The first needs no call to `memset`.
            start.write_bytes(0, ALIGN);
            if len > ALIGN {
                start.add(ALIGN).write_bytes(0, len - ALIGN);
            }
        }
        header.write(Header::new(BLANK, tail));
        header.as_ref().memory.with_mut(|memory| {
            let memory: &mut Memory = &mut *memory;
            (memory.len, memory.resizable) = (len, resizable);
            if let Source::Allocated(allocation) = &mut memory.source {
                (allocation.block, allocation.embedded) = (Block::new(start, layout), embedded);
            }
        });
        Some(Storage { header, start, len })
    }
}

/// `plain`, or else what `general` makes.
#[inline(always)]
pub fn or_else(
    plain: Option<Storage>,
    general: impl FnOnce() -> Result<Storage, Error>,
) -> Result<Storage, Error> {
    if let Some(storage) = plain {
        return Ok(storage);
    }
    // Moved field by field, or both ways would return through memory and stall the caller's load.
    let Storage { header, start, len } = *ManuallyDrop::new(general()?);
    Ok(Storage { header, start, len })
}

/// Does all that dropping `memory` would, if it is plain, and says whether it was.
///
/// # Safety
///
/// If so, `memory` is neither used nor dropped afterwards.
#[inline]
pub unsafe fn release(memory: &Memory) -> bool {
    let Some(Allocation { block, supplier, stream, embedded: false }) = memory.allocation() else {
        return false;
    };
    let on_heap = matches!(supplier, Supplier::Heap) && block.size() != 0;
    if !on_heap || stream.as_raw().is_none() || profile::is_on() {
        return false;
    }
    // SAFETY: the heap made the block, with this layout.
    unsafe { Tensalloc.dealloc(block.start().as_ptr(), block.layout()) };
    true
}
