//! The cost of single calls, on tensalloc and its peers.
//!
//! Each allocator is called through its `GlobalAlloc`, on one thread, with a layout that the
//! compiler cannot see.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::time::Duration;

use criterion::{Bencher, BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const PAGE: usize = 4 * KIB;

/// Blocks in a batch: enough to overflow a thread cache.
const BATCH: usize = 1024;
/// `realloc` doubles a block this many times.
const DOUBLINGS: usize = 4;

#[derive(Clone, Copy)]
enum Pattern {
    /// Allocates a block and frees it.
    Pair,
    /// Allocates [`BATCH`] blocks, then frees them.
    Batch,
    /// Allocates a zeroed block, writes to each page, and frees it.
    Zeroed,
    /// Grows a block to the size by doubling, writes to each page, and frees it.
    Realloc,
}

/// Objects are aligned to a word, and buffers to a cache line.
fn layout(size: usize) -> Layout {
    let align = if size < PAGE { 8 } else { 64 };
    Layout::from_size_align(size, align).unwrap()
}

fn checked(block: *mut u8) -> *mut u8 {
    assert!(!block.is_null(), "out of memory");
    black_box(block)
}

/// Makes an allocator pay for the faults that it has put off.
///
/// # Safety
///
/// `block` is valid for writes of `size` bytes.
unsafe fn touch(block: *mut u8, size: usize) {
    for offset in (0..size).step_by(PAGE) {
        // SAFETY: the offset is inside the block.
        unsafe { block.add(offset).write_volatile(1) };
    }
}

impl Pattern {
    fn time(self, bencher: &mut Bencher, heap: &impl GlobalAlloc, size: usize) {
        let (first, full) = (layout(size >> DOUBLINGS), layout(size));
        let mut blocks = Vec::with_capacity(BATCH);
        // SAFETY: no size is zero, and each block is checked, written within its size, and
        // resized or freed once, with the layout that it then has.
        unsafe {
            match self {
                Self::Pair => bencher.iter(|| {
                    let layout = black_box(full);
                    heap.dealloc(checked(heap.alloc(layout)), layout);
                }),
                Self::Batch => bencher.iter(|| {
                    let layout = black_box(full);
                    blocks.extend((0..BATCH).map(|_| checked(heap.alloc(layout))));
                    blocks.drain(..).for_each(|b| heap.dealloc(b, layout));
                }),
                Self::Zeroed => bencher.iter(|| {
                    let layout = black_box(full);
                    let block = checked(heap.alloc_zeroed(layout));
                    touch(block, size);
                    heap.dealloc(block, layout);
                }),
                Self::Realloc => bencher.iter(|| {
                    let mut layout = black_box(first);
                    let mut block = checked(heap.alloc(layout));
                    for _ in 0..DOUBLINGS {
                        let size = 2 * layout.size();
                        block = checked(heap.realloc(block, layout, size));
                        layout = Layout::from_size_align_unchecked(size, layout.align());
                        touch(block, size);
                    }
                    heap.dealloc(block, layout);
                }),
            }
        }
    }
}

fn group(criterion: &mut Criterion, name: &str, pattern: Pattern, sizes: &[usize]) {
    let mut group = criterion.benchmark_group(name);
    if let Pattern::Batch = pattern {
        group.throughput(Throughput::Elements(BATCH as u64));
    }
    for &size in sizes {
        // A macro, so that every allocator's calls are static.
        macro_rules! on {
            ($name:literal, $heap:expr) => {
                let id = BenchmarkId::new($name, size);
                group.bench_function(id, |bencher| pattern.time(bencher, &$heap, size));
            };
        }
        on!("tensalloc", tensalloc::Tensalloc);
        on!("mimalloc", mimalloc::MiMalloc);
        on!("jemalloc", tikv_jemallocator::Jemalloc);
        on!("snmalloc", snmalloc_rs::SnMalloc);
        on!("system", System);
    }
    group.finish();
}

fn calls(c: &mut Criterion) {
    group(c, "pair", Pattern::Pair, &[16, KIB, 64 * KIB, 4 * MIB]);
    group(c, "batch", Pattern::Batch, &[64, KIB, 64 * KIB]);
    group(c, "zeroed", Pattern::Zeroed, &[256, 64 * KIB, 4 * MIB]);
    group(c, "realloc", Pattern::Realloc, &[256, 64 * KIB, 32 * MIB]);
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(30)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1));
    targets = calls
}
criterion_main!(benches);
