//! The real back end keeps the promises of `Os`. The models take those on trust, from their fake.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use syscalls::Sysno;
use tensalloc::internal::heap::{Backing, Extent, Kernel, Os, PAGE, Presence, pointer};

use crate::support::kernel::{self, Call};
use crate::support::process::{self, Fork};
use crate::support::runner::{Scenario, scenario};
use crate::support::{MIB, measure, seccomp};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(a_mapping_is_aligned_and_leaves_nothing_else_mapped),
    scenario!(addresses_that_are_taken_are_left_alone).linux_only(),
    scenario!(a_move_leaves_the_pages_around_it_as_they_were).linux_only(),
    scenario!(a_scan_tells_written_pages_or_says_that_it_cannot).linux_only(),
    scenario!(a_thread_has_exited_only_once_it_is_gone).linux_only(),
    scenario!(a_fence_that_the_kernel_refuses_is_reported).linux_only(),
];

fn mapped(len: usize) -> Extent {
    Extent { addr: Kernel.map(len, MIB).unwrap(), len }
}

fn nth_mib(extent: Extent, nth: usize) -> Extent {
    Extent { addr: extent.addr + nth * MIB, len: MIB }
}

fn fill(extent: Extent, byte: u8) {
    // SAFETY: each scenario fills only what it has mapped.
    unsafe { pointer(extent.addr).write_bytes(byte, extent.len) };
}

fn holds(extent: Extent, byte: u8) -> bool {
    // SAFETY: as in `fill`.
    unsafe { std::slice::from_raw_parts(pointer(extent.addr), extent.len) }
        .iter()
        .all(|&it| it == byte)
}

fn unmap(extent: Extent) {
    // SAFETY: as in `fill`.
    unsafe { Kernel.unmap(extent) };
}

fn a_mapping_is_aligned_and_leaves_nothing_else_mapped() {
    /// The numbers of the `mmap` calls that fail are above the first and up to the second.
    static REFUSED: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
    kernel::sabotage(|call| {
        let refused = REFUSED[0].load(Relaxed) + 1..=REFUSED[1].load(Relaxed);
        (call == Call::Map && refused.contains(&kernel::count(call))).then_some(libc::ENOMEM)
    });
    measure::addresses();
    // The first call finds out where mappings go. With all four chosen places refused after it, the
    // mapping is cut from a larger one.
    for (refusals, align) in
        (0..=4).flat_map(|refusals| [(refusals, 2 * MIB), (refusals, 64 * MIB)])
    {
        let (before, first) = (measure::addresses(), kernel::count(Call::Map) + 1);
        REFUSED[0].store(first, Relaxed);
        REFUSED[1].store(first + refusals, Relaxed);
        let extent = Extent { addr: Kernel.map(3 * MIB, align).unwrap(), len: 3 * MIB };
        REFUSED[1].store(0, Relaxed);
        assert_eq!((extent.addr % align, measure::addresses()), (0, before + extent.len));
        assert!(holds(extent, 0));
        unmap(extent);
        assert_eq!(measure::addresses(), before);
    }
}

fn addresses_that_are_taken_are_left_alone() {
    let extent = mapped(3 * MIB);
    let hole = nth_mib(extent, 1);
    fill(extent, 7);
    assert!(Kernel.is_mapped(extent));
    unmap(hole);
    assert!(!Kernel.is_mapped(extent));

    measure::addresses();
    let before = measure::addresses();
    assert!(!Kernel.map_at(Extent { len: 2 * MIB, ..hole }));
    assert_eq!(measure::addresses(), before);
    assert!(Kernel.map_at(hole));
    assert!(holds(nth_mib(extent, 0), 7) && holds(hole, 0) && holds(nth_mib(extent, 2), 7));
}

/// To learn whether the source is one mapping, the back end grows it by a page into the hole.
fn a_move_leaves_the_pages_around_it_as_they_were() {
    let extent = mapped(4 * MIB);
    let [before, from, hole, to] = [0, 1, 2, 3].map(|nth| nth_mib(extent, nth));
    fill(before, 1);
    fill(from, 2);
    unmap(hole);
    // SAFETY: both are this scenario's.
    unsafe { Kernel.move_pages(from, to.addr) }.unwrap();
    assert!(holds(before, 1) && holds(from, 0) && holds(to, 2));
    assert!(Kernel.map_at(hole));
}

fn a_scan_tells_written_pages_or_says_that_it_cannot() {
    let extent = mapped(2 * MIB);
    Kernel.advise(extent, Backing::Small);
    let mut right = 0;
    fill(nth_mib(extent, 1), 1);
    assert!(Kernel.scan(extent, |addr, presence| {
        let expected = if addr < extent.addr + MIB { Presence::Absent } else { Presence::Own };
        right += usize::from(presence == expected);
    }));
    assert_eq!(right, extent.len / PAGE);
    kernel::sabotage(|call| (call == Call::Open).then_some(libc::EMFILE));
    assert!(!Kernel.scan(extent, |_, _| {}));
}

/// The cache of a thread that has exited is given to another.
fn a_thread_has_exited_only_once_it_is_gone() {
    let main = Kernel.current_thread();
    let other = thread::spawn(move || {
        assert!(!Kernel.has_exited(main) && !Kernel.has_exited(Kernel.current_thread()));
        Kernel.current_thread()
    });
    let other = other.join().unwrap();
    assert_ne!(other, main);
    assert!(process::idle_until(10, || Kernel.has_exited(other)));
    // The child's one thread goes on with what its parent had.
    Fork::run(|| u8::from(Kernel.has_exited(main))).join();
}

/// A thief that believed in such a fence would empty bins that their thread is using.
fn a_fence_that_the_kernel_refuses_is_reported() {
    Fork::run(|| u8::from(!Kernel.fence_all_threads())).join();
    seccomp::refuse_command(Sysno::membarrier, libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    assert!(!Kernel.fence_all_threads());
}
