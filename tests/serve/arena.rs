//! Growing, sharing, and the buffers of a plan.

use tensalloc::Storage;
use tensalloc::plan::{Buffer, LeaseError, Plan, Problem};
use tensalloc::storage::Error;

use crate::refused;
use crate::support::{KIB, filled, host_arena, peek, planned};

fn solved(buffers: &[Buffer]) -> (Problem, Plan) {
    let problem = Problem::new(buffers.to_vec()).unwrap();
    let plan = problem.greedy().unwrap();
    (problem, plan)
}

fn one(size: usize) -> (Problem, Plan) {
    solved(&[Buffer::new(0..1, size as u64)])
}

#[test]
fn it_grows_only_and_frees_the_old_block_first() {
    let (mock, mut arena) = host_arena(8 * KIB);
    for (size, capacity, calls) in
        [(0, 0, ""), (5, 5, "allocate"), (2, 5, ""), (8, 8, "free allocate"), (5, 8, "")]
    {
        let (problem, plan) = one(size * KIB);
        let lease = arena.lease(&problem, &plan).unwrap();
        assert_eq!(mock.calls(), calls);
        assert_eq!(peek(&lease.zeroed(0).unwrap()), vec![0; size * KIB]);
        assert_eq!((arena.capacity(), mock.live()), (capacity * KIB, capacity * KIB));
        mock.calls();
    }
}

#[test]
fn a_reserved_block_serves_leases_and_replays_in_turn() {
    let (mock, mut arena) = host_arena(64 * KIB);
    let step = |_: &_| filled(8 * KIB, 1).as_ptr();
    let (replay, (problem, plan)) = (planned(&arena, step), one(4 * KIB));
    arena.reserve(8 * KIB, 64).unwrap();
    mock.calls();
    for _ in 0..2 {
        let address = arena.replay(&replay, step).unwrap();
        let leased = arena.lease(&problem, &plan).unwrap().zeroed(0).unwrap();
        assert_eq!((leased.as_ptr(), peek(&leased)), (address, vec![0; 4 * KIB]));
    }
    assert_eq!(mock.calls(), "fill fill fill fill");
}

#[test]
fn a_failure_to_grow_keeps_the_capacity() {
    let (mock, mut arena) = host_arena(8 * KIB);
    refused!(arena.reserve(9 * KIB, 64), Error::OutOfMemory(_));
    arena.reserve(4 * KIB, 64).unwrap();
    refused!(arena.reserve(9 * KIB, 64), Error::OutOfMemory(_));
    refused!(arena.reserve(usize::MAX, 64), Error::InvalidLayout { .. });
    refused!(arena.reserve(1, 3), Error::InvalidLayout { .. });
    assert_eq!((arena.capacity(), mock.live()), (4 * KIB, 4 * KIB));
}

#[test]
fn a_storage_that_outlives_its_lease_keeps_its_bytes() {
    let (mock, mut arena) = host_arena(16 * KIB);
    let (small, large) = (one(KIB), one(4 * KIB));
    let mut kept = arena.lease(&small.0, &small.1).unwrap().zeroed(0).unwrap();
    kept.fill(7).unwrap();
    refused!(arena.lease(&small.0, &small.1).unwrap().zeroed(0), LeaseError::Occupied(0));

    arena.lease(&large.0, &large.1).unwrap().zeroed(0).unwrap();
    drop(arena);
    assert_eq!((peek(&kept), mock.live()), (vec![7; KIB], KIB));

    // A copy is the allocator's own, and does not keep the arena's block.
    let mut copy = kept.clone();
    copy.make_mut::<u8>().unwrap()[0] = 8;
    drop(kept);
    assert_eq!((&peek(&copy)[..2], mock.live()), (&[8, 7][..], KIB));
    drop(copy);
    assert_eq!(mock.live(), 0);
}

#[test]
fn buffers_lie_where_the_plan_says_whatever_their_alignment() {
    let buffer = |size| Buffer::new(0..1, size);
    let buffers = [buffer(3), buffer(5).padded(2), buffer(0), buffer(70).aligned(4096), buffer(9)];
    let problem = Problem::new(buffers.to_vec()).unwrap();
    let plan = problem.check(vec![0, 3, 0, 4096, 10]).unwrap();
    let (mock, mut arena) = host_arena(16 * KIB);
    let _in_the_way = Storage::builder().allocator(mock).zeroed(1).unwrap();
    let lease = arena.lease(&problem, &plan).unwrap();

    let mut storages: Vec<_> = (0..5).map(|index| lease.zeroed(index).unwrap()).collect();
    (0..).zip(&mut storages).for_each(|(byte, storage)| storage.fill(byte).unwrap());
    let base = storages[0].as_ptr().addr();
    assert_eq!(base % 4096, 0);
    for (index, storage) in storages.iter_mut().enumerate() {
        assert_eq!(peek(storage), vec![index as u8; buffers[index].size as usize]);
        assert!(
            storage.is_empty() || storage.as_ptr().addr() - base == plan.offsets()[index] as usize
        );
        refused!(storage.resize(1), Error::NotResizable);
    }
    refused!(lease.zeroed(5), LeaseError::NoSuchBuffer { index: 5, buffers: 5 });
}

#[test]
fn another_problems_plan_is_refused_or_kept_from_aliasing() {
    let (_, mut arena) = host_arena(16 * KIB);
    let in_turn = solved(&[Buffer::new(0..1, 64), Buffer::new(1..2, 64)]);
    let together = solved(&[Buffer::new(0..1, 64), Buffer::new(0..1, 64)]);
    refused!(arena.lease(&in_turn.0, &one(64).1), LeaseError::WrongPlan);
    refused!(arena.lease(&one(65).0, &one(64).1), LeaseError::WrongPlan);

    let lease = arena.lease(&together.0, &in_turn.1).unwrap();
    let _first = lease.zeroed(0).unwrap();
    refused!(lease.zeroed(1), LeaseError::Occupied(1));
}

#[test]
fn an_overwrite_keeps_its_part_and_frees_the_rest() {
    let buffers =
        [Buffer::new(0..1, 192), Buffer::new(1..2, 64).overwriting(0, 128), Buffer::new(1..2, 128)];
    let problem = Problem::new(buffers.to_vec()).unwrap();
    let plan = problem.check(vec![0, 128, 0]).unwrap();
    let (_, mut arena) = host_arena(KIB);
    let lease = arena.lease(&problem, &plan).unwrap();
    let mut storage = lease.zeroed(0).unwrap();
    storage.as_mut_slice::<u8>().unwrap()[128..].fill(5);

    let weak = storage.downgrade();
    refused!(lease.overwrite(&mut storage, 1), LeaseError::Storage(Error::NotUnique { .. }));
    drop(weak);
    refused!(lease.overwrite(&mut filled(192, 0), 1), LeaseError::NotInside(1));
    refused!(lease.zeroed(2), LeaseError::Occupied(2));

    lease.overwrite(&mut storage, 1).unwrap();
    refused!(lease.overwrite(&mut storage, 0), LeaseError::NotInside(0));
    refused!(lease.zeroed(1), LeaseError::Occupied(1));
    lease.zeroed(2).unwrap().fill(6).unwrap();
    assert_eq!(peek(&storage), [5; 64]);
    drop(storage);
    lease.zeroed(0).unwrap();
}
