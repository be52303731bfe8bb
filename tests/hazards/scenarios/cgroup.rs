//! A cgroup's memory limit, played by files on a file system of this process's own. It takes root.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::ptr;

use crate::support::block::Block;
use crate::support::chain::Chain;
use crate::support::runner::{Scenario, scenario};
use crate::support::{KIB, MIB, assert_under, measure, process};

const LIMIT: usize = 512 * MIB;
const PHASE: usize = 400 * MIB;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(mmap_after_one_block = || mmap_after(PHASE, Block::written))
        .holds(LIMIT)
        .linux_only(),
    scenario!(mmap_after_tensors = || mmap_after(MIB, Block::written)).holds(LIMIT).linux_only(),
    scenario!(mmap_after_small_blocks = || mmap_after(MIB, |len| Chain::fill(len, 256)))
        .holds(LIMIT)
        .linux_only(),
    scenario!(loop_inside_the_margin_stays_warm).holds(LIMIT).linux_only(),
];

/// The file that says how much the group uses.
struct Usage(File);

impl Usage {
    fn mount() -> Option<Self> {
        let mount = |kind: &std::ffi::CStr, at: &std::ffi::CStr, flags| {
            // SAFETY: the strings are terminated.
            unsafe {
                libc::mount(kind.as_ptr(), at.as_ptr(), kind.as_ptr(), flags, ptr::null()) == 0
            }
        };
        // SAFETY: the call takes an integer.
        let is_private = unsafe { libc::unshare(libc::CLONE_NEWNS) } == 0
            && mount(c"", c"/", libc::MS_REC | libc::MS_PRIVATE);
        if !(is_private && mount(c"tmpfs", c"/sys/fs/cgroup", 0)) {
            eprintln!("left out: the scenario needs to mount a file system");
            return None;
        }
        fs::write("/sys/fs/cgroup/memory.max", format!("{LIMIT}\n")).unwrap();
        let usage = Self(File::create("/sys/fs/cgroup/memory.current").unwrap());
        usage.update();
        Some(usage)
    }

    /// Plays the kernel's part, with no call to the heap.
    fn update(&self) {
        let mut line = [0; 13];
        writeln!(&mut line[..], "{:012}", measure::resident()).unwrap();
        self.0.write_all_at(&line, 0).unwrap();
    }
}

/// Fills most of the limit with pieces of `size`, frees them, and then maps as much.
fn mmap_after<T>(size: usize, piece: fn(usize) -> T) {
    let Some(usage) = Usage::mount() else { return };
    let pieces = (0..PHASE / size).map(|_| piece(size)).inspect(|_| usage.update());
    for piece in pieces.collect::<Vec<_>>() {
        drop(piece);
        usage.update();
    }
    process::map_and_fill(PHASE, || usage.update());
    assert_under("peak", measure::peak(), LIMIT);
}

fn loop_inside_the_margin_stays_warm() {
    let Some(usage) = Usage::mount() else { return };
    let _weights = Block::written(PHASE);
    let step = || {
        drop([100 * KIB, 2 * MIB, 12 * MIB].map(Block::written));
        usage.update();
    };
    (0..10).for_each(|_| step());
    let before = measure::faults();
    (0..2000).for_each(|_| step());
    let faults = measure::faults() - before;
    assert!(faults < 1000, "{faults} faults in 2,000 steps");
}
