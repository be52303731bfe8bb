//! Real threads on one heap, while system calls fail at random.

use std::alloc::Layout;
use std::sync::Mutex;
use std::thread;

use fastrand::Rng;
use tensalloc::internal::heap::{Heap, Kernel, Os, PAGE};

use crate::model::caller::{Block, Caller};
use crate::model::fake::{Counts, FakeOs, KIB, MIB, Machine, name_thread};
use crate::support::check;

const THREADS: u64 = 4;
const CALLS: usize = 1500;

fn size(rng: &mut Rng) -> usize {
    let most = [64, KIB, 16 * KIB, 16 * KIB, 512 * KIB, 6 * MIB, 24 * MIB][rng.usize(..7)];
    rng.usize(1..=most)
}

/// Makes random calls. Blocks pass between the threads through `shared`.
fn work(heap: &Heap<FakeOs>, shared: &Mutex<Vec<Block>>, mut rng: Rng) {
    let mut caller = Caller::cached(heap);
    for _ in 0..CALLS {
        let taken = {
            let mut shared = shared.lock().unwrap();
            let index = rng.usize(..200);
            (index < shared.len()).then(|| shared.swap_remove(index))
        };
        let mut made = Vec::new();
        match taken {
            Some(mut block) if rng.u8(..4) == 0 => {
                caller.realloc(&mut block, size(&mut rng));
                made.push(block);
            }
            Some(block) => caller.free(block),
            None => {
                let layout = Layout::from_size_align(size(&mut rng), 1 << rng.u8(..14)).unwrap();
                let count = if layout.size() < 16 * KIB { rng.usize(1..12) } else { 1 };
                made.extend((0..count).filter_map(|_| caller.alloc(layout, rng.bool())));
                made.drain(made.len().min(1)..).for_each(|block| caller.free(block));
            }
        }
        shared.lock().unwrap().extend(made);
        match rng.u8(..) {
            0 => _ = heap.trim(caller.local),
            1 | 2 => heap.decay(),
            3 => heap.set_limit(caller.local, (rng.u8(..4) == 0).then(|| rng.usize(..400 * MIB))),
            4 => {
                // SAFETY: it is replaced at once.
                unsafe { caller.exit() };
                caller = if rng.bool() { Caller::cached(heap) } else { Caller::uncached(heap) };
            }
            _ => {}
        }
    }
    // SAFETY: it is not used again.
    unsafe { caller.exit() };
}

#[test]
fn threads_leave_a_whole_heap_when_system_calls_fail_at_random() {
    let mut counts = Vec::new();
    for seed in 0..12 {
        let (failures, written) = ([0, 2, 16][seed % 3], [8, 8, 4, 0][seed / 3]);
        let machine = Machine { failures, written, threaded: true, ..Machine::default() };
        let page_size = if seed % 4 == 3 { 64 * KIB } else { PAGE };
        let heap = Heap::new(FakeOs::new(seed as u64, page_size, machine));
        let (shared, mut rng) = (Mutex::default(), Rng::with_seed(seed as u64));
        thread::scope(|scope| {
            for name in 1..=THREADS {
                let (heap, shared, rng) = (&heap, &shared, rng.fork());
                scope.spawn(move || {
                    name_thread(name);
                    work(heap, shared, rng);
                });
            }
        });
        let live = shared.into_inner().unwrap();
        check(&heap, &live);

        heap.os().state().machine.failures = 0;
        Caller::uncached(&heap).free_all(live);
        // A thread that was being robbed as it exited leaves the tops of its bins to the next.
        let heirs = [(); THREADS as usize].map(|()| Caller::cached(&heap));
        // SAFETY: they are not used again.
        heirs.into_iter().for_each(|heir| unsafe { heir.exit() });
        heap.trim(None);
        assert_eq!(heap.usage().resident, 0);
        check(&heap, &[]);
        counts.push(heap.os().counts());
    }
    let saw = |event: fn(&Counts) -> usize| counts.iter().any(|counts| event(counts) > 0);
    assert!(saw(|it| it.moves) && saw(|it| it.losses), "{counts:?}");
    assert!(saw(|it| it.absent) && saw(|it| it.proofs), "{counts:?}");
    assert!(saw(|it| it.fences) || !Kernel.fence_all_threads(), "{counts:?}");
}
