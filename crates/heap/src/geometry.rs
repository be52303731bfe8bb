//! The shape of the heap's tables.
//!
//! Under loom they shrink, so that a model of a few calls crosses every boundary.

/// `shipped`, or `loom` when the crate is built for loom.
pub const fn scaled(shipped: usize, loom: usize) -> usize {
    if cfg!(tensalloc_loom) { loom } else { shipped }
}

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Bytes in a page, the page heap's unit. It is the smallest kernel page; larger ones hold several.
pub const PAGE: usize = 4 * KIB;

/// Bytes in a line of the CPU's cache.
pub const CACHE_LINE: usize = 64;

/// One word of a page bitmap.
#[cfg(not(tensalloc_loom))]
pub type Bits = u64;
#[cfg(not(tensalloc_loom))]
pub type AtomicBits = crate::sync::AtomicU64;
#[cfg(tensalloc_loom)]
pub type Bits = u8;
#[cfg(tensalloc_loom)]
pub type AtomicBits = crate::sync::AtomicU8;

/// Pages in one word of a bitmap.
pub const WORD: usize = Bits::BITS as usize;
/// Pages in a huge page, which is also the unit in which pages move and are mapped.
pub const HUGE_PAGE: usize = WORD * scaled(8, 1);
/// Pages in a group (16 MiB), whose runs are summarised so that a search can skip it.
pub const GROUP: usize = HUGE_PAGE * scaled(8, 2);
/// Pages in a region (1 GiB), the unit in which the page map is allocated.
pub const REGION: usize = GROUP * scaled(64, 2);
/// Entries in each of the two levels above the regions, which makes 48 bits of address.
pub const DIRECTORY: usize = scaled(512, 2);

/// The largest block that comes from a span. Above it, rounding to pages wastes no more than
/// rounding to a class would.
pub const SMALL_MAX: usize = scaled(16 * KIB, 4 * KIB);
/// The most blocks in a span. Every descriptor has a bit for each.
pub const SPAN_BLOCKS: usize = scaled(2048, 128);
/// Spans in one allocation of descriptors, and the most such allocations: 4 TiB of small blocks.
pub const SPAN_CHUNK: usize = scaled(2048, 2);
pub const SPAN_CHUNKS: usize = scaled(32_768, 2);

/// Copies of the global free list. Up to this many threads each have one to themselves.
pub const SHARDS: usize = scaled(256, 2);
/// Thread caches in one allocation, and the most such allocations. Further threads go uncached.
pub const CACHE_CHUNK: usize = scaled(4, 1);
pub const CACHE_CHUNKS: usize = scaled(8192, 3);

/// The longest run, in pages, that a thread's large cache has a bucket for.
pub const CACHED_RUN_MAX: usize = scaled(64 * MIB / PAGE, 8);
/// Runs in each bucket.
pub const BUCKET_WAYS: usize = scaled(32, 1);
/// Empty spans that a thread keeps from the page heap, so that a burst of up to 8 MiB can come and go
/// without touching anything shared.
pub const PARKED_SPANS: usize = scaled(128, 1);
