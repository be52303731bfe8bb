//! Every constant that trades one cost for another, with the reason for its value.

use core::time::Duration;

use super::geometry::{FRAME, KIB, MIB, PAGE, scaled};

const fn pages(bytes: usize) -> usize {
    bytes / PAGE
}

/// A fixed number of pages plus a share of some total.
#[derive(Clone, Copy)]
pub struct Allowance {
    pages: usize,
    one_in: usize,
}

impl Allowance {
    pub const NONE: Self = Self { pages: 0, one_in: usize::MAX };

    pub const fn of(self, total: usize) -> usize {
        self.pages + total / self.one_in
    }
}

// Small blocks

/// The size that a span aims for: long enough to spread the cost of making it, short enough to
/// become empty.
pub const SPAN_BYTES: usize = scaled(64 * KIB, PAGE);
/// The fewest blocks in a span, so that one refill of the largest classes needs one span.
pub const SPAN_MIN_BLOCKS: usize = scaled(8, 2);
/// The most blocks in a bin. Each can pin a page while its thread sleeps.
pub const BIN_BLOCKS: usize = scaled(512, 2);
/// The most bytes in a bin, which keeps a full cache under 7 MiB.
pub const BIN_BYTES: usize = 256 * KIB;
/// A bin of the largest classes may still hold this many, or most of its calls would miss.
pub const BIN_MIN_BLOCKS: usize = scaled(16, 2);
/// Misses before a bin holds anything, so that a class used once or twice costs no memory.
pub const BIN_WARM_UP: u32 = scaled(4, 0) as u32;
/// Each allocation prefetches the block this many further down its bin. The very next one would
/// arrive too late.
pub const PREFETCH_AHEAD: i32 = 4;
/// One free in this many is checked for belonging to another thread's span. Prime, so that no
/// loop's period hides a block for good.
pub const FREES_PER_CHECK: u32 = 509;
/// The most pages that a thread takes from the pool at once, to cut spans from.
pub const SPAN_SUPPLY: usize = scaled(pages(512 * KIB), 2);
/// Reviews of the heap's growth for which a shard must leave a class unused before other shards
/// take its spans. Taking them sooner makes two cores share a span that one is still freeing into.
pub const STEAL_AFTER: u32 = 2;
/// From this many descriptors on, each doubling first collects the retired ones still on lists.
pub const COLLECT_FROM: usize = scaled(256, 2);
/// Caches that a new thread checks for an owner that died without releasing its cache.
pub const ORPHAN_CHECKS: usize = 2;

// Large blocks

/// Sizes are rounded up to this many steps in each doubling, which wastes 1% on average. A tensor
/// that grows a little then fits the run that its predecessor has just left in the CPU's cache.
pub const LARGE_STEPS: usize = 32;
/// The largest such step. Blocks that would get a larger one do not stay in the cache anyway.
pub const LARGE_STEP_MAX: usize = 128 * KIB;
/// From this size a block gets an extra page, so that its start can be any cache line of the
/// first. Smaller ones are staggered only within what rounding leaves over.
pub const STAGGER_FROM: usize = 64 * KIB;
/// The step between staggered starts: a cache line.
pub const STAGGER_STEP: usize = 64;
/// A zeroed request up to this many pages takes warm pages and clears them. A larger one may be a
/// sparse table, and gets cold small pages until one like it has been seen written.
pub const ZEROED_DENSE_MAX: usize = pages(32 * MIB);
/// Places read, and bytes read at each, to tell whether such a block was written.
pub const ZEROED_SAMPLES: usize = 16;
pub const ZEROED_SAMPLE_BYTES: usize = 512;
/// Once a thread has asked for this many pages of zeros and freed nothing, they would not stay in
/// the CPU's cache. Further ones bypass it, which spares reading what they replace.
pub const BULK_ZEROS: usize = pages(16 * MIB);
/// Whole frames from which `realloc` moves a block rather than copying it.
pub const REALLOC_MOVE_FRAMES: usize = scaled(2, 1);

/// The most pages in a thread's stash of large blocks. They are returned before the heap grows, so
/// they do not add to its peak. Larger blocks take a thousand times longer to write than to claim.
pub const STASH_PAGES: usize = pages(64 * MIB);
/// The same for a thread whose calls to the pool are too rare to matter.
pub const STASH_PAGES_LEAST: usize = pages(4 * MIB);
/// A thread reads the clock at one in this many such calls. Each takes about a microsecond, so the
/// stash doubles if they have come closer than the first gap, and halves if further than the second.
pub const MISSES_PER_LOOK: usize = 32;
pub const THICK_MISSES: Duration = Duration::from_micros(25);
pub const RARE_MISSES: Duration = Duration::from_micros(100);
/// The most pages in a stash of a program that leaves its blocks untouched, where keeping them
/// costs no memory and the calls are the whole cost.
pub const STASH_PAGES_SPARSE: usize = pages(256 * MIB);
/// What each free adds to a stash's budget, so that only a thread that keeps at it gets a big one.
pub const STASH_RAMP: Allowance = Allowance { pages: pages(16 * KIB), one_in: 8 };
/// How much longer than asked a stashed run may be. In a sparse program, twice as long.
pub const STASH_FIT: Allowance = Allowance { pages: 1, one_in: 32 };
/// What a thread, and what all threads together, may keep stashed while the heap faults in more.
pub const STASH_WHILE_GROWING: Allowance = Allowance { pages: scaled(pages(MIB), 0), one_in: 128 };

// The page pool

/// Address space is mapped in steps of this share of what is there, which keeps the calls few and
/// the excess small under `ulimit -v`, strict overcommit and `mlockall`.
pub const MAP_STEP: Allowance = Allowance { pages: 2 * FRAME, one_in: 8 };
/// Searches for which a thread keeps apart after it has lost a race. One loss in this many costs
/// less than the looser packing would.
pub const CROWDED_FOR: u32 = scaled(1024, 2) as u32;
/// One in this many of those leaves summaries behind, each a write to a line that every thread
/// reads. Prime, so that no loop's period hides a part for good.
pub const SEARCHES_PER_SUMMARY: u32 = scaled(61, 1) as u32;
/// The most runs of its own length that a thread passes over after it has lost cold pages: about
/// as many as there can be threads in the race.
pub const CLAIM_SPREAD: usize = scaled(64, 1);
/// Pages of address space that hold any one allocation of metadata.
pub const METADATA_ROOM: usize = FRAME;
/// Requests up to this many pages are not checked against the machine's size.
pub const ALWAYS_GRANTED: usize = pages(64 * MIB);
/// The heap reviews its growth each time it has grown by this much.
pub const REVIEW_STEP: Allowance = Allowance { pages: scaled(pages(MIB), 64), one_in: 64 };
/// How far the heap may outgrow the most that was ever in use before it moves idle pages rather
/// than faulting. The slack lets a loop settle into making no moves.
pub const MOVE_SLACK: Allowance = Allowance { pages: scaled(pages(4 * MIB), 0), one_in: 64 };
/// The same, before it purges idle pages that it cannot move. Faulting them in again costs ten
/// times a move or more, so this is only a backstop.
pub const PURGE_SLACK: Allowance = Allowance { pages: pages(16 * MIB), one_in: 4 };
/// A block larger than the whole heap has ever been gets neither slack, if it lifts the peak by this
/// much: idle frames move under it, and as many other idle pages as it adds are purged. No loop
/// keeps doing that, and the block's own faults cost about as much.
pub const LEAP: Allowance = Allowance { pages: pages(4 * MIB), one_in: 64 };
/// Threads that may move pages at once. The kernel runs moves one at a time, so any more fault
/// instead, within [`PURGE_SLACK`].
pub const MOVERS: usize = 2;
/// Failed moves after which the heap stops trying. Each costs the addresses of its destination.
pub const MOVE_FAILURES: usize = 4;
/// The most pages that one purge keeps from other threads while the kernel works.
pub const PURGE_PIECE: usize = pages(32 * MIB);
/// Calls that may split a mapping before the heap first counts the process's mappings.
pub const FIRST_SPLITS: usize = 1024;
/// With too few mappings to spare, this many such calls are refused before it counts again.
pub const SPLITS_REFUSED: usize = 8192;

/// Runs that the heap remembers handing out cold, to see later whether they were written.
pub const DENSITY_SAMPLES: usize = scaled(64, 1);
/// One is taken for each this many pages, and at most one from a request, so that the few blocks
/// that are still being written cannot outvote the rest.
pub const DENSITY_STRIDE: usize = pages(128 * KIB);
/// Samples needed for each conclusion. It takes more to show that a program does not write than
/// that it does, since it may only not have got there yet.
pub const VOTES_TO_TRUST: usize = 2;
pub const VOTES_TO_DISTRUST: usize = 8;
pub const VOTES_FOR_SPARSE: usize = 16;
/// Below this many pages a heap is too small to pay for partly used huge pages.
pub const HUGE_HEAP: usize = pages(4 * MIB);
/// Huge pages are still asked for this far past the last proof that the program writes, if nothing
/// speaks against them. Programs often allocate a whole set of tensors before they fill any.
pub const HUGE_CREDIT: Allowance = Allowance { pages: pages(256 * MIB), one_in: 2 };
/// Under huge pages, one touch makes a short run look written. So after this much of those, the
/// program has to prove itself on small pages again, and this bounds what it can waste.
pub const BLIND_CREDIT: Allowance = Allowance { pages: pages(32 * MIB), one_in: 4 };
/// Until the samples say otherwise, a request of this many pages is assumed to be written.
pub const HUGE_BLOCK: usize = pages(4 * MIB);

// Giving back

/// The reclaimer runs while the heap holds this many pages. Less is not worth a thread.
pub const RECLAIM_FROM: usize = scaled(pages(8 * MIB), 2);
/// How often it looks.
pub const TICK: Duration = Duration::from_secs(1);
/// In a cgroup it looks again before a program that writes this many pages a second could have used
/// up the room, but no sooner than the shortest tick.
pub const FASTEST_GROWTH: usize = pages(16 << 30);
pub const SHORTEST_TICK: Duration = Duration::from_millis(5);
/// A thread starts the reclaimer once this many bytes have passed through its slow paths while it was
/// due. So a process stays without it for the few calls between a fork and a count of its threads.
pub const START_AFTER: usize = MIB;
/// A program is idle after this long, which leaves a tick and the purge itself inside 10 seconds.
pub const IDLE_AFTER: Duration = Duration::from_secs(5);
/// CPU time and calls within [`IDLE_AFTER`] that still count as none: a heartbeat or a log line.
pub const IDLE_CPU: Duration = Duration::from_millis(100);
pub const IDLE_CALLS: usize = 2 * FREES_PER_CHECK as usize - 1;
/// A call for a large block counts as this many, so that one a second keeps a program busy.
pub const LARGE_CALL_WEIGHT: usize = 128;
/// A busy program's pages go back after one to two such periods unused. It is longer than a
/// minute, so that one training step a minute stays warm.
pub const DECAY_PERIOD: Duration = Duration::from_secs(90);
/// A busy program's span gives up its free pages if this share of it is free. Less would not repay
/// breaking up the huge page around it.
pub const DECAY_SPAN_ONE_IN: usize = 4;
/// Idle pages are given up to keep half of a cgroup's limit free, or this much if that is less. It
/// is the time that the reclaimer has to see the program grow by other means.
pub const CGROUP_MARGIN_MAX: usize = pages(512 * MIB);
/// Under a limit of the system's, this share of it may stay idle regardless, so that a loop whose
/// blocks are small beside the limit stays warm.
pub const CONFINED_IDLE_ONE_IN: usize = 16;
/// The free bytes that stay where the kernel allows no reclaimer. glibc keeps up to twice as many.
pub const UNATTENDED_IDLE: usize = 32 * MIB;
/// Under a limit on addresses, a block of this share of it gets a mapping of its own.
pub const APART_ONE_IN: usize = 32;
/// The least growth between two looks at the cgroup.
pub const CGROUP_STEP: usize = pages(4 * MIB);
/// The growth after a look that found no limit, which may only have failed to open a file.
pub const CGROUP_STEP_UNCONFINED: usize = pages(256 * MIB);
