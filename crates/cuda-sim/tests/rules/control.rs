//! Schedules, injected failures, counts and the environment.

use std::collections::BTreeSet;
use std::process::Command;

use crate::*;

#[test]
fn the_seed_alone_decides_the_order_of_streams() {
    let last_writer = |seed| {
        let (sim, a, b) = machine(Config { seed, ..Config::default() });
        let block = block(64);
        (1..).zip([a, b, stream()]).for_each(|(byte, stream)| write(block, byte, stream));
        sim.complete();
        assert_eq!(kinds(&sim), [Kind::Race]);
        sim.peek(block, 1)[0]
    };
    let winners: Vec<u8> = (0..40).map(last_writer).collect();
    assert_eq!(winners, (0..40).map(last_writer).collect::<Vec<_>>());
    assert_eq!(BTreeSet::from_iter(winners), [1, 2, 3].into());
}

#[test]
fn lagging_work_completes_after_its_ticks_at_a_step_or_when_the_host_waits() {
    let (sim, a, b) = machine(Config { schedule: Schedule::Lag(64), ..Config::default() });
    let queue = |stream| {
        write(block(64), 1, stream);
        mark(stream)
    };
    let done = |events: [CUevent; 2]| events.map(|it| cu!(cuEventQuery(it)) == CUDA_SUCCESS);

    let first = queue(a);
    sim.tick();
    let events = [first, queue(a)];
    for tick in 1..=65 {
        assert_eq!(done(events), [tick >= 64, tick >= 65]);
        sim.tick();
    }
    let events = [queue(a), queue(b)];
    ok!(cuStreamSynchronize(a));
    assert_eq!(done(events), [true, false]);
    sim.complete();
    assert_eq!(done(events), [true, true]);
}

#[test]
fn manual_work_runs_when_told_and_a_hold_stops_it() {
    let (sim, a, b) = machine(manual());
    let [first, second] = [block(64), block(64)];
    let bytes = || [first, second].map(|block| sim.peek(block, 1)[0]);
    sim.hold(b);
    for byte in 1..=3 {
        write(first, byte, a);
        write(second, byte, b);
    }
    sim.advance(2);
    assert_eq!((bytes(), sim.stats().pending), ([2, 0xcd], 4));
    sim.complete_stream(a);
    assert_eq!(bytes(), [3, 0xcd]);
    sim.release(b);
    sim.advance(1);
    assert_eq!(bytes(), [3, 1]);
}

#[test]
fn each_step_of_growth_can_fail_with_no_effect() {
    for failing in 1..=4 {
        let (sim, ..) = machine(manual());
        sim.fail(Failure::of("cuMem*").nth(failing));
        let (mut at, mut memory) = (0, 0);
        for step in 1..=4 {
            let mut call = || match step {
                1 => cu!(cuMemAddressReserve(&mut at, GRANULE, 0, 0, 0)),
                2 => cu!(cuMemCreate(&mut memory, GRANULE, &on_device(), 0)),
                3 => map(at, 1, memory),
                _ => allow(at, 1),
            };
            if step == failing {
                assert_eq!(call(), CUDA_ERROR_OUT_OF_MEMORY);
            }
            assert_eq!(call(), CUDA_SUCCESS);
        }
        let stats = sim.stats();
        assert_eq!([stats.injected, stats.reservations, stats.handles, stats.mappings], [1; 4]);
    }
}

#[test]
fn a_failure_picks_its_calls() {
    let (sim, a, _) = machine(manual());
    // This call takes no lock while nothing is to fail.
    let failed = |failure, calls| {
        sim.stop_failing();
        sim.fail(failure);
        (0..calls).map(|_| cu!(cuStreamGetId(a, &mut 0)) as u32).collect::<Vec<_>>()
    };
    assert_eq!(failed(Failure::any().nth(2), 3), [0, 999, 0]);
    assert_eq!(failed(Failure::of("cuInit, cuStream*").nth(2).onwards().error(4), 3), [0, 4, 4]);
    assert_eq!(failed(Failure::any().except("cuStreamGetId"), 1), [0]);
    let some = failed(Failure::any().rate(0.25), 1000).iter().filter(|&&code| code != 0).count();
    assert!((200..300).contains(&some), "{some}");
}

#[test]
#[should_panic = "not a simulated call"]
fn a_misspelt_call_is_refused() {
    Sim::new(manual()).calls("cuMemMapp");
}

#[test]
fn memory_calls_are_counted_at_the_cards_prices() {
    let (sim, a, _) = machine(manual());
    let (at, before) = (range(16), sim.stats());
    let memory = handle(16);
    map(at, 16, memory);
    allow(at, 16);
    assert!(holds(at, 0xcd, a));
    unmap(at, 16);
    ok!(cuMemRelease(memory));
    let after = sim.stats();
    assert_eq!([after.calls - before.calls, after.memory_calls - before.memory_calls], [7, 5]);
    assert_eq!(after.memory_nanos - before.memory_nanos, 11_900 + 900 + 30_800 + 21_000 + 25_500);
    assert_eq!([sim.calls("cuMemMap,cuMemUn*"), sim.call_counts()["cuStreamCreate"]], [2, 2]);
}

#[test]
fn a_device_can_lack_features_and_lose_memory() {
    use CUdevice_attribute::*;
    let (sim, a, _) = machine(Config { vmm: false, pools: false, ..manual() });
    let features = [
        CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
        CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
    ];
    assert_eq!(features.map(|which| get!(cuDeviceGetAttribute(_, which, 0))), [0, 0]);
    assert_eq!(cu!(cuMemCreate(_, GRANULE, &on_device(), 0)), CUDA_ERROR_NOT_SUPPORTED);
    assert_eq!(cu!(cuMemAllocAsync(_, 1, a)), CUDA_ERROR_NOT_SUPPORTED);
    block(GRANULE);
    sim.set_capacity(0, 0);
    assert_eq!(cu!(cuMemAlloc_v2(_, 1)), CUDA_ERROR_OUT_OF_MEMORY);
}

#[test]
#[ignore = "the program that the next test runs"]
fn unaware_program() {
    let context =
        cudarc::driver::CudaContext::new(0).inspect_err(|error| println!("{:?}", error.0));
    let context = context.unwrap();
    println!("free={}", context.mem_get_info().unwrap().0);
    let (a, b, block) = (stream(), stream(), block(64));
    write(block, 1, a);
    order(a, b);
    write(block, 2, b);
}

#[test]
fn the_environment_sets_up_a_program_that_knows_nothing_of_it() {
    let links = cuda_sim::link_dir();
    let run = |config, failures, succeeds, says| {
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["--ignored", "--nocapture", "unaware_program"])
            .env("LD_LIBRARY_PATH", links.path())
            .envs([("CUDA_SIM", config), ("CUDA_SIM_FAIL", failures)])
            .current_dir(links.path())
            .output()
            .unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success() == succeeds && text.contains(says), "{text}");
    };
    run("capacity=4096 fatal=1", "", true, "free=4096");
    run("fatal=1", "calls=cuMemMap; calls=cuStreamWaitEvent error=0", false, "cuda-sim: Race");
    run("devices=0", "", false, "CUDA_ERROR_NO_DEVICE");
    run("devices=17", "", false, "bad setting `devices=17` in CUDA_SIM,");
    run("", "error=12345", false, "bad setting `error=12345` in CUDA_SIM_FAIL");
}
