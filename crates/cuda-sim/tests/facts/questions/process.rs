//! Contexts, and the places from which the driver may not be called.

use std::ptr::null_mut;
use std::sync::OnceLock;

use super::bench::{Answer, Bench};
use crate::support::*;

pub fn contexts(sim: &Sim) {
    let current = || get!(cuCtxGetCurrent(_));
    fact!("init.before";
        "cuDriverGetVersion" => cu!(cuDriverGetVersion(_)),
        "cuDeviceGet" => cu!(cuDeviceGet(_, 0)),
        "cuMemAlloc" => cu!(cuMemAlloc_v2(_, 1)));
    fact!("init.twice"; cu!(cuInit(0)), cu!(cuInit(0)));
    let count = get!(cuDeviceGetCount(_));
    fact!("init.bad_ordinal";
        "cuDeviceGet" => cu!(cuDeviceGet(_, count)),
        "cuDevicePrimaryCtxRetain" => cu!(cuDevicePrimaryCtxRetain(_, count)));
    let mut first = null_mut();
    fact!("context.retain";
        cu!(cuDevicePrimaryCtxRetain(&mut first, 0)), "made_current" => !current().is_null());
    fact!("context.none";
        "cuMemAlloc" => cu!(cuMemAlloc_v2(_, 1)),
        "cuStreamCreate" => cu!(cuStreamCreate(_, 0)),
        "cuEventCreate" => cu!(cuEventCreate(_, 0)),
        "cuCtxPopCurrent" => cu!(cuCtxPopCurrent_v2(_)));
    fact!("context.none.vmm";
        "reserve" => cu!(cuMemAddressReserve(_, GRANULE, 0, 0, 0)),
        "create" => cu!(cuMemCreate(_, GRANULE, &on_device(), 0)));

    let Bench { context, a, scratch, .. } = Bench::new(sim);
    fact!("context.retain_again"; "same" => first == context);
    let event = event();
    elsewhere(|| {
        fact!("context.new_thread"; cu!(cuCtxGetCurrent(_)), "null" => current().is_null());
        fact!("context.none.given_handles";
            "cuEventRecord" => cu!(cuEventRecord(event, a)),
            "cuEventSynchronize" => cu!(cuEventSynchronize(event)),
            "cuEventQuery" => cu!(cuEventQuery(event)),
            "cuMemAllocAsync" => cu!(cuMemAllocAsync(_, 1, a)),
            "cuMemFree" => cu!(cuMemFree_v2(scratch)));
    });
    ok!(cuCtxCreate_v2(_, 0, 0));
    let foreign = mark(blocking_stream());
    fact!("context.pop"; cu!(cuCtxPopCurrent_v2(_)), "restores" => current() == context);
    fact!("context.event_of_another";
        "wait" => cu!(cuStreamWaitEvent(a, foreign, 0)),
        "record" => cu!(cuEventRecord(foreign, a)));
}

pub fn fork(sim: &Sim) {
    let Bench { a, scratch, .. } = Bench::new(sim);
    forked(|| {
        fact!("fork.child";
            "cuCtxGetCurrent" => cu!(cuCtxGetCurrent(_)),
            "cuMemAlloc" => cu!(cuMemAlloc_v2(_, 1)),
            "cuInit" => cu!(cuInit(0)));
    });
    fact!("fork.parent"; cu!(cuMemsetD8Async(scratch, 8, MIB, a)), "works" => holds(scratch, 8, a));
}

pub fn host_functions(sim: &Sim) {
    let (Bench { a, b, .. }, event) = (Bench::new(sim), event());
    call_back(a, move || {
        fact!("host_function.context"; "cuCtxGetCurrent" => cu!(cuCtxGetCurrent(_)));
        fact!("host_function.events";
            "cuEventQuery" => cu!(cuEventQuery(event)),
            "cuEventRecord" => cu!(cuEventRecord(event, b)));
        fact!("host_function.memory";
            "cuMemAlloc" => cu!(cuMemAlloc_v2(_, 1)),
            "cuMemCreate" => cu!(cuMemCreate(_, GRANULE, &on_device(), 0)));
    });
    ok!(cuStreamSynchronize(a));
}

pub fn exit(sim: &Sim) {
    const STAGES: [&str; 3] =
        ["atexit_registered_before_init", "atexit_registered_after_init", "destructor"];
    static BLOCKS: OnceLock<[u64; 3]> = OnceLock::new();

    extern "C" fn free<const STAGE: usize>() {
        if let Some(blocks) = BLOCKS.get() {
            fact!(format!("exit.{}", STAGES[STAGE]);
                "cuCtxGetCurrent" => cu!(cuCtxGetCurrent(_)),
                "cuMemFree" => cu!(cuMemFree_v2(blocks[STAGE])));
        }
    }
    #[used]
    #[unsafe(link_section = ".fini_array")]
    static DESTRUCTOR: extern "C" fn() = free::<2>;

    // SAFETY: the handlers use only statics.
    unsafe {
        libc::atexit(free::<0>);
        Bench::new(sim);
        libc::atexit(free::<1>);
    }
    BLOCKS.get_or_init(|| STAGES.map(|_| block(MIB)));
}
