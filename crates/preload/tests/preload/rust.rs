//! A Rust program that has tensalloc built in, and also runs under the library. This binary is one.

use std::alloc::{GlobalAlloc, Layout};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, slice, thread};

use tensalloc::Tensalloc;
use tensalloc_heap::internal::global::{Records, is_preloaded};

use crate::support::{library, preloaded, stdout};

/// Runs the calling test's `body` in a process of its own under the library.
fn under_the_library(body: fn()) {
    if env::var_os("LD_PRELOAD").is_some_and(|path| path == library()) {
        assert!(is_preloaded());
        return body();
    }
    assert!(!is_preloaded());
    let mut test = Command::new(env::current_exe().unwrap());
    test.args(["--exact", thread::current().name().expect("a test's thread has its name")]);
    assert!(stdout(preloaded(&mut test)).contains(" 1 passed"));
}

#[test]
fn its_blocks_are_the_librarys() {
    under_the_library(|| {
        for (size, align) in [(24, 8), (100, 256), (3 << 20, 16)] {
            let layout = Layout::from_size_align(size, align).unwrap();
            // SAFETY: each block is used within its size, and freed once.
            unsafe {
                let dirty = Tensalloc.alloc(layout);
                dirty.write_bytes(1, size);
                Tensalloc.dealloc(dirty, layout);
                let block = Tensalloc.alloc_zeroed(layout);
                assert!(slice::from_raw_parts(block, size).iter().all(|&byte| byte == 0));
                block.write_bytes(2, size);
                let grown = Tensalloc.realloc(block, layout, 5 * size);
                assert!(grown.addr().is_multiple_of(align));
                assert!(slice::from_raw_parts(grown, size).iter().all(|&byte| byte == 2));
                let usable = libc::malloc_usable_size(grown.cast());
                assert!(usable >= 5 * size && Tensalloc.usable_size(grown) == Some(usable));
                assert!(tensalloc::stats().live >= usable);
                libc::free(grown.cast());
            }
        }
        assert_eq!(Tensalloc.usable_size(&0), None);
    });
}

const EARLY: Layout = Layout::new::<[u8; 1 << 20]>();
static EARLY_BLOCK: OnceLock<usize> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array.00150")]
static BEFORE_THE_HEAPS_CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn allocate() {
        // SAFETY: the size is not zero.
        EARLY_BLOCK.get_or_init(|| unsafe { Tensalloc.alloc(EARLY) }.expose_provenance());
    }
    allocate
};

#[test]
fn a_block_from_before_it_found_the_library_stays_its_own() {
    under_the_library(|| {
        let block = std::ptr::with_exposed_provenance_mut::<u8>(*EARLY_BLOCK.get().unwrap());
        assert!(Tensalloc.usable_size(block) >= Some(EARLY.size()));
        // SAFETY: the block is live, and only this test uses it.
        unsafe { Tensalloc.dealloc(block, EARLY) };
        assert_eq!(Tensalloc.usable_size(block), None);
    });
}

#[test]
fn a_record_that_the_limit_refuses_gets_pages_of_its_own() {
    under_the_library(|| {
        let record = Layout::from_size_align(64 << 20, 4096).unwrap();
        tensalloc::set_limit(Some(32 << 20));
        // SAFETY: the record is used within its size, and freed once.
        unsafe {
            assert!(Records.alloc(record.align_to(8192).unwrap()).is_null());
            assert!(Records.alloc(Layout::array::<u8>(1 << 62).unwrap()).is_null());
            let start = Records.alloc(record);
            assert!(!start.is_null() && Tensalloc.usable_size(start).is_none());
            start.add(record.size() - 1).write(0);
            Records.dealloc(start, record);
            assert_eq!(libc::msync(start.cast(), 4096, libc::MS_ASYNC), -1, "it is still mapped");
        }
    });
}

/// The library moves a small sample to a page of its own, where it may grow only within its class.
#[test]
fn a_sampled_block_grows_to_any_size() {
    under_the_library(|| {
        tensalloc::profile::sampler::start(1).unwrap();
        for size in [104, 3000, 12_000, 100_000] {
            // SAFETY: the block is freed once.
            unsafe {
                let grown = libc::realloc(std::hint::black_box(libc::malloc(100)), size);
                assert!(libc::malloc_usable_size(grown) >= size);
                libc::free(grown);
            }
        }
    });
}
