//! Compaction on a first-fit device.

use std::sync::Arc;

use tensalloc::plan::{Arena, Buffer, Problem, defragment};
use tensalloc::storage::Error;
use tensalloc::{Device, Storage};

use crate::refused;
use crate::support::{GPU, KIB, Mock, filled, peek};

/// Fills `count` KiB with storages on these streams in turn, then frees every other one.
fn checkerboard(mock: &Arc<Mock>, count: usize, streams: &[usize]) -> Vec<Storage> {
    let make = |at: usize| {
        let builder = mock.on(streams[at / 2 % streams.len()]).allocator(mock.clone());
        builder.filled(KIB, (at / 2) as u8).unwrap()
    };
    let all: Vec<_> = (0..count).map(make).collect();
    all.into_iter().skip(1).step_by(2).collect()
}

fn assert_whole(storages: &[Storage]) {
    (0..).zip(storages).for_each(|(byte, storage)| assert_eq!(peek(storage), [byte; KIB]));
}

#[test]
fn the_holes_join_up_however_little_is_spare() {
    for device in [Device::Host, GPU] {
        for spare in [0, 1, 5, 16, 32, 64] {
            let mock = Mock::new(device, (64 + spare) * KIB);
            let mut storages = checkerboard(&mock, 64, &[1]);
            let large = || mock.on(2).allocator(mock.clone()).zeroed((32 + spare) * KIB);
            refused!(large(), Error::OutOfMemory(_));

            mock.calls();
            let done = defragment(mock.clone(), &mut storages).unwrap();
            assert_eq!(mock.calls().contains("wait"), device == Device::Host);
            assert_eq!((done.bytes, done.unmovable, mock.live()), (done.moves * KIB, 0, 32 * KIB));
            assert!(large().is_ok(), "{spare} KiB spare: {done:?}");
            assert_whole(&storages);
        }
    }
}

#[test]
fn most_free_memory_ends_up_in_one_hole_whatever_the_sizes() {
    let [mut free, mut before, mut after] = [0; 3];
    for seed in 0..100 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let sizes: Vec<_> = (0..40).map(|_| 64 * rng.usize(1..=16)).collect();
        let capacity = sizes.iter().sum::<usize>() + KIB + 64 * rng.usize(..200);
        let gpu = Mock::new(GPU, capacity);
        let on = gpu.on(1).allocator(gpu.clone());
        let mut storages: Vec<_> = sizes.iter().map(|&len| on.zeroed(len).unwrap()).collect();
        storages.retain(|_| rng.bool());

        (free, before) = (free + capacity - gpu.live(), before + gpu.largest_hole());
        let done = defragment(gpu.clone(), &mut storages).unwrap();
        assert!(done.moves <= 2 * storages.len());
        after += gpu.largest_hole();
    }
    assert!(before < free / 2 && after > free / 100 * 95, "{before} then {after} of {free}");
}

#[test]
fn a_failure_at_any_step_leaves_every_storage_whole() {
    for spare in [0, 3, 16] {
        for calls in 0.. {
            let gpu = Mock::new(GPU, (16 + spare) * KIB);
            let mut storages = checkerboard(&gpu, 16, &[1, 2]);
            storages[0].record_use(&gpu.streams[3]).unwrap();
            gpu.fail_after(calls);
            let result = defragment(gpu.clone(), &mut storages);
            let fails_at = gpu.state().fails_at.take();
            let reached = fails_at < Some(gpu.state().calls.len());
            assert_whole(&storages);
            assert!(matches!(result, Ok(_) | Err(Error::Backend(_))));

            defragment(gpu.clone(), &mut storages).unwrap();
            assert_whole(&storages);
            assert_eq!(gpu.live(), 8 * KIB);
            drop(storages);
            assert_eq!(gpu.live(), 0);
            if !reached {
                assert!(result.is_ok() && calls > 20);
                break;
            }
        }
    }
}

#[test]
fn a_pack_stays_until_it_has_holes() {
    let gpu = Mock::new(GPU, 64 * KIB);
    let mut storages = checkerboard(&gpu, 32, &[1]);
    defragment(gpu.clone(), &mut storages).unwrap();
    assert_eq!(defragment(gpu.clone(), &mut storages).unwrap().moves, 0);

    storages.truncate(2);
    assert_eq!(defragment(gpu.clone(), &mut storages[..1]).unwrap().unmovable, 1);
    assert_eq!(gpu.live(), 16 * KIB);
    defragment(gpu.clone(), &mut storages).unwrap();
    assert_eq!(gpu.live(), 2 * KIB);
    assert_whole(&storages);
}

#[test]
fn a_storage_keeps_its_stream_alignment_and_right_to_resize() {
    let gpu = Mock::new(GPU, 64 * KIB);
    let on = |stream| gpu.on(stream).allocator(gpu.clone());
    let hole = on(0).zeroed(20 * KIB);
    let made =
        [on(1).filled(3, 1), on(1).align(4096).filled(5, 2), on(2).fixed_size().filled(7, 3)];
    let mut storages = made.map(Result::unwrap);
    let mut view = on(3).filled(KIB, 4).unwrap().view(1..3).unwrap();
    let before = storages.each_ref().map(Storage::as_ptr);
    drop(hole);
    defragment(gpu.clone(), storages.iter_mut().chain([&mut view])).unwrap();

    for ((storage, before), stream) in storages.iter().zip(before).zip([1, 1, 2]) {
        assert!(storage.as_ptr() < before && *storage.stream() == gpu.streams[stream]);
    }
    assert_eq!(storages[1].as_ptr().addr() % 4096, 0);
    storages[0].resize(4).unwrap();
    refused!(storages[2].resize(8), Error::NotResizable);
    assert_eq!(storages.each_ref().map(peek), [vec![1, 1, 1, 0], vec![2; 5], vec![3; 7]]);
    assert_eq!((peek(&view), view.offset()), (vec![4; 2], 0));
}

#[test]
fn what_others_can_reach_stays_where_it_is() {
    let mock = Mock::new(Device::Host, 64 * KIB);
    let problem = Problem::new(vec![Buffer::new(0..1, 64)]).unwrap();
    let (plan, mut arena) = (problem.greedy().unwrap(), Arena::new(mock.clone()));
    let mut storages = checkerboard(&mock, 6, &[0]);
    let _others = (storages[0].clone(), storages[1].downgrade(), storages[2].export());
    storages.extend([
        arena.lease(&problem, &plan).unwrap().zeroed(0).unwrap(),
        Storage::from_owner_mut(vec![0_u8; 8]).unwrap(),
        Storage::builder().allocator(Mock::new(GPU, KIB)).zeroed(8).unwrap(),
        filled(0, 0),
    ]);
    mock.calls();
    let done = defragment(mock.clone(), &mut storages).unwrap();
    assert_eq!((done.moves, done.unmovable, &*mock.calls()), (0, 7, ""));
}
