use bytes::{Bytes, BytesMut};
use tensalloc::Storage;
use tensalloc::storage::Error;

#[test]
fn bytes_pin_the_storage_until_their_last_slice_goes() {
    let mut storage = Storage::from_slice(b"header:body").unwrap();
    let body = Bytes::try_from(&storage.view(1..).unwrap()).unwrap().slice(6..);
    assert_eq!((&body[..], body.as_ptr().addr()), (&b"body"[..], storage.as_ptr().addr() + 7));
    assert!(matches!(storage.resize(1), Err(Error::NotUnique { .. })));
    assert!(matches!(storage.export_mut(), Err(Error::NotUnique { .. })));

    let weak = storage.downgrade();
    drop(storage);
    assert!(weak.upgrade().is_some());
    drop(body);
    assert!(weak.upgrade().is_none());
}

#[test]
fn memory_that_others_may_write_does_not_become_bytes() {
    let mut storage = Storage::zeroed(8).unwrap();
    let _writer = storage.export_mut().unwrap();
    assert!(matches!(Bytes::try_from(&storage), Err(Error::OthersMayWrite)));
}

#[test]
fn bytes_become_a_read_only_storage_and_bytes_mut_a_writable_one() {
    let bytes = Bytes::from(vec![1, 2, 3]);
    let mut storage = Storage::try_from(bytes.clone()).unwrap();
    assert_eq!(storage.as_slice::<u8>().unwrap().as_ptr(), bytes.as_ptr());
    assert!(matches!(storage.fill(0), Err(Error::ReadOnly)) && !bytes.is_unique());
    drop(storage);
    assert!(bytes.is_unique());

    let mut head = BytesMut::from(&b"headtail"[..]);
    let mut tail = Storage::try_from(head.split_off(4)).unwrap();
    tail.fill(b'x').unwrap();
    assert_eq!((&head[..], tail.as_slice().unwrap()), (&b"head"[..], &b"xxxx"[..]));
    assert_eq!(tail.as_ptr().addr(), head.as_ptr().addr() + 4);
}
