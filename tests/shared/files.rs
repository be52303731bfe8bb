//! Mapped files.

use std::fs::{self, File};

use tensalloc::shared::{Error, Refusal, Sharing, map_file};

use crate::support::*;

#[test]
fn a_private_mapping_never_writes_the_file() {
    let scratch = Scratch::new();
    let (path, contents) = (scratch.path.join("weights"), b"0123456789".repeat(1000));
    fs::write(&path, &contents).unwrap();
    let storage = map_file(&File::open(&path).unwrap(), 4099..9000, Sharing::Private).unwrap();
    assert_eq!(read(&storage), &contents[4099..9000]);
    fill(&storage, 1);
    assert!(is_all(&storage, 1) && fs::read(&path).unwrap() == contents);
    assert_eq!((held().descriptors, held().mappings), (0, 1));
    drop(storage);
    assert_eq!(held(), Held::default());
}

#[test]
fn a_shared_mapping_extends_the_file_and_reaches_other_processes() {
    let scratch = Scratch::new();
    let path = scratch.path.join("output");
    let file = File::create_new(&path).unwrap();
    let storage = map_file(&file, ..5000, Sharing::Shared).unwrap();
    Child::fork(|| fill(&map_file(&file, 10..=19, Sharing::Shared).unwrap(), 3)).join();
    let expected = [&[0; 10][..], &[3; 10], &[0; 4980]].concat();
    assert!(read(&storage) == expected && fs::read(&path).unwrap() == expected);
}

#[test]
fn what_cannot_be_mapped_is_an_error_and_leaves_the_file_alone() {
    let scratch = Scratch::new();
    let path = scratch.path.join("short");
    fs::write(&path, [1; 100]).unwrap();
    let file = File::open(&path).unwrap();
    let map = |start, end, sharing| map_file(&file, start..end, sharing);
    assert_error!(
        map(0, 101, Sharing::Private),
        Error::Refused(Refusal::Truncated { expected: 101, actual: 100 })
    );
    assert_error!(map_file(&file, 101.., Sharing::Private), Error::Refused(_));
    assert_error!(map(9, 8, Sharing::Private), Error::Io { .. });
    assert_error!(map(0, 200, Sharing::Shared), Error::Io { .. });
    let writable = File::options().read(true).write(true).open(&path).unwrap();
    assert_error!(map_file(&writable, ..u64::MAX, Sharing::Shared), Error::NoSpace { .. });
    let write_only = File::options().write(true).open(&path).unwrap();
    assert_error!(map_file(&write_only, ..200, Sharing::Shared), Error::Io { .. });
    let directory = File::open(&scratch.path).unwrap();
    assert_error!(map_file(&directory, .., Sharing::Private), Error::Io { .. });
    assert!(map(100, 100, Sharing::Private).unwrap().is_empty());
    assert_eq!(fs::read(&path).unwrap(), [1; 100]);
}
