//! Every constant that trades one cost for another, with the reason for its value.

use core::time::Duration;

use crate::geometry::{HUGE_PAGE, KIB, MIB, PAGE, SHRINKAGE, scaled, shrunk};

const fn pages(bytes: usize) -> usize {
    bytes / PAGE / SHRINKAGE
}

/// A fixed number of pages plus a share of some total.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
/// become empty. A span still holds at least half a bin, so that one span can refill it.
pub const SPAN_BYTES: usize = scaled(shrunk(64 * KIB, PAGE), PAGE);
/// The most blocks in a bin.
pub const BIN_BLOCKS: usize = scaled(shrunk(512, 8), 2);
/// The most bytes in a bin, which keeps a full cache under 7 MiB.
pub const BIN_BYTES: usize = shrunk(256, 16) * KIB;
/// Misses before a bin holds anything, so that a class that is used once or twice costs no memory.
pub const BIN_WARM_UP: u32 = scaled(shrunk(4, 1), 0) as u32;
/// Each allocation prefetches the block this many further down its bin. The very next one would
/// arrive too late.
pub const PREFETCH_AHEAD: i32 = 4;
/// One free in this many is checked for belonging to another thread's span. Prime, so that no
/// loop's period hides a block for good.
pub const FREES_PER_CHECK: u32 = shrunk(509, 13) as u32;
/// Small blocks up to this size are sampled in proportion to it, and larger ones as if they had this size.
/// Each doubling would send twice as many frees down the slow path.
pub const SAMPLED_IN_PROPORTION: usize = 4096;
/// Samples are counted for this many pages, a byte each, so that none in 1 GiB shares a count.
#[cfg(not(tensalloc_loom))]
pub const SAMPLED_PAGES: usize = 1 << 18;
/// The most pages that a thread takes from the page heap at once, to cut spans from.
pub const SPAN_RESERVE: usize = scaled(shrunk(pages(512 * KIB), 8), 2);
/// Free room inside spans beyond this share of them is put to use before the heap grows: a thread takes
/// other shards' spans, and sparse spans are purged. Doing so sooner makes two cores share a span.
pub const SPAN_SLACK: Allowance = Allowance { pages: scaled(pages(4 * MIB), 0), one_in: 32 };

// Large blocks

/// Sizes are rounded up by at most this share, and a cached run may be longer by as much. A tensor that
/// grows a little then fits the run that its predecessor has just left in the CPU's cache.
pub const LARGE_FIT_ONE_IN: usize = 32;
/// The largest step of that rounding. Blocks that would get a larger one do not stay in the cache.
pub const LARGE_STEP_MAX: usize = 128 * KIB;
/// A zeroed block of more pages than this may be a sparse table. Unless as many pages of such
/// blocks have been found written, it gets cold pages and is not cleared.
pub const ZEROED_DENSE_MAX: usize = pages(32 * MIB);
/// Once a thread has asked for this many pages of zeros and freed nothing, they would not stay in
/// the CPU's cache. Further ones bypass it, which spares reading what they replace.
pub const BULK_ZEROS: usize = pages(16 * MIB);
/// The pages in a thread's cache of large blocks. It is small, since the page heap's lowest fit keeps
/// more in the CPU's cache.
pub const LARGE_CACHE: usize = pages(4 * MIB);
/// The same for a thread that collides with others in the page heap.
pub const LARGE_CACHE_CROWDED: usize = pages(64 * MIB);
/// What a thread, and what all threads together, may keep cached while the heap faults in more.
pub const CACHED_WHILE_GROWING: Allowance = Allowance { pages: scaled(pages(MIB), 0), one_in: 128 };

// The page heap

/// The most that may be resident in huge pages without having been seen written, as a share of what
/// the process has written. The rest of the bound of 64 MiB and 15% is left for errors of sampling.
pub const HUGE_PAGE_DEBT: Allowance =
    Allowance { pages: scaled(pages(32 * MIB), 2 * HUGE_PAGE), one_in: 8 };
/// How often the reclaimer looks at a large block that is being written, to give it more huge pages. A
/// program takes a few of these to write all that it can have on credit.
#[cfg(not(tensalloc_loom))]
pub const FOLLOW_PAUSE: Duration = Duration::from_millis(1);
/// The huge pages that one look samples to find new writers. Each costs about 5 µs.
pub const FOLLOW_PROBES: usize = 24;
/// Address space is mapped in steps of this share of what is there, which keeps the calls few and
/// the excess small under `ulimit -v`, strict overcommit and `mlockall`.
pub const MAP_STEP: Allowance = Allowance { pages: scaled(1, 2) * HUGE_PAGE, one_in: 8 };
/// Searches for which a thread keeps apart after it has lost a race. One loss in this many costs
/// less than the looser packing would.
pub const CROWDED_FOR: u32 = scaled(1024, 2) as u32;
/// A crowded thread refreshes the summaries at one search in this many. Doing it each time would contend
/// on their cache line. Prime, so that no loop's period hides a part for good.
pub const SEARCHES_PER_SUMMARY: u32 = scaled(61, 1) as u32;
/// The most runs of its own length that a thread passes over after it has lost cold pages: about
/// as many as there can be threads in the race.
pub const CLAIM_SPREAD: usize = scaled(64, 1);
/// The heap takes stock each time that it has grown by this much.
pub const GROWTH_EPOCH: Allowance = Allowance { pages: scaled(pages(MIB), 64), one_in: 64 };
/// How far the heap may outgrow the most that was ever in use before it moves idle pages rather
/// than faulting. The slack lets a loop settle into making no moves.
pub const MOVE_SLACK: Allowance = Allowance { pages: scaled(pages(4 * MIB), 0), one_in: 64 };
/// The same, before it purges idle pages that it cannot move. Faulting them in again costs ten
/// times a move or more, so this is only a backstop.
pub const PURGE_SLACK: Allowance = Allowance { pages: pages(16 * MIB), one_in: 4 };
/// Threads that may move pages at once. The kernel runs moves one at a time, so any more fault
/// instead, within [`PURGE_SLACK`].
pub const MOVERS: usize = 2;
/// Failed moves after which the heap stops trying.
pub const MOVE_FAILURES: usize = 4;
/// The fewest calls that may split a mapping between two counts of the process's mappings, which
/// are slow.
pub const SPLITS_PER_COUNT: usize = 1024 / SHRINKAGE;

// Giving back

/// A heap of fewer pages is not worth a thread or a huge page.
pub const SMALL_HEAP: usize = scaled(pages(8 * MIB), 2);
/// Memory that has gone unused for this long goes back, unless it is set otherwise.
pub const DECAY_TIME: Duration = Duration::from_secs(10);
/// A program that comes back for its memory within this time may keep it from then on.
pub const LONGEST_ABSENCE: Duration = Duration::from_secs(300);
/// A program is idle while it uses less than this share of one CPU, and makes next to no calls.
pub const IDLE_CPU_ONE_IN: u32 = 50;
/// A thread starts the reclaimer once this many bytes have passed through its slow paths while it was
/// due. So a process stays without it for the few calls between a fork and a count of its threads.
pub const START_AFTER: usize = MIB / SHRINKAGE;
/// The free pages that stay where the kernel allows no reclaimer. glibc keeps up to twice as many.
pub const UNATTENDED_IDLE: usize = pages(32 * MIB);
/// Idle pages are given up to keep half of a cgroup's limit free, or this much if that is less. It
/// is the time that the reclaimer has to see the program grow by other means.
pub const CGROUP_MARGIN: usize = pages(512 * MIB);
/// The reclaimer looks at a cgroup again before a program that writes this many pages a second could
/// have used up the room.
pub const FASTEST_GROWTH: usize = pages(16 << 30);
/// Under a limit of the system's, this share of it may stay idle regardless, so that a loop whose
/// blocks are small beside the limit stays warm. Under a limit on addresses, a block of half that
/// share gets a mapping of its own.
pub const CONFINED_IDLE_ONE_IN: usize = 16;
