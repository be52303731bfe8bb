//! Replays blocks on the shipped heap over addresses with no memory behind them, to learn what it
//! would reserve. So a trace of 80 GiB can be drawn on a laptop.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tensalloc::internal::heap::{
    Backing, Blank, Cache, Extent, Heap, Kernel, Local, MoveError, Os, PAGE, Presence, Room,
};

/// What `malloc` gives. A trace does not record alignment.
const ALIGNMENT: usize = 16;

/// The addresses that one mapping can grow into, and so the most that a dry run holds. The heap's
/// tables for them are real, and take about a thousandth of that.
const AREA: usize = 1 << 40;

/// Small blocks and large ones have an area each. A heap that wants more has outgrown one.
const AREAS: usize = 2;

/// The default runs nothing, and knows nothing.
#[derive(Default)]
pub struct DryRun {
    /// `None` once the heap has refused a block.
    heap: Option<(&'static Heap<Imaginary>, &'static Cache)>,
}

impl DryRun {
    pub fn on_heap() -> Self {
        // A heap never gives its tables back, so there is no more to lose by leaking it.
        let heap: &Heap<_> = Box::leak(Box::new(Heap::new(Imaginary::default())));
        let cache = heap.acquire_cache().map(Local::cache);
        Self { heap: cache.map(|cache| (heap, cache)) }
    }

    /// The heap, and the cache and layout for a block of `bytes`.
    fn call(&mut self, bytes: u64) -> Option<(&Heap<Imaginary>, Local<'_>, Layout)> {
        let (heap, cache) = self.heap?;
        let layout = Layout::from_size_align(bytes.try_into().ok()?, ALIGNMENT).ok()?;
        // SAFETY: only `self` has the cache, and stays borrowed.
        Some((heap, unsafe { Local::new(cache) }, layout))
    }

    /// The address of a new block, which means nothing to anyone else.
    pub fn allocate(&mut self, bytes: u64) -> usize {
        if bytes == 0 {
            return 0;
        }
        let address = self.call(bytes).and_then(|(heap, local, layout)| {
            local.try_alloc(layout).or_else(|| heap.alloc(Some(local), layout, false))
        });
        self.heap = address.and(self.heap);
        address.unwrap_or(0)
    }

    /// # Safety
    ///
    /// `allocate(bytes)` returned `address`, which is freed once.
    pub unsafe fn free(&mut self, address: usize, bytes: u64) {
        if let Some((heap, local, layout)) = self.call(bytes).filter(|_| bytes > 0) {
            // SAFETY: the caller's contract; and the heap has refused nothing, so the block is live.
            unsafe {
                if !local.try_free(address, layout) {
                    heap.free(Some(local), address, layout);
                }
            }
        }
    }

    /// The bytes in use or kept warm.
    pub fn reserved(&self) -> Option<u64> {
        self.heap.map(|(heap, _)| heap.usage().resident as u64)
    }
}

/// A Linux kernel that has huge pages and can move them, under a program that writes all it gets.
#[derive(Default)]
struct Imaginary {
    areas: AtomicUsize,
}

// SAFETY: metadata is the real kernel's. No two areas overlap. The heap reaches a block's bytes only
// through this trait, where nothing touches them, and a dry run's caller has no pointer to them.
unsafe impl Os for Imaginary {
    fn page_size(&self) -> usize {
        PAGE
    }

    fn create<T: Blank>(&self) -> Option<NonNull<T>> {
        // A refusal would be taken for a trace that has outgrown the dry run.
        Kernel.create().or_else(|| crate::exhaustion::exit())
    }

    unsafe fn destroy<T>(&self, metadata: NonNull<T>) {
        // SAFETY: the caller's contract.
        unsafe { Kernel.destroy(metadata) }
    }

    fn grants(&self, bytes: usize) -> bool {
        bytes < AREA
    }

    fn map(&self, len: usize, _align: usize) -> Option<usize> {
        let area = self.areas.fetch_add(1, Relaxed) + 1;
        (area <= AREAS && len < AREA).then(|| area * AREA)
    }

    fn map_at(&self, extent: Extent) -> bool {
        // The heap asks only for what lies directly behind all that it has in an area.
        extent.addr % AREA + extent.len < AREA
    }

    unsafe fn unmap(&self, _: Extent) {}

    unsafe fn purge(&self, _: Extent) -> bool {
        true
    }

    unsafe fn remap(&self, _: Extent) -> bool {
        true
    }

    fn advise(&self, _: Extent, _: Backing) -> bool {
        true
    }

    unsafe fn move_pages(&self, _: Extent, _: usize) -> Result<(), MoveError> {
        Ok(())
    }

    // A trace does not say what is written, so the dry run takes it that everything is.
    fn scan(&self, _: Extent, _: impl FnMut(usize, Presence)) -> bool {
        true
    }

    fn data_probe(&self) -> impl FnMut(usize) -> Option<bool> {
        |_| Some(true)
    }

    fn spare_mappings(&self) -> usize {
        Kernel.spare_mappings()
    }

    fn room(&self) -> Option<Room> {
        None
    }

    fn current_thread(&self) -> u64 {
        1
    }

    fn has_exited(&self, _: u64) -> bool {
        false
    }

    /// A clock that stands still makes the same trace give the same picture.
    unsafe fn zero(&self, _: Extent) {}

    unsafe fn copy(&self, _: Extent, _: usize) {}

    unsafe fn is_zero(&self, _: Extent) -> bool {
        false
    }
}
