//! A sampled profile as data: its places, its file, and the merging of processes.

use std::time::Duration;

use tensalloc::profile::sampled::{
    Bytes, Frame, Measure, Memory, Point, SampledProfile, Site, Summary, Timeline, is_pprof, merge,
    read_pprof, write_pprof,
};

fn site(memory: Memory, stack: &[u32], peak: u64) -> Site {
    let mut site = Site::new(memory, stack.into());
    site.usage.peak = peak;
    site
}

fn training() -> SampledProfile {
    let mut profile = SampledProfile::default();
    profile.frames = vec![
        Frame::native("/env/site-packages/torch/lib/libc10.so", "", 0, "c10::alloc_cpu"),
        Frame::python("/env/lib/python3.12/site-packages/torch/nn/linear.py", 125, "forward"),
        Frame::python("/home/me/träin.py", 31, "step"),
        Frame::python("/home/me/träin.py", 50, "<module>"),
        Frame::native("/srv/app", "/rustc/abc/library/alloc/src/vec/mod.rs", 9, "push"),
        Frame::native("/srv/app", "", 0, "<alloc::string::String as core::clone::Clone>::clone"),
        Frame::native("/srv/app", "/src/app/cache.rs", 7, "app::remember"),
    ];
    profile.sites = vec![
        site(Memory::Host, &[0, 1, 2, 3], 300),
        site(Memory::Host, &[0, 2, 3], 300),
        site(Memory::Host, &[4, 5, 6], 500),
        site(Memory::Host, &[0, 1], 20),
        site(Memory::Host, &[], 10),
        site(Memory::Cuda(1), &[0, 3], 7),
    ];
    profile
}

#[test]
fn the_line_that_names_the_global_allocator_is_not_the_users_own() {
    let frame = |function| Frame::native("/srv/app", "/src/app/main.rs", 3, function);
    assert!(frame("__rustc::__rust_alloc").is_library() && frame("__rust_realloc").is_library());
    assert!(!frame("app::main").is_library());
}

#[test]
fn places_are_the_innermost_lines_of_the_users_own() {
    let places = training().places(Memory::Host, Measure::Peak);
    let places: Vec<_> =
        places.iter().map(|it| format!("{} {}", it.usage.peak, it.frame)).collect();
    let expected = [
        "600 /home/me/träin.py:31 in step",
        "500 /src/app/cache.rs:7 in app::remember",
        "20 /env/lib/python3.12/site-packages/torch/nn/linear.py:125 in forward",
        "10 (no stack)",
    ];
    assert_eq!(places, expected);
    assert_eq!(training().places(Memory::Host, Measure::Growth), []);
}

#[test]
fn a_summary_has_readable_units_and_no_control_characters() {
    let sizes = [0, 1023, 1536, 20 << 20, 300 << 30].map(|bytes| Bytes(bytes).to_string());
    assert_eq!(sizes, ["0 B", "1023 B", "1.50 KiB", "20.0 MiB", "300 GiB"]);
    let mut profile = training();
    profile.sites[5].scope = "a\x1b[2J".into();
    let text = Summary(&profile).to_string();
    assert!(text.contains("7 B 100%  /home/me/träin.py:50 in <module> [a\u{fffd}[2J]"), "{text}");
}

#[test]
fn a_file_reads_back_whole_and_a_cut_one_is_refused() {
    let mut profile = training();
    (profile.command, profile.interval, profile.processes) = ("python a.py".into(), 4096, 2);
    (profile.duration, profile.lost) = (Duration::from_millis(1500), 3);
    profile.sites[0].scope = "train/forward".into();
    let usage = &mut profile.sites[0].usage;
    (usage.growth, usage.live, usage.live_blocks, usage.allocated, usage.allocated_blocks) =
        (1, 2, 3, 4, 5);
    let points = vec![Point { time: Duration::from_micros(5), bytes: 9 }];
    profile.timelines.push(Timeline { memory: Memory::Cuda(1), points });
    let mut file = Vec::new();
    write_pprof(&profile, &mut file).unwrap();
    assert!(is_pprof(&file) && !is_pprof(b"v 2 heap\n"));
    assert_eq!(read_pprof(&file[..]).unwrap(), profile);
    (0..file.len()).for_each(|len| assert!(read_pprof(&file[..len]).is_err(), "{len}"));
}

#[test]
fn only_processes_that_ran_together_add_up_to_a_peak() {
    let process = |start, bytes| {
        let mut profile = training();
        profile.sites = vec![site(Memory::Host, &[2], bytes)];
        profile.sites[0].usage.growth = bytes;
        (profile.duration, profile.processes) = (Duration::from_secs(2), 1);
        let points = vec![Point { time: Duration::ZERO, bytes }];
        profile.timelines.push(Timeline { memory: Memory::Host, points });
        (Duration::from_secs(start), profile)
    };
    let whole = merge(&[process(0, 100), process(3, 70), process(4, 60)]);
    let total = whole.total(Memory::Host);
    assert_eq!((total.peak, total.growth, whole.sites.len(), whole.processes), (130, 130, 1, 3));
    let mut levels: Vec<_> = whole.timelines[0].points.iter().map(|point| point.bytes).collect();
    levels.dedup();
    assert_eq!(levels, [100, 0, 70, 130, 60]);

    // Another program's leak is listed though it had ended by then.
    let mut earlier = process(0, 5);
    earlier.1.sites[0].stack = vec![6];
    earlier.1.sites[0].usage.live = 50;
    let whole = merge(&[earlier, process(3, 70)]);
    assert_eq!(whole.places(Memory::Host, Measure::Growth).len(), 2);
    assert!(Summary(&whole).to_string().contains("50 B at the end"));
}

#[test]
fn the_largest_figures_that_a_file_can_state_saturate_when_merged() {
    let mut profile = training();
    (profile.processes, profile.lost) = (u32::MAX, u64::MAX);
    let points = vec![Point { time: Duration::ZERO, bytes: u64::MAX }];
    profile.timelines.push(Timeline { memory: Memory::Host, points });
    let whole = merge(&[(Duration::ZERO, profile.clone()), (Duration::ZERO, profile)]);
    assert_eq!((whole.processes, whole.lost), (u32::MAX, u64::MAX));
    assert_eq!(whole.timelines[0].points[0].bytes, u64::MAX);
}
