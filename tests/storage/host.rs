//! Fill, padding, caching and NUMA binding.

use std::sync::Arc;

use proptest::prelude::*;
use tensalloc::Storage;
use tensalloc::host::{Cache, Fill, GuardError, Padded};
use tensalloc::storage::{Allocator, Error, Stream, Usage};

use crate::global::HELD;
use crate::refused;
use crate::support::{Meter, alone, bytes};

#[test]
fn fill_covers_only_what_was_not_asked_for_zeroed() {
    for (fill, byte) in [(Fill::zeros(Meter::new()), 0), (Fill::junk(Meter::new()), 0xff)] {
        let builder = Storage::builder().allocator(Arc::new(fill));
        // SAFETY: the allocator writes every byte.
        let mut storage = unsafe { builder.uninit(2) }.unwrap();
        storage.resize(3).unwrap();
        assert_eq!(bytes(&storage), [byte, byte, 0]);
        assert_eq!(bytes(&builder.zeroed(2).unwrap()), [0, 0]);
    }
}

#[test]
fn a_write_to_any_guard_byte_is_found_live_and_once_freed() {
    let meter = Meter::new();
    let padded = Arc::new(Padded::with_padding(meter.clone(), 70, 16));
    for align in [64, 4096] {
        for offset in (-70..0).chain(33..33 + 16) {
            let mut storage =
                Storage::builder().allocator(padded.clone()).align(align).zeroed(5).unwrap();
            storage.resize(33).unwrap();
            storage.fill(1).unwrap();
            assert_eq!((padded.check(&storage), padded.check_freed()), (Ok(()), Ok(())));

            // SAFETY: the padding is allocated.
            unsafe { storage.as_ptr().offset(offset).write(0) };
            let address = storage.as_ptr().addr();
            let damage = Err(GuardError::Overwritten { address, size: 33, offset });
            assert_eq!((address % align, padded.check(&storage.view(3..4).unwrap())), (0, damage));
            drop(storage);
            assert_eq!(padded.check_freed(), damage);
        }
    }
    assert_eq!(meter.live(), 0);
}

#[test]
fn padding_refuses_what_it_cannot_check_or_lay_out() {
    let [padded, other] =
        [usize::MAX, 1].map(|before| Arc::new(Padded::with_padding(Meter::new(), before, 1)));
    refused!(Storage::builder().allocator(padded.clone()).zeroed(1), Error::InvalidLayout { .. });
    for storage in [
        Storage::zeroed(1),
        Storage::from_owner([0u8]),
        Storage::builder().allocator(other).zeroed(1),
    ] {
        assert_eq!(padded.check(&storage.unwrap()), Err(GuardError::NotPadded));
    }
}

#[test]
fn a_block_that_a_stream_has_used_is_not_cached() {
    let meter = Meter::new();
    let cache = Cache::new(meter.clone(), 100);
    let mut storage = Storage::builder().allocator(cache.clone()).zeroed(10).unwrap();
    storage.record_use(&Stream::DEFAULT).unwrap();
    storage.resize(20).unwrap();
    storage.record_use(&Stream::DEFAULT).unwrap();
    drop(storage);
    assert_eq!((cache.cached(), meter.live()), (0, 0));
}

#[test]
fn a_cleared_cache_keeps_no_memory_for_its_lists() {
    alone(|| {
        let cache = Cache::new(Meter::new(), usize::MAX);
        let (builder, before) = (Storage::builder().allocator(cache.clone()), HELD.get());
        drop((1..=1000).map(|len| builder.zeroed(len).unwrap()).collect::<Vec<_>>());
        assert!(HELD.get() > before);
        cache.clear();
        assert_eq!(HELD.get(), before);
    });
}

proptest! {
    /// The reference is a list of idle blocks, oldest first.
    #[test]
    fn the_cache_is_an_lru_within_its_budget(steps in prop::collection::vec((0..20, 1..7usize), 0..300)) {
        let meter = Meter::new();
        let cache = Cache::new(meter.clone(), 12);
        let (mut live, mut idle) = (Vec::<Storage>::new(), Vec::<(*mut u8, usize)>::new());
        for (action, n) in steps {
            match action {
                0 => cache.set_budget(4 * (n - 1)),
                1 => prop_assert_eq!(cache.clear(), idle.drain(..).map(|block| block.1).sum::<usize>()),
                2..11 => {
                    let calls = meter.calls();
                    let mut storage = Storage::builder().allocator(cache.clone()).zeroed(n).unwrap();
                    match idle.iter().rposition(|block| block.1 == n) {
                        Some(hit) => prop_assert_eq!((storage.as_ptr(), meter.calls()), (idle.remove(hit).0, calls)),
                        None => prop_assert_eq!(meter.calls(), calls + 1),
                    }
                    prop_assert_eq!(bytes(&storage), vec![0; n]);
                    storage.fill(1).unwrap();
                    live.push(storage);
                }
                _ if live.is_empty() => {}
                _ => {
                    let storage = live.remove(n % live.len());
                    idle.extend(Some((storage.as_ptr(), storage.len())).filter(|block| block.1 <= cache.budget()));
                }
            }
            let held = |idle: &[(_, usize)]| idle.iter().map(|block| block.1).sum();
            while cache.budget() < held(&idle) {
                idle.remove(0);
            }
            prop_assert_eq!(cache.usage(), Usage::new(live.iter().map(Storage::len).sum(), held(&idle)));
        }
        drop((live, cache));
        prop_assert_eq!(meter.live(), 0);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn numa_blocks_are_bound_or_the_kernels_refusal_is_passed_on() {
    use tensalloc::host::Numa;

    /// The policy of the page at `address`, if the kernel will say.
    fn policy(address: *const u8) -> Option<i32> {
        const MPOL_F_ADDR: usize = 2;
        let mut mode = -1;
        // SAFETY: the kernel writes one integer to `mode`.
        let status = unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &raw mut mode,
                0usize,
                0usize,
                address,
                MPOL_F_ADDR,
            )
        };
        (status == 0).then_some(mode)
    }

    for node in [1023, u32::MAX] {
        let message = Numa::node(node).unwrap_err().to_string();
        assert!(message.contains(&format!("NUMA node {node}")), "{message}");
    }
    let heap = Storage::zeroed(1).unwrap();
    let Some(unbound) = policy(heap.as_ptr()) else {
        // A kernel without NUMA, or a container that forbids its calls.
        return refused!(Numa::local(), Error::Backend(_));
    };
    let numa = Arc::new(Numa::local().unwrap());
    for align in [64, 4 << 20] {
        let mut storage =
            Storage::builder().allocator(numa.clone()).align(align).filled(10, 3).unwrap();
        storage.resize(100_000).unwrap();
        assert_eq!((&bytes(&storage)[9..11], storage.as_ptr().addr() % align), (&[3, 0][..], 0));
        for byte in [&bytes(&storage)[0], &bytes(&storage)[99_999]] {
            assert_eq!(policy(byte), Some(libc::MPOL_BIND));
        }
        assert!(numa.usage().live >= 100_000);
    }
    assert_eq!((numa.usage().live, policy(heap.as_ptr())), (0, Some(unbound)));
}
