//! A heap for loom to explore, and users of it that write and check every block.

mod os;

use std::alloc::Layout;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

pub use os::{Fault, ModelOs};
use tensalloc::internal::bound_stale_reads;
use tensalloc::internal::heap::{Extent, Heap, HugePages, Local, PAGE};

/// A class whose span is one page of [`CRUMBS`] blocks, and has two words in its bitmap.
pub const CRUMB: Layout = aligned(56, 1);
/// The blocks in a span of that class.
pub const CRUMBS: usize = PAGE / CRUMB.size();
/// A class whose span is one page of four blocks.
pub const QUARTER: Layout = aligned(PAGE / 4, 1);
/// A class whose span is one page of two blocks.
pub const HALF: Layout = aligned(PAGE / 2, 1);
/// A class whose span is two pages of one block each.
pub const WHOLE: Layout = aligned(PAGE, 1);

/// A large block of two or more pages.
pub const fn pages(count: usize) -> Layout {
    aligned(count * PAGE, PAGE)
}

/// A layout that is known to be valid.
pub const fn aligned(size: usize, align: usize) -> Layout {
    match Layout::from_size_align(size, align) {
        Ok(layout) => layout,
        Err(_) => panic!("not a layout"),
    }
}

/// How far a model is explored. Each model has the most that it can afford.
#[derive(Clone, Copy)]
pub struct Depth {
    preemptions: usize,
    /// See [`bound_stale_reads`].
    stale_reads: usize,
}

/// For races between long paths, such as two that both grow the heap.
pub const SHALLOW: Depth = Depth { preemptions: 1, stale_reads: 0 };
/// Enough for each side to interrupt the other.
pub const MIDDLING: Depth = Depth { preemptions: 2, stale_reads: 0 };
/// For races between a few dozen steps.
pub const DEEP: Depth = Depth { preemptions: 3, stale_reads: 2 };

/// Explores `model` on a new heap, and checks the heap at the end of each execution.
///
/// It does so twice, once with each side of the race going first. Loom remembers only the last
/// access to an atomic, so it does not try a read of the first thread after a write of the second
/// if that thread read the atomic too.
pub fn model(depth: Depth, model: impl Fn(&World) + Copy + Send + Sync + 'static) {
    for mirrored in [false, true] {
        crate::explore(depth.preemptions, move || {
            bound_stale_reads(depth.stale_reads);
            let world = Box::new(World {
                heap: Heap::new(ModelOs::new()),
                live: RefCell::default(),
                last_mark: Cell::new(0),
                mirrored,
            });
            // So that a block makes no more than its own pages warm. Models of the debt turn them on.
            world.heap.set_huge_pages(HugePages::Never);
            model(&world);
            world.check();
        });
    }
}

/// A heap, and the truth about its blocks.
pub struct World {
    /// The heap under test.
    pub heap: Heap<ModelOs>,
    /// Each live block's layout, and the mark that it was filled with.
    live: RefCell<BTreeMap<usize, (Layout, u32)>>,
    last_mark: Cell<u32>,
    mirrored: bool,
}

impl World {
    /// The kernel under the heap.
    pub fn os(&self) -> &ModelOs {
        self.heap.os()
    }

    /// A thread that has no cache, so that each of its calls reaches the shared structures.
    pub fn uncached(&self) -> User<'_> {
        User { world: self, local: None }
    }

    /// A thread with a cache of its own.
    pub fn cached(&self) -> User<'_> {
        let local = self.heap.acquire_cache().expect("no cache is left");
        User { world: self, local: Some(local) }
    }

    /// The warm pages.
    pub fn resident(&self) -> usize {
        self.heap.usage().resident / PAGE
    }

    /// Runs two closures at once.
    pub fn race<A, B>(&self, one: impl FnOnce() -> A, other: impl FnOnce() -> B) -> (A, B) {
        if self.mirrored {
            let (other, one) = crate::race(other, one);
            (one, other)
        } else {
            crate::race(one, other)
        }
    }

    fn check(&self) {
        let live = self.live.borrow();
        for (&addr, &(layout, mark)) in live.iter() {
            self.expect(addr, layout.size(), mark);
        }
        // SAFETY: every race has ended.
        let cold = unsafe { self.heap.check(live.iter().map(|(&addr, live)| (addr, live.0))) };
        for Extent { addr, len } in cold {
            self.expect(addr, len, 0);
        }
    }

    fn expect(&self, addr: usize, len: usize, mark: u32) {
        let holds = self.os().holds(Extent { addr, len }, mark);
        assert!(holds, "the {len} bytes at {addr:#x} do not all hold {mark}");
    }

    /// Fills a new block with a mark of its own.
    fn enter(&self, addr: usize, layout: Layout) -> usize {
        assert_eq!(addr % layout.align(), 0);
        let (mark, len) = (self.last_mark.get() + 1, layout.size());
        self.last_mark.set(mark);
        self.os().write(Extent { addr, len }, mark);
        let twice = self.live.borrow_mut().insert(addr, (layout, mark));
        assert!(twice.is_none(), "{addr:#x} is handed out twice");
        addr
    }

    /// Uses a block for the last time.
    fn leave(&self, addr: usize) -> (Layout, u32) {
        let (layout, mark) = self.live.borrow_mut().remove(&addr).expect("not live");
        self.expect(addr, layout.size(), mark);
        (layout, mark)
    }
}

/// One thread's calls, made as the global allocator makes them.
#[derive(Clone, Copy)]
pub struct User<'a> {
    world: &'a World,
    /// Its cache.
    pub local: Option<Local<'a>>,
}

impl User<'_> {
    /// Allocates a block, which must succeed.
    pub fn alloc(self, layout: Layout) -> usize {
        self.try_alloc(layout).expect("out of memory")
    }

    /// Allocates a block if the heap can.
    pub fn try_alloc(self, layout: Layout) -> Option<usize> {
        let fast = self.local.and_then(|local| local.try_alloc(layout));
        let addr = fast.or_else(|| self.world.heap.alloc(self.local, layout, false))?;
        Some(self.world.enter(addr, layout))
    }

    /// Allocates a block that must hold zeros.
    pub fn alloc_zeroed(self, layout: Layout) -> usize {
        let addr = self.world.heap.alloc(self.local, layout, true);
        let addr = addr.expect("out of memory");
        self.world.expect(addr, layout.size(), 0);
        self.world.enter(addr, layout)
    }

    /// Frees a block, which must hold what was written to it.
    pub fn free(self, addr: usize) {
        let (layout, _) = self.world.leave(addr);
        // SAFETY: the block was live with that layout.
        unsafe {
            if !self.local.is_some_and(|local| local.try_free(addr, layout)) {
                self.world.heap.free(self.local, addr, layout);
            }
        }
    }

    /// Allocates a block, frees it, and says where it was.
    pub fn cycle(self, layout: Layout) -> usize {
        let addr = self.alloc(layout);
        self.free(addr);
        addr
    }

    /// Resizes a block, which must succeed and keep its contents.
    pub fn realloc(self, addr: usize, size: usize) -> usize {
        let (layout, mark) = self.world.leave(addr);
        // SAFETY: the block was live with that layout.
        let new = unsafe { self.world.heap.realloc(self.local, addr, layout, size) };
        let new = new.expect("out of memory");
        self.world.expect(new, size.min(layout.size()), mark);
        self.world.enter(new, aligned(size, layout.align()))
    }

    /// Gives the cache back. No copy of this user may be used again.
    pub fn exit(self) {
        // SAFETY: each model keeps to the above.
        unsafe { self.world.heap.release_cache(self.local.expect("no cache")) };
    }
}
