//! A kernel whose memory is loom cells, so that loom reports any two uses that are not ordered.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Mutex, MutexGuard};

use loom::cell::Cell;
use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::mpsc::{Sender, channel};
use tensalloc::internal::heap::{Backing, Blank, Extent, MoveError, Os, PAGE, Room};
use tensalloc::internal::model_light_fences;

/// The bytes that one cell stands for. Every block of a model is a multiple of it, or a
/// *crumb*: a smaller one, which gets a cell of its own.
pub const GRAIN: usize = 1024;
/// What the page map covers under loom, less its first region.
const ADDRESSES: Range<usize> = 32 * PAGE..128 * PAGE;
/// Where the first mappings go, with room to grow behind them.
const ROOMY: [usize; 2] = [ADDRESSES.start, 96 * PAGE];

/// A call that can be made to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// There is no memory for metadata.
    Create,
    /// Something is in the way of a mapping at a given address.
    MapAt,
    /// The pages are locked.
    Purge,
    /// The range is left unmapped.
    Remap,
    /// A move fails in this way.
    Move(MoveError),
    /// The other threads are not made to pass a fence.
    Fence,
}

enum Grain {
    Unmapped,
    Mapped(Cell<u32>),
    /// Another library's, since a failed call left it unmapped.
    Foreign,
}

struct Metadata {
    addr: usize,
    destroy: unsafe fn(usize),
}

struct State {
    grains: Vec<Grain>,
    /// By address. A use of a crumb reads its grain, and a use of a grain uses its crumbs.
    crumbs: BTreeMap<usize, Cell<u32>>,
    metadata: Vec<Metadata>,
    /// Each strikes once, after this many calls that it could have struck.
    faults: Vec<(Fault, usize)>,
    moved: usize,
    current_thread: u64,
    can_fence: bool,
    awaits_fence: Option<Sender<()>>,
}

/// Loom's threads take turns on one real thread, and loom does not see the mutex order anything.
pub struct ModelOs {
    state: Mutex<State>,
    /// Makes loom try the calls that change the address space in either order.
    mmap_calls: AtomicU64,
    /// A bit for each thread that has exited.
    exited: AtomicU64,
}

fn grains(extent: Extent) -> Range<usize> {
    assert!(extent.addr.is_multiple_of(GRAIN) && extent.len.is_multiple_of(GRAIN));
    extent.addr / GRAIN..(extent.addr + extent.len) / GRAIN
}

impl State {
    fn cell(&self, grain: usize) -> &Cell<u32> {
        match &self.grains[grain] {
            Grain::Mapped(cell) => cell,
            _ => panic!("{:#x} is not the heap's", grain * GRAIN),
        }
    }

    /// The cells that hold what is in `extent`.
    fn cells(&mut self, extent: Extent) -> impl Iterator<Item = &Cell<u32>> {
        let whole = if (1..GRAIN).contains(&extent.len) {
            let value = self.cell(extent.addr / GRAIN).get();
            self.crumbs.entry(extent.addr).or_insert_with(|| Cell::new(value));
            0..0
        } else {
            grains(extent)
        };
        let crumbs = self.crumbs.range(extent.addr..extent.addr + extent.len);
        whole.map(|grain| self.cell(grain)).chain(crumbs.map(|(_, cell)| cell))
    }

    fn strikes(&mut self, fault: Fault) -> bool {
        let Some(at) = self.faults.iter().position(|&(due, _)| due == fault) else {
            return false;
        };
        let left = self.faults[at].1.checked_sub(1);
        match left {
            Some(left) => self.faults[at].1 = left,
            None => drop(self.faults.remove(at)),
        }
        left.is_none()
    }

    fn map(&mut self, extent: Extent) -> bool {
        let is_unmapped = |grain: &Grain| matches!(grain, Grain::Unmapped);
        let range = self.grains.get_mut(grains(extent));
        range
            .filter(|range| range.iter().all(is_unmapped))
            .map(|range| range.fill_with(|| Grain::Mapped(Cell::new(0))))
            .is_some()
    }
}

impl ModelOs {
    pub(super) fn new() -> Self {
        model_light_fences(false);
        Self {
            state: Mutex::new(State {
                grains: (0..ADDRESSES.end / GRAIN).map(|_| Grain::Unmapped).collect(),
                crumbs: BTreeMap::new(),
                metadata: Vec::new(),
                faults: Vec::new(),
                moved: 0,
                current_thread: 1,
                can_fence: false,
                awaits_fence: None,
            }),
            mmap_calls: AtomicU64::new(0),
            exited: AtomicU64::new(0),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Lets the kernel fence all threads, without which nobody steals from a bin. Each light fence is
    /// then a real one for the rest of the execution, and could hide an ordering that is too weak.
    pub fn allow_fences(&self) {
        self.state().can_fence = true;
        model_light_fences(true);
    }

    /// Gives a function that waits for the next fence of all threads.
    pub fn next_fence(&self) -> impl FnOnce() {
        let (sender, receiver) = channel();
        self.state().awaits_fence = Some(sender);
        move || receiver.recv().unwrap()
    }

    /// Makes one call fail, after `successes` of its kind.
    pub fn inject(&self, fault: Fault, successes: usize) {
        self.state().faults.push((fault, successes));
    }

    /// Whether every injected fault has struck.
    pub fn has_failed(&self) -> bool {
        self.state().faults.is_empty()
    }

    /// The pages that have been moved.
    pub fn moved(&self) -> usize {
        self.state().moved
    }

    /// Ends every thread that has made a cache so far, and names the threads that come later anew.
    pub fn exit_threads(&self) {
        let thread = self.current_thread();
        self.state().current_thread += 1;
        // Release pairs with `has_exited`: the kernel orders a thread's writes before its death.
        self.exited.fetch_or(1 << thread, Release);
    }

    pub(super) fn write(&self, extent: Extent, value: u32) {
        self.state().cells(extent).for_each(|cell| cell.set(value));
    }

    pub(super) fn holds(&self, extent: Extent, value: u32) -> bool {
        self.state().cells(extent).all(|cell| cell.get() == value)
    }

    /// Takes `extent` from the heap, which counts as writing it.
    fn take_away(&self, extent: Extent, leave: fn() -> Grain) {
        self.write(extent, 0);
        self.state().grains[grains(extent)].fill_with(leave);
    }
}

impl Drop for ModelOs {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(|lock| lock.into_inner());
        for Metadata { addr, destroy } in state.metadata.drain(..) {
            // SAFETY: the heap is gone, and had not destroyed it.
            unsafe { destroy(addr) };
        }
    }
}

/// # Safety
///
/// `addr` is the exposed address of a `Box<T>` that is not used again.
unsafe fn drop_box<T>(addr: usize) {
    // SAFETY: the caller's contract.
    drop(unsafe { Box::from_raw(std::ptr::with_exposed_provenance_mut::<T>(addr)) });
}

// SAFETY: the addresses are never dereferenced, and the cells behave as each method promises.
unsafe impl Os for ModelOs {
    fn page_size(&self) -> usize {
        PAGE
    }

    fn create<T: Blank>(&self) -> Option<NonNull<T>> {
        if self.state().strikes(Fault::Create) {
            return None;
        }
        let value = NonNull::from(Box::leak(Box::new(T::blank())));
        self.state()
            .metadata
            .push(Metadata { addr: value.as_ptr().expose_provenance(), destroy: drop_box::<T> });
        Some(value)
    }

    unsafe fn destroy<T>(&self, metadata: NonNull<T>) {
        let addr = metadata.addr().get();
        self.state().metadata.retain(|other| other.addr != addr);
        // SAFETY: the caller's contract.
        unsafe { drop_box::<T>(addr) };
    }

    fn grants(&self, _: usize) -> bool {
        true
    }

    fn map(&self, len: usize, align: usize) -> Option<usize> {
        self.mmap_calls.fetch_add(1, Relaxed);
        let anywhere = ADDRESSES.step_by(PAGE);
        let mut starts = ROOMY.into_iter().chain(anywhere);
        starts.find(|&addr| addr % align == 0 && self.state().map(Extent { addr, len }))
    }

    fn map_at(&self, extent: Extent) -> bool {
        self.mmap_calls.fetch_add(1, Relaxed);
        let mut state = self.state();
        !state.strikes(Fault::MapAt) && state.map(extent)
    }

    unsafe fn unmap(&self, extent: Extent) {
        self.mmap_calls.fetch_add(1, Relaxed);
        self.take_away(extent, || Grain::Unmapped);
    }

    unsafe fn purge(&self, extent: Extent) -> bool {
        let fails = self.state().strikes(Fault::Purge);
        if !fails {
            self.write(extent, 0);
        }
        !fails
    }

    unsafe fn remap(&self, extent: Extent) -> bool {
        self.write(extent, 0);
        let fails = self.state().strikes(Fault::Remap);
        if fails {
            self.take_away(extent, || Grain::Foreign);
        }
        !fails
    }

    fn advise(&self, _: Extent, _: Backing) -> bool {
        true
    }

    unsafe fn move_pages(&self, from: Extent, to: usize) -> Result<(), MoveError> {
        for error in [MoveError::Split, MoveError::Refused, MoveError::Broken] {
            if self.state().strikes(Fault::Move(error)) {
                if error == MoveError::Broken {
                    self.take_away(Extent { addr: to, ..from }, || Grain::Foreign);
                }
                return Err(error);
            }
        }
        // SAFETY: the caller's contract.
        unsafe { self.copy(from, to) };
        self.write(from, 0);
        self.state().moved += from.len / PAGE;
        Ok(())
    }

    fn data_probe(&self) -> impl FnMut(usize) -> Option<bool> {
        |_| Some(true)
    }

    fn fence_all_threads(&self) -> bool {
        let can_fence = self.state().can_fence;
        let fences = can_fence && !self.state().strikes(Fault::Fence);
        if fences {
            fence(SeqCst);
            let waiter = self.state().awaits_fence.take();
            waiter.into_iter().for_each(|waiter| waiter.send(()).unwrap());
        }
        fences
    }

    fn spare_mappings(&self) -> usize {
        usize::MAX
    }

    fn room(&self) -> Option<Room> {
        None
    }

    fn current_thread(&self) -> u64 {
        self.state().current_thread
    }

    fn has_exited(&self, thread: u64) -> bool {
        self.exited.load(Acquire) & 1 << thread != 0
    }

    unsafe fn zero(&self, extent: Extent) {
        self.write(extent, 0);
    }

    unsafe fn copy(&self, from: Extent, to: usize) {
        let state = self.state();
        for (from, to) in grains(from).zip(to / GRAIN..) {
            state.cell(to).set(state.cell(from).get());
        }
    }

    unsafe fn is_zero(&self, extent: Extent) -> bool {
        self.holds(extent, 0)
    }
}
