//! The shape of the heap's tables.
//!
//! They shrink under loom and for the fuzzers, so that a few calls cross every boundary. Loom needs the
//! smallest tables that work. The fuzzers and shuttle get a scale model, in which every policy still has room
//! to act.

/// `shipped`, or `loom` when the crate is built for loom.
pub const fn scaled(shipped: usize, loom: usize) -> usize {
    if cfg!(tensalloc_loom) { loom } else { shipped }
}

/// `shipped`, or `fuzzed` when the crate is built as `fuzz/shrunk-heap` or for shuttle.
pub const fn shrunk(shipped: usize, fuzzed: usize) -> usize {
    if cfg!(tensalloc_shrunk) { fuzzed } else { shipped }
}

/// By how much the fuzzers' huge page is smaller than a real one, and with it each amount that is tuned.
pub const SHRINKAGE: usize = shrunk(1, 2 * MIB / PAGE / HUGE_PAGE);

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Bytes in a page, the page heap's unit. It is the smallest kernel page; larger ones hold several.
pub const PAGE: usize = 4 * KIB;

/// Bytes in a line of the CPU's cache.
pub const CACHE_LINE: usize = 64;

/// One word of a page bitmap.
#[cfg(not(any(tensalloc_loom, tensalloc_shrunk)))]
pub type Bits = u64;
#[cfg(not(any(tensalloc_loom, tensalloc_shrunk)))]
pub type AtomicBits = crate::sync::AtomicU64;
#[cfg(any(tensalloc_loom, tensalloc_shrunk))]
pub type Bits = u8;
#[cfg(any(tensalloc_loom, tensalloc_shrunk))]
pub type AtomicBits = crate::sync::AtomicU8;

/// Pages in one word of a bitmap.
pub const WORD: usize = Bits::BITS as usize;
/// Pages in a huge page, which is also the unit in which pages move and are mapped.
pub const HUGE_PAGE: usize = WORD * scaled(shrunk(8, 2), 1);
/// Pages in a group (16 MiB), whose runs are summarised so that a search can skip it.
pub const GROUP: usize = HUGE_PAGE * scaled(shrunk(8, 2), 2);
/// Pages in a region (1 GiB), the unit in which the page map is allocated.
pub const REGION: usize = GROUP * scaled(shrunk(64, 4), 2);
/// Entries in each of the two levels above the regions, which makes 48 bits of address.
pub const DIRECTORY: usize = scaled(512, 2);

/// The largest block that comes from a span. Above it, rounding to pages wastes no more than
/// rounding to a class would.
pub const SMALL_MAX: usize = scaled(shrunk(16 * KIB, 4 * KIB), 4 * KIB);
/// The most blocks in a span. Every descriptor has a bit for each.
pub const SPAN_BLOCKS: usize = scaled(shrunk(2048, 128), 128);
/// Spans in one allocation of descriptors, and the most such allocations: 4 TiB of small blocks.
pub const SPAN_CHUNK: usize = scaled(shrunk(2048, 4), 2);
pub const SPAN_CHUNKS: usize = scaled(shrunk(32_768, 256), 2);

/// Copies of the global free list. Up to this many threads each have one to themselves.
pub const SHARDS: usize = scaled(shrunk(256, 2), 2);
/// Thread caches in one allocation, and the most such allocations. Further threads go uncached.
pub const CACHE_CHUNK: usize = scaled(shrunk(4, 2), 1);
pub const CACHE_CHUNKS: usize = scaled(shrunk(8192, 4), 3);

/// The longest run, in pages, that a thread's large cache has a bucket for.
pub const CACHED_RUN_MAX: usize = scaled(64 * MIB / PAGE / SHRINKAGE, 8);
/// Runs in each bucket.
pub const BUCKET_WAYS: usize = scaled(shrunk(32, 2), 1);
/// Empty spans that a thread keeps from the page heap, so that a burst of up to 8 MiB can come and go
/// without touching anything shared.
pub const PARKED_SPANS: usize = scaled(shrunk(128, 2), 1);
