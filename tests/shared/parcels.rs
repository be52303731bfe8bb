//! Storages that travel as plain numbers, as those of Python's queues do.

use std::os::fd::OwnedFd;

use rustix::process::Resource;
use tensalloc::Storage;
use tensalloc::internal::shared::{
    Keeper, Parcel, Place, open_segment, recall_parcels, unclaimed_parcels,
};
use tensalloc::shared::{Error, Pool, Refusal};

use crate::support::*;

const LEN: usize = 1 << 20;

fn place(storage: &Storage) -> Place {
    Place::at(storage.as_ptr().addr(), storage.len()).unwrap()
}

fn claim(parcel: Parcel) -> Result<Storage, Error> {
    parcel.claim(None, &Keeper::default()).map(Option::unwrap)
}

fn descriptor(parcel: Parcel) -> Option<OwnedFd> {
    Some(open_segment(parcel.segment)?.try_clone().unwrap().into())
}

/// A parcel of a storage of `mark`s that is otherwise let go, and where that storage is.
fn sent(pool: &Pool, mark: u8) -> (Parcel, *mut u8) {
    let storage = marked(pool, LEN, mark);
    (place(&storage).send().unwrap(), storage.as_ptr())
}

fn assert_holds_until_claimed(pool: &Pool, (parcel, address): (Parcel, *mut u8)) {
    assert!(!is_reused(pool, address, LEN) && unclaimed_parcels());
    let [first, second] = [(); 2].map(|()| claim(parcel).unwrap());
    assert!(is_all(&first, 1) && second.as_ptr() == address && !unclaimed_parcels());
}

#[test]
fn a_parcel_holds_its_bytes_until_it_is_claimed_and_never_leads_to_later_ones() {
    let _scratch = Scratch::new();
    let pool = Pool::anonymous();
    let (parcel, address) = sent(&pool, 1);
    assert_holds_until_claimed(&pool, (parcel, address));
    let later = marked(&pool, LEN, 2);
    assert_eq!(later.as_ptr(), address);
    assert_error!(claim(parcel), Error::Refused(Refusal::Released));
    drop((later, pool));
    assert_eq!(held(), Held::default());
}

#[test]
fn so_does_one_whose_sender_can_open_no_ledger() {
    let _scratch = Scratch::new();
    Child::fork(|| {
        let pool = Pool::anonymous();
        let storage = marked(&pool, LEN, 1);
        set_limit(Resource::Nofile, 0);
        let (parcel, address) = (place(&storage).send().unwrap(), storage.as_ptr());
        drop(storage);
        assert!(parcel.lease.is_none() && !is_reused(&pool, address, LEN) && unclaimed_parcels());
        assert!(is_all(&claim(parcel).unwrap(), 1));
        assert!(!unclaimed_parcels() && is_reused(&pool, address, LEN));
    })
    .join();
}

#[test]
fn a_recalled_parcel_holds_nothing_and_its_claim_strikes_out_no_other() {
    let _scratch = Scratch::new();
    let pool = Pool::anonymous();
    let (_, address) = sent(&pool, 1);
    recall_parcels();
    assert!(!unclaimed_parcels() && is_reused(&pool, address, LEN));

    let storage = marked(&pool, LEN, 1);
    let recalled = place(&storage).send().unwrap();
    recall_parcels();
    // The next lease is on the same ledger.
    let next = place(&storage).send().unwrap();
    drop(storage);
    claim(Parcel { weight: next.weight, ..recalled }).unwrap();
    assert_holds_until_claimed(&pool, (next, address));
}

#[test]
fn a_forked_child_neither_recalls_nor_adds_to_its_parents_parcels() {
    let _scratch = Scratch::new();
    let pool = Pool::anonymous();
    let (kept, ours) = (marked(&pool, LEN, 2), sent(&pool, 1));
    Child::fork(|| {
        assert_ne!(place(&kept).send().unwrap().lease.unwrap().index, ours.0.lease.unwrap().index);
        recall_parcels();
    })
    .join();
    Child::fork(|| assert!(!unclaimed_parcels())).join();
    assert_holds_until_claimed(&pool, ours);
}

#[test]
fn a_segment_that_is_not_mapped_is_asked_for_and_another_is_refused() {
    let _scratch = Scratch::new();
    let pools = [(); 2].map(|()| Pool::anonymous());
    let [(one, _), (other, _)] = [sent(&pools[0], 1), sent(&pools[1], 2)];
    let (keeper, unknown) = (Keeper::default(), Parcel { segment: !one.segment, ..one });
    assert!(unknown.claim(None, &keeper).unwrap().is_none() && descriptor(unknown).is_none());
    assert_error!(unknown.claim(descriptor(other), &keeper), Error::Refused(Refusal::Foreign));
    assert!(is_all(&claim(one).unwrap(), 1) && unclaimed_parcels());
    assert!(is_all(&claim(other).unwrap(), 2) && !unclaimed_parcels());
}

/// Python reuses a storage in place, and keeps a GPU's registration of its pages, by these answers.
#[test]
fn a_place_knows_whether_others_hold_its_chunks_and_when_they_get_other_pages() {
    let scratch = Scratch::new();
    let pool = Pool::anonymous();
    let storage = marked(&pool, LEN, 1);
    let (here, address) = (place(&storage), storage.as_ptr());
    assert!(here.is_sole());
    let parcel = here.send().unwrap();
    assert!(!here.is_sole());
    drop(claim(parcel));
    assert!(here.hold().is_ok_and(|_| !here.is_sole()) && here.is_sole());
    assert!(!unclaimed_parcels());

    let bytes = here.bytes_of(here.chunks());
    assert_eq!(
        (here.address(), bytes.as_ptr().cast(), bytes.len()),
        (address.addr(), address, LEN)
    );
    let fill = || here.fill(here.chunks().start);
    let (first, _neighbour) = (fill().unwrap(), marked(&pool, LEN, 2));
    drop(storage);
    assert!(is_reused(&pool, address, LEN) && fill() == Some(first));
    pool.trim();
    assert_eq!(fill(), None);
    assert!(is_reused(&pool, address, LEN) && fill() == Some(first + 1));
    assert!(Place::may_recur_in(here.segment()));
    drop(pool);
    assert!(!Place::may_recur_in(here.segment()));

    let named = Pool::named(scratch.namespace.clone()).zeroed(LEN).unwrap();
    assert!(
        Place::at(named.as_ptr().addr(), LEN).is_none() && Place::at(address.addr(), 0).is_none()
    );
}
