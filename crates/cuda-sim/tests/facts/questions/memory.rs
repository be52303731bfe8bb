//! Blocks, mappings and pinned memory.

use std::ffi::c_void;
use std::ptr::without_provenance_mut;

use super::bench::{Answer, Bench};
use crate::support::*;

const TIB: usize = 1 << 40;

pub fn blocks(sim: &Sim) {
    let bench = Bench::new(sim);
    let free = |at| cu!(cuMemFree_v2(at));
    fact!("alloc.zero"; cu!(cuMemAlloc_v2(_, 0)));
    let [first, second] = [block(1), block(1)];
    fact!("alloc.one_byte";
        "aligned_512" => (first | second).is_multiple_of(512), "spacing" => second - first);
    fact!("alloc.2MiB"; "aligned_2MiB" => block(GRANULE).is_multiple_of(STEP));
    fact!("free.null"; free(0));
    fact!("free.interior"; free(block(4096) + 512));
    fact!("free.twice"; free(first), free(first));
    let mut large = 0;
    bench.while_busy("alloc.busy", || cu!(cuMemAlloc_v2(&mut large, 8 * MIB)));
    bench.while_busy("free.busy.8MiB", || free(large));
    bench.while_busy("free.busy.one_byte", || free(second));
    fact!("oom.1TiB";
        "cuMemAlloc" => cu!(cuMemAlloc_v2(_, TIB)),
        "cuMemCreate" => cu!(cuMemCreate(_, TIB, &on_device(), 0)),
        "cuMemAllocAsync" => cu!(cuMemAllocAsync(_, TIB, bench.a)));
    fact!("oom.size_max"; "cuMemAlloc" => cu!(cuMemAlloc_v2(_, usize::MAX)));
    let next = block(MIB);
    fact!("oom.afterwards";
        cu!(cuMemsetD8Async(next, 7, MIB, bench.a)), "works" => holds(next, 7, bench.a));
}

fn flags(at: u64) -> u64 {
    get!(cuMemGetAccess(_, &location(0), at))
}

fn is_mapped(at: u64) -> bool {
    let mut handle = 0;
    cu!(cuMemRetainAllocationHandle(&mut handle, without_provenance_mut(at as usize)))
        == CUDA_SUCCESS
        && cu!(cuMemRelease(handle)) == CUDA_SUCCESS
}

pub fn virtual_memory(sim: &Sim) {
    let bench = Bench::new(sim);
    ranges_and_handles();
    mapping_and_unmapping(&bench);
    releasing(&bench);
}

fn ranges_and_handles() {
    use CUmemAllocationGranularity_flags::*;
    let granularity = |which| get!(cuMemGetAllocationGranularity(_, &on_device(), which));
    fact!("vmm.granularity";
        "minimum" => granularity(CU_MEM_ALLOC_GRANULARITY_MINIMUM),
        "recommended" => granularity(CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
    let reserve = |size| cu!(cuMemAddressReserve(_, size, 0, 0, 0));
    fact!("reserve.bad_size"; "zero" => reserve(0), "half_granule" => reserve(MIB));
    let (mut at, mut other) = (0, 0);
    fact!("reserve.alignment_1GiB";
        cu!(cuMemAddressReserve(&mut at, GRANULE, 1 << 30, 0, 0)),
        "aligned" => at.is_multiple_of(1 << 30));
    fact!("reserve.hint_taken";
        cu!(cuMemAddressReserve(&mut other, GRANULE, 0, at, 0)), "elsewhere" => other != at);
    for tib in [1, 32] {
        fact!(format!("reserve.{tib}TiB");
            cu!(cuMemAddressReserve(&mut at, tib * TIB, 0, 0, 0)),
            "free" => cu!(cuMemAddressFree(at, tib * TIB)));
    }
    fact!("reserve.256TiB"; reserve(256 * TIB));
    let create = |size| cu!(cuMemCreate(_, size, &on_device(), 0));
    fact!("create.bad_size"; "zero" => create(0), "half_granule" => create(MIB));
}

fn mapping_and_unmapping(&Bench { a, .. }: &Bench) {
    fact!("map.unaligned_address"; map(range(2) + STEP / 2, 1, handle(1)));
    fact!("map.unaligned_size"; cu!(cuMemMap(range(1), MIB, 0, handle(1), 0)));
    fact!("map.nonzero_offset"; cu!(cuMemMap(range(1), GRANULE, GRANULE, handle(2), 0)));
    fact!("map.first_half_of_handle"; map(range(1), 1, handle(2)));
    fact!("map.more_than_handle"; map(range(2), 2, handle(1)));
    fact!("map.over_mapping"; map(mappings(1, &[1]), 1, handle(1)));
    fact!("map.address_not_multiple_of_handle"; map(range(17) + STEP, 16, handle(16)));

    let three = mappings(3, &[1; 3]);
    let last = three + 2 * STEP;
    fact!("access.new_mapping"; "flags" => flags(three));
    fact!("access.three_mappings";
        allow(three, 3), "flags_of_last" => flags(last), "again" => allow(three, 3));
    fact!("access.half_of_mapping"; allow(mappings(2, &[2]), 1));
    let holed = mappings(2, &[1]);
    fact!("access.mapping_and_hole"; allow(holed, 2), "flags_of_first" => flags(holed));
    let (fives, seams) = (filled(pinned(64), 5), [three + STEP - 32, last - 32]);
    fact!("copy.across_two_handles";
        "memset" => cu!(cuMemsetD8Async(seams[0], 4, 64, a)),
        "to_device" => cu!(cuMemcpyHtoDAsync_v2(seams[0], fives, 64, a)),
        "on_device" => cu!(cuMemcpyDtoDAsync_v2(seams[1], seams[0], 64, a)),
        "correct" => holds(seams[1], 5, a));

    fact!("unmap.three_mappings"; unmap(three, 3), "last_still_mapped" => is_mapped(last));
    for (name, offset) in [("unmap.first_half", 0), ("unmap.second_half", STEP)] {
        let half = mappings(2, &[2]) + offset;
        fact!(name; unmap(half, 1), "still_mapped" => is_mapped(half));
    }
    fact!("unmap.hole"; unmap(range(1), 1));
    fact!("unmap.mapping_and_hole"; unmap(holed, 2), "still_mapped" => is_mapped(holed));
}

fn releasing(bench: &Bench) {
    let (a, memory) = (bench.a, handle(1));
    let at = view(memory);
    write(at, 6, a);
    bench.drain();
    assert_eq!([unmap(at, 1), map(at, 1, memory)], [CUDA_SUCCESS; 2]);
    fact!("remap.same_address";
        "flags" => flags(at), "data_kept" => allow(at, 1) == CUDA_SUCCESS && holds(at, 6, a));
    fact!("release.before_unmap";
        cu!(cuMemRelease(memory)), "data_kept" => holds(at, 6, a), "unmap" => unmap(at, 1));
    fact!("address_free.while_mapped"; cu!(cuMemAddressFree(mappings(1, &[1]), GRANULE)));
    fact!("address_free.half"; cu!(cuMemAddressFree(range(2), GRANULE)));

    let (at, mut memory) = (range(128), handle(128));
    assert_eq!([map(at, 128, memory), allow(at, 128)], [CUDA_SUCCESS; 2]);
    let free = || get!(cuMemGetInfo_v2(_, &mut 0));
    let before = free();
    let returns = |result| {
        assert_eq!(result, CUDA_SUCCESS);
        free() > before + 128 * MIB
    };
    fact!("release.memory_returns";
        "on_release" => returns(cu!(cuMemRelease(memory))), "on_unmap" => returns(unmap(at, 128)));

    bench.while_busy("create.busy", || cu!(cuMemCreate(&mut memory, GRANULE, &on_device(), 0)));
    bench.while_busy("map.busy", || map(at, 1, memory));
    bench.while_busy("access.busy", || allow(at, 1));
    bench.while_busy("unmap.busy", || unmap(at, 1));
    bench.while_busy("release.busy", || cu!(cuMemRelease(memory)));
}

pub fn aliases(sim: &Sim) {
    let bench @ Bench { a, b, .. } = Bench::new(sim);
    let memory = handle(1);
    let (old, new) = (view(memory), range(1));
    bench.hold(a);
    write(old, 1, a);
    fact!("alias.map_with_work_queued";
        map(new, 1, memory),
        "flags" => flags(new),
        "access" => allow(new, 1),
        "waited" => bench.waited());
    let forwards = holds(new, 1, a);
    write(new, 2, a);
    fact!("alias.same_stream"; "old_to_new" => forwards, "new_to_old" => holds(old, 2, a));
    write(old, 3, a);
    order(a, b);
    fact!("alias.other_stream_after_event"; "old_to_new" => holds(new, 3, b));
    fact!("alias.unmap_old"; unmap(old, 1), "data_kept" => holds(new, 3, a));
    let wide = range(64);
    let mapped = (0..64).filter(|slot| map(wide + slot * STEP, 1, memory) == CUDA_SUCCESS).count();
    fact!("alias.64_in_one_range"; "mapped" => mapped, "access" => allow(wide, 64));
}

pub fn pointers(sim: &Sim) {
    use CUpointer_attribute::*;
    let Bench { a, .. } = Bench::new(sim);
    let (block, mapped) = (block(GRANULE), mappings(4, &[1, 1]));
    let (pooled, pageable) = (get!(cuMemAllocAsync(_, GRANULE, a)), [0u8; 4096]);
    assert_eq!(allow(mapped, 2), CUDA_SUCCESS);
    for (name, start) in [
        ("block", block),
        ("two_mappings_in_range_of_four", mapped),
        ("reserved_only", mapped + 3 * STEP),
        ("pool", pooled),
        ("pageable", pageable.as_ptr().addr() as u64),
    ] {
        let ask = |which| {
            let mut value = 0u64;
            (cu!(cuPointerGetAttribute((&raw mut value).cast(), which, start + 512)), value)
        };
        let (mut base, mut size) = (0, 0);
        let (result, sort) = ask(CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
        fact!(format!("pointer.{name}");
            result,
            "memory_type" => sort,
            "has_context" => ask(CU_POINTER_ATTRIBUTE_CONTEXT).1 != 0,
            "range_size" => ask(CU_POINTER_ATTRIBUTE_RANGE_SIZE).1,
            "cuMemGetAddressRange" => cu!(cuMemGetAddressRange_v2(&mut base, &mut size, start + 512)),
            "base" => base == start,
            "size" => size);
    }
    let [mut base, mut interior] = [CUipcMemHandle { reserved: [0; 64] }; 2];
    fact!("ipc.block";
        "base" => cu!(cuIpcGetMemHandle(&mut base, block)),
        "interior" => cu!(cuIpcGetMemHandle(&mut interior, block + 512)),
        "same_handle" => base.reserved == interior.reserved);
    fact!("ipc.mapped"; cu!(cuIpcGetMemHandle(_, mapped)));
    fact!("ipc.pool"; cu!(cuIpcGetMemHandle(_, pooled)));
}

fn filled(host: *mut c_void, byte: u8) -> *mut c_void {
    // SAFETY: every host buffer here has 64 bytes or more.
    unsafe { host.cast::<u8>().write_bytes(byte, 64) };
    host
}

pub fn host_memory(sim: &Sim) {
    let bench @ Bench { a, scratch, .. } = Bench::new(sim);
    let (mut host, block) = (without_provenance_mut(1), pinned(MIB));
    let mut pages = vec![0u8; 9 * MIB];
    let pages = pages.as_mut_ptr().map_addr(|start| start.next_multiple_of(4096));
    let at = |offset| pages.wrapping_add(offset).cast::<c_void>();
    let register = |start, size| cu!(cuMemHostRegister_v2(start, size, 0));
    let unregister = |start| cu!(cuMemHostUnregister(start));

    fact!("pinned.zero"; cu!(cuMemHostAlloc(&mut host, 0, 0)), "null" => host.is_null());
    let mut seen = 0;
    fact!("pinned.device_pointer";
        cu!(cuMemHostGetDevicePointer_v2(&mut seen, block, 0)), "same" => seen == block.addr() as u64);
    fact!("register.untouched_mmap"; register(at(0), MIB));
    fact!("register.again";
        "same" => register(at(0), MIB),
        "overlapping" => register(at(MIB / 2), MIB),
        "adjacent" => register(at(MIB), MIB));
    fact!("register.pinned_block"; register(block, MIB));
    fact!("register.unaligned"; register(at(3 * MIB + 8), 100));
    fact!("copy.across_two_registrations"; cu!(cuMemcpyHtoDAsync_v2(scratch, at(MIB - 32), 64, a)));
    fact!("unregister.interior"; unregister(at(MIB + 4096)));
    fact!("unregister.twice"; unregister(at(0)), unregister(at(0)));

    for (name, source) in [("copy.from_pinned", block), ("copy.from_pageable", at(0))] {
        bench.hold(a);
        ok!(cuMemcpyHtoDAsync_v2(scratch, filled(source, 1), 64, a));
        filled(source, 2);
        fact!(name; "waited" => bench.waited(), "sees_later_write" => holds(scratch, 2, a));
    }
    bench.while_busy("copy.to_pageable", || cu!(cuMemcpyDtoHAsync_v2(at(0), scratch, 64, a)));
    bench.while_busy("pinned.alloc.busy", || cu!(cuMemHostAlloc(&mut host, 8 * MIB, 0)));
    bench.while_busy("pinned.free.busy", || cu!(cuMemFreeHost(host)));
    bench.while_busy("register.busy", || register(at(4 * MIB), 4 * MIB));
    bench.while_busy("unregister.busy", || unregister(at(4 * MIB)));
}
