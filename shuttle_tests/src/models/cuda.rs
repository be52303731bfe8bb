//! One stream's cache of device blocks, and the directory of their pointers. The model stands in for the
//! rest of the pool: under a lock, it gives blocks their numbers and addresses, and takes drained ones back.

use std::cell::Cell;

use fastrand::Rng;
use shuttle::sync::{Mutex, MutexGuard};
use tensalloc::internal::cuda::{BlockId, Cache, Directory, Drain, Headers, TimelineId};

use super::{Shelf, take_any};
use crate::runner::{blocking, explore, race, saw};

const TURNS: usize = 40;
/// More than the directory has slots, so that some go to its overflow.
const BLOCKS: u32 = 24;
/// More small sizes than their set has stacks, so that some share one.
const SIZES: [usize; 6] = [512, 512, 512, 1024, 1536, 64 << 20];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Place {
    #[default]
    Unused,
    Held,
    Cached,
}

/// A block that the program holds.
struct Pointer {
    block: BlockId,
    address: u64,
    size: usize,
}

/// What no block has at present. A number and an address seldom come back together.
struct Unused {
    numbers: Vec<BlockId>,
    addresses: Vec<u64>,
}

struct Stream {
    cache: Cache,
    headers: Headers,
    directory: Directory,
    unused: Mutex<Unused>,
    places: [Cell<Place>; BLOCKS as usize],
}

impl Stream {
    fn lock(&self) -> MutexGuard<'_, Unused> {
        blocking(|| self.unused.lock().unwrap())
    }

    #[track_caller]
    fn note_move(&self, block: BlockId, from: Place, to: Place) {
        let place = &self.places[BlockId::number(Some(block)) as usize - 1];
        assert_eq!(place.replace(to), from, "{block:?} is in two places");
    }

    fn allocate(&self, size: usize, rng: &mut Rng) -> Option<Pointer> {
        let popped = self.cache.pop(&self.headers, size, None);
        saw("pops", popped.iter().len());
        let block = match popped {
            Some((block, _)) => {
                self.note_move(block, Place::Cached, Place::Held);
                block
            }
            None => self.place(size, rng)?,
        };
        let header = self.headers.get(block);
        assert_eq!(header.size(), size);
        header.set_requested(size - 1);
        Some(Pointer { block, address: header.address(), size })
    }

    fn place(&self, size: usize, rng: &mut Rng) -> Option<BlockId> {
        let mut unused = self.lock();
        let block = take_any(&mut unused.numbers, rng).inspect(|&block| {
            let address = take_any(&mut unused.addresses, rng).unwrap();
            self.note_move(block, Place::Unused, Place::Held);
            self.headers.issue(block, address, size, TimelineId(3));
            self.directory.insert(address, block);
        });
        blocking(|| drop(unused));
        block
    }

    fn free(&self, Pointer { block, address, size }: Pointer) {
        let (found, header) = self.directory.find(&self.headers, address).expect("a lost pointer");
        assert_eq!((found, header.take_requested()), (block, size - 1));
        self.note_move(block, Place::Held, Place::Cached);
        self.cache.push(&self.headers, block, header);
    }

    /// Returns the bytes that it took.
    fn drain(&self, which: Drain) -> usize {
        let (mut unused, mut bytes) = (self.lock(), 0);
        self.cache.drain(&self.headers, which, |block| {
            self.note_move(block, Place::Cached, Place::Unused);
            let header = self.headers.get(block);
            let address = header.address();
            self.directory.remove(address, block);
            assert!(self.directory.find(&self.headers, address).is_none());
            unused.numbers.push(block);
            unused.addresses.push(address);
            bytes += header.size();
        });
        blocking(|| drop(unused));
        bytes
    }
}

#[test]
fn a_streams_cache_and_the_directory_keep_each_block_in_one_place() {
    explore(1024, |rng| {
        let numbers = Vec::from_iter((1..=BLOCKS).filter_map(BlockId::new));
        let addresses = Vec::from_iter((1..=BLOCKS).map(|nth| u64::from(nth * nth) << 26));
        let (cache, headers, directory, places) = Default::default();
        let unused = Mutex::new(Unused { numbers, addresses });
        let (stream, held) = (Stream { cache, headers, directory, unused, places }, Shelf::new([]));
        race(rng, |_, rng| {
            for _ in 0..TURNS {
                match rng.u8(..32) {
                    0 => {
                        let which = [Drain::Large, Drain::Seen, Drain::All][rng.usize(..3)];
                        saw("drains that took blocks", stream.drain(which).min(1));
                    }
                    1..16 => {
                        let size = SIZES[rng.usize(..SIZES.len())];
                        stream.allocate(size, rng).into_iter().for_each(|it| held.put(it));
                    }
                    _ => held.take(rng).into_iter().for_each(|pointer| stream.free(pointer)),
                }
            }
        });
        held.0.take().into_iter().for_each(|pointer| stream.free(pointer));
        let counted = stream.cache.bytes(&stream.headers);
        assert_eq!(counted, stream.drain(Drain::All), "the cache's bytes are miscounted");
        assert_eq!(stream.lock().numbers.len(), BLOCKS as usize, "a block is lost");
    });
}
