//! The reclaimer's advice on a block that it does not own, against the owner's move or free of it.

use std::alloc::Layout;
use std::array;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::Cell;
use tensalloc::internal::heap::{
    Backing, Blank, Extent, HUGE_PAGE, Heap, HugePages, MoveError, Os, PAGE, Presence, Room,
};
use tensalloc_loom::heap::{DEEP, ModelOs, SHALLOW, World, model, pages};
use tensalloc_loom::race;

/// One huge page of it is granted at once, and the other two wait.
const BLOCK: Layout = pages(3 * HUGE_PAGE);

/// A kernel on which loom reports advice that is not ordered with a move of the same pages.
struct Watched<'a> {
    os: &'a ModelOs,
    /// A cell for each huge page. Advice reads it, and any other change to the mapping writes it.
    mappings: Mutex<[Cell<()>; 16]>,
    /// The address of the one huge page that the program has written, or zero if it has written each that it
    /// was granted. Loom does not see this field or those after it, which stand for the kernel.
    written: AtomicUsize,
    anonymous: AtomicUsize,
    advice: Mutex<Vec<(usize, Backing)>>,
}

impl Watched<'_> {
    fn touch(&self, Extent { addr, len }: Extent, access: fn(&Cell<()>)) {
        let size = HUGE_PAGE * PAGE;
        self.mappings.lock().unwrap()[addr / size..(addr + len) / size].iter().for_each(access);
    }
}

/// Passes calls on to the kernel underneath.
macro_rules! forward {
    ($([$($head:tt)+] $name:ident($($arg:ident: $type:ty),*) -> $result:ty;)+) => {$(
        $($head)+ $name(&self, $($arg: $type),*) -> $result {
            // SAFETY: the caller's contract, for the calls that have one.
            #[allow(unused_unsafe)]
            unsafe { self.os.$name($($arg),*) }
        }
    )+};
}

// SAFETY: `ModelOs` does all the work.
unsafe impl Os for Watched<'_> {
    fn advise(&self, extent: Extent, backing: Backing) -> bool {
        self.touch(extent, Cell::get);
        self.advice.lock().unwrap().push((extent.addr, backing));
        self.os.advise(extent, backing)
    }

    unsafe fn move_pages(&self, from: Extent, to: usize) -> Result<(), MoveError> {
        self.touch(from, |cell| cell.set(()));
        self.touch(Extent { addr: to, ..from }, |cell| cell.set(()));
        // SAFETY: the caller's contract.
        unsafe { self.os.move_pages(from, to) }
    }

    unsafe fn remap(&self, extent: Extent) -> bool {
        self.touch(extent, |cell| cell.set(()));
        // SAFETY: the caller's contract.
        unsafe { self.os.remap(extent) }
    }

    unsafe fn unmap(&self, extent: Extent) {
        self.touch(extent, |cell| cell.set(()));
        // SAFETY: the caller's contract.
        unsafe { self.os.unmap(extent) }
    }

    fn anonymous_memory(&self) -> Option<usize> {
        Some(self.anonymous.fetch_add(1, Relaxed) + 1)
    }

    fn data_probe(&self) -> impl FnMut(usize) -> Option<bool> {
        |_| Some(self.written.load(Relaxed) == 0)
    }

    fn scan(&self, Extent { addr, len }: Extent, mut visit: impl FnMut(usize, Presence)) -> bool {
        for page in (addr..addr + len).step_by(PAGE) {
            let is_written = page - page % (HUGE_PAGE * PAGE) == self.written.load(Relaxed);
            visit(page, if is_written { Presence::Own } else { Presence::Absent });
        }
        true
    }

    fn create<T: Blank>(&self) -> Option<NonNull<T>> {
        self.os.create()
    }

    unsafe fn destroy<T>(&self, metadata: NonNull<T>) {
        // SAFETY: the caller's contract.
        unsafe { self.os.destroy(metadata) }
    }

    forward! {
        [fn] page_size() -> usize;
        [fn] grants(bytes: usize) -> bool;
        [fn] map(len: usize, align: usize) -> Option<usize>;
        [fn] map_at(extent: Extent) -> bool;
        [fn] spare_mappings() -> usize;
        [fn] room() -> Option<Room>;
        [fn] current_thread() -> u64;
        [fn] has_exited(thread: u64) -> bool;
        [unsafe fn] purge(extent: Extent) -> bool;
        [unsafe fn] zero(extent: Extent) -> ();
        [unsafe fn] copy(from: Extent, to: usize) -> ();
        [unsafe fn] is_zero(extent: Extent) -> bool;
    }
}

fn watched_heap(world: &World) -> Box<Heap<Watched<'_>>> {
    let mappings = Mutex::new(array::from_fn(|_| Cell::new(())));
    let os = Watched {
        os: world.os(),
        mappings,
        written: 0.into(),
        anonymous: 0.into(),
        advice: Mutex::default(),
    };
    // Loom's stacks are too small to build a second heap on this one.
    let ((), heap) = race(|| (), || Box::new(Heap::new(os)));
    heap.set_huge_pages(HugePages::Auto);
    heap
}

/// Races the reclaimer, after it has followed a block for `head_start` steps, against a move of that block.
fn follow_against_move(world: &World, head_start: usize) {
    let heap = watched_heap(world);
    // The second keeps the first from growing where it is.
    let [block, neighbour] = [BLOCK, pages(2)].map(|it| heap.alloc(None, it, false).unwrap());
    (0..head_start).for_each(|_| assert_eq!(heap.follow_writes(), Some(true)));
    let grown = pages(3 * HUGE_PAGE + 1);
    let next = (block + (head_start + 1) * HUGE_PAGE * PAGE, Backing::Huge);
    let (_, block) = world.race(
        || heap.follow_writes(),
        // SAFETY: the block is live with that layout.
        || unsafe { heap.realloc(None, block, BLOCK, grown.size()) }.unwrap(),
    );
    let was_advised = heap.os().advice.lock().unwrap().contains(&next);
    assert!(world.os().moved() > 0 || was_advised, "only the reclaimer may stop the move");
    // SAFETY: the race has ended.
    unsafe { heap.check([(block, grown), (neighbour, pages(2))]) };
}

#[test]
fn advice_against_a_move() {
    model(SHALLOW, |world| follow_against_move(world, 0));
}

#[test]
fn the_last_advice_against_a_move() {
    model(SHALLOW, |world| follow_against_move(world, 1));
}

#[test]
fn advice_for_a_new_block_where_another_has_moved_from() {
    model(SHALLOW, |world| {
        let heap = watched_heap(world);
        let [block, neighbour] = [BLOCK, pages(2)].map(|it| heap.alloc(None, it, false).unwrap());
        let grown = pages(3 * HUGE_PAGE + 1);
        let move_and_replace = || {
            // SAFETY: the block is live with that layout.
            let moved = unsafe { heap.realloc(None, block, BLOCK, grown.size()) }.unwrap();
            (moved, heap.alloc(None, BLOCK, false).unwrap())
        };
        let (_, (moved, new)) = world.race(|| heap.follow_writes(), move_and_replace);
        // SAFETY: the race has ended.
        unsafe { heap.check([(moved, grown), (new, BLOCK), (neighbour, pages(2))]) };
    });
}

#[test]
fn taking_credit_back_against_a_move() {
    const IDLE: Layout = pages(HUGE_PAGE);
    model(SHALLOW, |world| {
        let heap = watched_heap(world);
        heap.os().written.store(1, Relaxed);
        // These two take all the credit, and are never touched.
        let [first, second] = [IDLE; 2].map(|it| heap.alloc(None, it, false).unwrap());
        let (wanting, grown) = (pages(2 * HUGE_PAGE), pages(HUGE_PAGE + 1));
        let block = heap.alloc(None, wanting, false).unwrap();
        heap.os().written.store(block, Relaxed);
        heap.os().advice.lock().unwrap().clear();
        let taken_back = [first, second].map(|addr| (addr, Backing::Small));
        let (_, first) = world.race(
            || heap.follow_writes(),
            // SAFETY: the block is live with that layout.
            || unsafe { heap.realloc(None, first, IDLE, grown.size()) }.unwrap(),
        );
        let was_taken = heap.os().advice.lock().unwrap().iter().any(|it| taken_back.contains(it));
        assert!(was_taken || world.os().moved() > 0);
        // SAFETY: the race has ended.
        unsafe { heap.check([(first, grown), (second, IDLE), (block, wanting)]) };
    });
}

#[test]
fn a_block_that_is_purged_while_it_is_advised_waits_no_more() {
    model(SHALLOW, |world| {
        let heap = watched_heap(world);
        let block = heap.alloc(None, BLOCK, false).unwrap();
        // SAFETY: the block is live with that layout.
        world.race(|| heap.follow_writes(), || unsafe { heap.free(None, block, BLOCK) });
        assert_eq!(heap.follow_writes(), None);
        // SAFETY: the race has ended.
        unsafe { heap.check([]) };
    });
}

#[test]
fn advice_against_a_merge_of_mappings() {
    model(SHALLOW, |world| {
        let heap = watched_heap(world);
        let block = heap.alloc(None, BLOCK, false).unwrap();
        let free_and_trim = || {
            // SAFETY: the block is live with that layout.
            unsafe { heap.free(None, block, BLOCK) };
            heap.trim(None)
        };
        world.race(|| heap.follow_writes(), free_and_trim);
        // SAFETY: the race has ended.
        unsafe { heap.check([]) };
    });
}

#[test]
fn advice_against_an_unmapping() {
    model(SHALLOW, |world| {
        let heap = watched_heap(world);
        let block = heap.alloc(None, BLOCK, false).unwrap();
        let free_and_unmap = || {
            // SAFETY: the block is live with that layout.
            unsafe { heap.free(None, block, BLOCK) };
            heap.yield_addresses()
        };
        world.race(|| heap.follow_writes(), free_and_unmap);
        // SAFETY: the race has ended.
        unsafe { heap.check([]) };
    });
}

#[test]
fn advice_against_a_grant_of_the_same_pages_to_their_next_block() {
    model(SHALLOW, |world| {
        let heap = watched_heap(world);
        let block = heap.alloc(None, BLOCK, false).unwrap();
        let replace = || {
            // SAFETY: the block is live with that layout.
            unsafe { heap.free(None, block, BLOCK) };
            heap.yield_memory(BLOCK.size());
            heap.alloc(None, BLOCK, false).unwrap()
        };
        let (_, next) = world.race(|| heap.follow_writes(), replace);
        // SAFETY: the race has ended.
        unsafe { heap.check([(next, BLOCK)]) };
    });
}

#[test]
fn a_look_against_the_first_block_in_a_new_region() {
    model(DEEP, |world| {
        let heap = watched_heap(world);
        let (_, block) = world.race(|| heap.follow_writes(), || heap.alloc(None, BLOCK, false));
        // SAFETY: the race has ended.
        unsafe { heap.check([(block.unwrap(), BLOCK)]) };
    });
}
