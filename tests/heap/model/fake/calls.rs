//! The fake's system calls.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use tensalloc_heap::internal::heap::{
    Backing, Blank, Extent, Kernel, MoveError, Os, PAGE, Presence, Room, SPLITS_PER_COUNT, pointer,
};

use super::ledger::Frame;
use super::{Call, FakeOs, GIB, HUGE_PAGE_BYTES, KIB, State, THREAD};

/// The pretended machine's memory.
const MEMORY: usize = 4 * GIB;

/// Metadata up to this size is quicker to clear than to map.
const SMALL_METADATA: usize = 64 * KIB;

fn create<T: Blank>() -> Option<NonNull<T>> {
    if size_of::<T>() > SMALL_METADATA {
        return Kernel.create();
    }
    // SAFETY: no metadata is empty.
    NonNull::new(unsafe { alloc::alloc_zeroed(Layout::new::<T>()) }.cast())
}

unsafe fn destroy<T>(addr: usize) {
    // SAFETY: the caller passes what `create` made as a `T`, once.
    unsafe {
        if size_of::<T>() > SMALL_METADATA {
            Kernel.destroy(NonNull::new(pointer(addr).cast::<T>()).unwrap());
        } else {
            alloc::dealloc(pointer(addr), Layout::new::<T>());
        }
    }
}

/// The ledger counts in frames, so that is what a block that is mapped apart gets.
fn whole_frames(extent: Extent) -> Extent {
    Extent { len: extent.len.next_multiple_of(HUGE_PAGE_BYTES), ..extent }
}

impl FakeOs {
    /// Empties frames of the heap's, and makes them `frame`.
    fn replace(&self, state: &mut State, extent: Extent, frame: Frame) {
        state.ledger.assert_unused(extent);
        state.ledger.frames(extent).fill(frame);
        state.counts.losses += usize::from(frame == Frame::Lost);
        state.residency.discard(extent);
        // SAFETY: no live block is there.
        unsafe { self.memory.discard(extent) };
    }
}

impl State {
    /// What goes wrong with a move from `from`, if anything does.
    fn move_error(&mut self, from: Extent) -> Option<MoveError> {
        let injected = self.fails(Call::Move);
        if !self.machine.can_move || self.machine.locked {
            return Some(MoveError::Refused);
        }
        if !self.ledger.is_one_mapping(from) {
            return Some(MoveError::Split);
        }
        match self.machine.failing_move.take() {
            Some((0, error)) => return Some(error),
            planned => self.machine.failing_move = planned.map(|(left, error)| (left - 1, error)),
        }
        let errors = [MoveError::Split, MoveError::Refused, MoveError::Broken];
        injected.then(|| errors[self.rng.usize(..errors.len())])
    }
}

// SAFETY: the ledger maps each address of the arena once at a time, and `Memory` clears and copies
// what each call promises.
unsafe impl Os for FakeOs {
    fn page_size(&self) -> usize {
        self.page_size
    }

    fn create<T: Blank>(&self) -> Option<NonNull<T>> {
        let (mut state, len) = (self.enter(), size_of::<T>());
        if state.fails(Call::Create) || !state.has_addresses(len) {
            state.counts.denied += 1;
            return None;
        }
        let metadata = create::<T>().expect("no memory for the fake");
        let addr = metadata.as_ptr().expose_provenance();
        state.metadata.push((Extent { addr, len }, destroy::<T>));
        Some(metadata)
    }

    unsafe fn destroy<T>(&self, metadata: NonNull<T>) {
        let (mut state, addr) = (self.enter(), metadata.addr().get());
        let index = state.metadata.iter().position(|(extent, _)| extent.addr == addr);
        state.metadata.swap_remove(index.expect("the metadata was not created here"));
        // SAFETY: the caller's contract.
        unsafe { destroy::<T>(addr) }
    }

    fn grants(&self, bytes: usize) -> bool {
        self.enter().counts.denied += usize::from(bytes > MEMORY);
        bytes <= MEMORY
    }

    fn map(&self, len: usize, align: usize) -> Option<usize> {
        let state = &mut *self.enter();
        let place = (!state.fails(Call::Map) && state.has_addresses(len))
            .then(|| state.ledger.place(len, align, state.machine.packed, &mut state.rng))
            .flatten();
        match place {
            Some(addr) => state.ledger.frames(Extent { addr, len }).fill(Frame::FRESH),
            None => state.counts.denied += 1,
        }
        place
    }

    fn map_at(&self, extent: Extent) -> bool {
        let mut state = self.enter();
        let mapped = !state.fails(Call::MapAt)
            && state.ledger.is_vacant(extent)
            && state.has_addresses(extent.len);
        if mapped {
            state.ledger.frames(extent).fill(Frame::FRESH);
        }
        mapped
    }

    unsafe fn unmap(&self, extent: Extent) {
        let mut state = self.enter();
        // What a failure leaves mapped is nobody's.
        let left = if state.fails(Call::Unmap) { Frame::Lost } else { Frame::Unmapped };
        let is_apart = state.padding.remove(&extent.addr).is_some();
        self.replace(&mut state, if is_apart { whole_frames(extent) } else { extent }, left);
    }

    unsafe fn purge(&self, extent: Extent) -> bool {
        let mut state = self.enter();
        assert_eq!(
            (extent.addr | extent.len) % self.page_size,
            0,
            "{extent:x?} is not kernel pages"
        );
        state.ledger.assert_unused(extent);
        let purged = !state.fails(Call::Purge) && !state.machine.locked;
        if purged {
            state.counts.purged_bytes += extent.len;
            state.residency.discard(extent);
            // SAFETY: the caller's contract.
            unsafe { self.memory.discard(extent) };
        }
        purged
    }

    unsafe fn remap(&self, extent: Extent) -> bool {
        let mut state = self.enter();
        assert!(!state.machine.locked, "mapping over {extent:x?} would unlock it");
        let lost = state.fails(Call::Remap);
        self.replace(&mut state, extent, if lost { Frame::Lost } else { Frame::FRESH });
        state.counts.remaps += 1;
        !lost
    }

    fn advise(&self, extent: Extent, wanted: Backing) -> bool {
        let mut state = self.enter();
        state.ledger.assert_mapped(extent);
        if state.fails(Call::Advise) || wanted == Backing::Huge && self.page_size != PAGE {
            return false;
        }
        state.counts.huge += usize::from(wanted == Backing::Huge);
        state.ledger.advise(extent, wanted);
        true
    }

    unsafe fn move_pages(&self, from: Extent, to: usize) -> Result<(), MoveError> {
        let (mut state, target) = (self.enter(), Extent { addr: to, ..from });
        assert!(from.len > 0 && from.addr.abs_diff(to) >= from.len, "{from:x?} moves to {to:#x}");
        state.ledger.assert_unused(from);
        state.ledger.assert_unused(target);
        if let Some(error) = state.move_error(from) {
            match error {
                MoveError::Split => state.counts.splits += 1,
                MoveError::Refused => {}
                MoveError::Broken => self.replace(&mut state, target, Frame::Lost),
            }
            return Err(error);
        }
        state.counts.moves += 1;
        let mut frame = state.ledger.frames(from)[0];
        if let Frame::Mapped { origin, .. } = &mut frame {
            *origin = state.counts.moves;
        }
        self.replace(&mut state, target, frame);
        state.residency.transfer(from, to);
        // SAFETY: the caller's contract.
        unsafe {
            self.memory.copy(from, to);
            self.memory.discard(from);
        }
        Ok(())
    }

    fn scan(&self, extent: Extent, mut visit: impl FnMut(usize, Presence)) -> bool {
        // In pieces as the kernel answers, so that it can fail halfway. `visit` makes calls of its own.
        const PIECE: usize = HUGE_PAGE_BYTES / 2;
        let end = extent.addr + extent.len;
        for start in (extent.addr..end).step_by(PIECE) {
            let (mut state, pages) = (self.enter(), (start..end.min(start + PIECE)).step_by(PAGE));
            if !state.tells(Call::Scan) {
                return false;
            }
            let presence = |addr| {
                if state.machine.hides_absence {
                    Presence::Own
                } else {
                    state.residency.presence(addr)
                }
            };
            let found: Vec<_> = pages.map(|addr| (addr, presence(addr))).collect();
            state.counts.absent += found.iter().filter(|page| page.1 == Presence::Absent).count();
            drop(state);
            found.into_iter().for_each(|(addr, presence)| visit(addr, presence));
        }
        true
    }

    fn data_probe(&self) -> impl FnMut(usize) -> Option<bool> {
        |addr| {
            let mut state = self.enter();
            state.tells(Call::Probe).then(|| {
                let has_data = state.residency.has_data(Extent { addr, len: PAGE });
                state.counts.proofs += usize::from(has_data);
                has_data
            })
        }
    }

    fn anonymous_memory(&self) -> Option<usize> {
        let mut state = self.enter();
        state.tells(Call::Measure).then(|| state.residency.resident())
    }

    fn split(&self, part: Extent) {
        let mut state = self.enter();
        state.ledger.assert_unused(part);
        if !state.fails(Call::Split) {
            state.residency.split(part);
        }
    }

    fn fence_all_threads(&self) -> bool {
        let fails = self.enter().fails(Call::Fence);
        let fenced = !fails && (!self.machine().threaded || Kernel.fence_all_threads());
        // The owners run on for a while, between the fence and the theft.
        self.enter().counts.fences += usize::from(fenced);
        fenced
    }

    fn address_limit(&self) -> Option<usize> {
        Some(self.machine().address_space).filter(|&limit| limit != usize::MAX)
    }

    fn map_apart(&self, len: usize) -> Option<usize> {
        let whole = len.next_multiple_of(HUGE_PAGE_BYTES);
        self.map(whole, HUGE_PAGE_BYTES)
            .inspect(|&addr| _ = self.state().padding.insert(addr, whole - len))
    }

    unsafe fn resize(&self, extent: Extent, len: usize) -> Option<usize> {
        let (old, whole) = (whole_frames(extent), len.next_multiple_of(HUGE_PAGE_BYTES));
        let state = &mut *self.enter();
        state.ledger.assert_unused(old);
        let place = (!state.fails(Call::Move)
            && state.has_addresses(whole.saturating_sub(old.len)))
        .then(|| state.ledger.place(whole, HUGE_PAGE_BYTES, true, &mut state.rng))
        .flatten();
        state.counts.denied += usize::from(place.is_none());
        let addr = place?;
        state.ledger.frames(Extent { addr, len: whole }).fill(Frame::FRESH);
        let kept = Extent { len: extent.len.min(len), ..extent };
        state.residency.transfer(kept, addr);
        // SAFETY: the caller's contract, and the new range has just been mapped.
        unsafe { self.memory.copy(kept, addr) };
        self.replace(state, old, Frame::Unmapped);
        state.padding.remove(&extent.addr).expect("the block was not mapped apart");
        state.padding.insert(addr, whole - len);
        place
    }

    fn spare_mappings(&self) -> usize {
        let mut state = self.enter();
        let spare = state.machine.mappings.saturating_sub(state.ledger.mappings());
        state.counts.crowded += usize::from(spare < 4 * SPLITS_PER_COUNT);
        spare
    }

    fn room(&self) -> Option<Room> {
        self.machine().room
    }

    fn current_thread(&self) -> u64 {
        THREAD.get()
    }

    fn has_exited(&self, thread: u64) -> bool {
        self.enter().dead_threads.contains(&thread)
    }

    unsafe fn zero(&self, extent: Extent) {
        let state = &mut *self.state();
        state.ledger.assert_unused(extent);
        state.residency.zero(extent, &state.ledger);
        // SAFETY: the caller's contract.
        unsafe { self.memory.zero(extent) }
    }

    unsafe fn copy(&self, from: Extent, to: usize) {
        assert!(from.addr.abs_diff(to) >= from.len, "{from:x?} is copied to {to:#x}");
        let state = &mut *self.state();
        state.ledger.assert_unused(from);
        state.ledger.assert_unused(Extent { addr: to, ..from });
        state.counts.copied_bytes += from.len;
        state.residency.copy(from, to, &state.ledger);
        // SAFETY: the caller's contract.
        unsafe { self.memory.copy(from, to) }
    }

    unsafe fn is_zero(&self, extent: Extent) -> bool {
        let mut state = self.state();
        state.ledger.assert_unused(extent);
        state.residency.read(extent);
        // SAFETY: the caller's contract.
        !state.residency.has_data(extent) && unsafe { self.memory.is_zero(extent) }
    }
}
