//! The profiler's inbox, the heap recorder's cursor and length, and the sampler's switch and tables.

#![cfg(tensalloc_loom)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::thread;
use tensalloc::internal::profile::tables::{Key, Kind, LiveBlocks, Log, Readiness, Sample};
use tensalloc::internal::profile::{AtomicU64, Backed, Cursor, Inbox, Switch};
use tensalloc_loom::{explore, race};

/// Data whose every access loom checks for a race.
#[derive(Default)]
struct Checked(UnsafeCell<u32>);

// SAFETY: loom fails the model before a racing access is made.
unsafe impl Sync for Checked {}

impl Checked {
    fn get(&self) -> u32 {
        // SAFETY: as above.
        self.0.with(|value| unsafe { *value })
    }

    fn set(&self, new: u32) {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

fn push(inbox: &Inbox<Arc<Checked>>, value: u32) -> Arc<Checked> {
    let item = Arc::new(Checked::default());
    item.set(value);
    inbox.push(item.clone()).unwrap();
    item
}

#[test]
fn inbox_delivers_each_item_once_whole_and_in_its_threads_order() {
    explore(3, || {
        let inbox = Arc::new(Inbox::new());
        assert!(inbox.open());
        let threads = [&[1, 2][..], &[3]].map(|values| {
            let inbox = inbox.clone();
            thread::spawn(move || values.iter().for_each(|&value| drop(push(&inbox, value))))
        });
        let mut taken: Vec<_> = inbox.take().map(|item| item.get()).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        taken.extend(inbox.close().map(|item| item.get()));
        assert!(matches!(taken[..], [1, 2, 3] | [1, 3, 2] | [3, 1, 2]), "{taken:?}");
    });
}

#[test]
fn inbox_keeps_nothing_that_races_with_closing() {
    explore(3, || {
        let inbox = Arc::new(Inbox::new());
        assert!(inbox.open());
        let closer = thread::spawn({
            let inbox = inbox.clone();
            move || inbox.close().map(|item: Arc<Checked>| item.get()).collect::<Vec<_>>()
        });
        let items = [push(&inbox, 1), push(&inbox, 2)];
        let taken = closer.join().unwrap();
        assert!([1, 2].starts_with(&taken), "{taken:?}");
        assert!(items.iter().all(|item| Arc::strong_count(item) == 1));
        assert!(inbox.open() && inbox.close().next().is_none());
    });
}

const MAPPED: u32 = 1;
const UNMAPPED: u32 = 0;

/// Records as `start_recording` and `stop_recording` do. Returns the final length.
fn record(cursor: &Cursor, file: &Checked) -> Option<u64> {
    if !cursor.claim() {
        return None;
    }
    assert_eq!(file.get(), UNMAPPED);
    file.set(MAPPED);
    cursor.open(100);
    thread::yield_now();
    let length = cursor.close(0).unwrap().offset;
    assert!(cursor.reclaim(thread::yield_now));
    file.set(UNMAPPED);
    cursor.release();
    Some(length)
}

#[test]
fn cursor_gives_writers_disjoint_bytes_of_a_mapped_file() {
    explore(3, || {
        let shared = Arc::new((Cursor::new(), Checked::default()));
        let writers = [10, 20].map(|bytes| {
            let shared = shared.clone();
            thread::spawn(move || {
                let place = shared.0.reserve(bytes)?;
                assert_eq!(shared.1.get(), MAPPED);
                Some((place.offset, u64::from(bytes)))
            })
        });
        let length = record(&shared.0, &shared.1).unwrap();
        let mut places: Vec<_> = writers.into_iter().filter_map(|it| it.join().unwrap()).collect();
        places.sort();
        let end = places.iter().try_fold(100, |end, &(at, bytes)| (at == end).then(|| at + bytes));
        assert_eq!(end, Some(length), "{places:?}");
    });
}

#[test]
fn cursor_has_one_owner_at_a_time() {
    explore(3, || {
        let shared = Arc::new((Cursor::new(), Checked::default()));
        let other = thread::spawn({
            let shared = shared.clone();
            move || record(&shared.0, &shared.1)
        });
        assert_eq!(record(&shared.0, &shared.1).or(other.join().unwrap()), Some(100));
    });
}

#[test]
fn cursor_seen_open_shows_the_start_time() {
    explore(3, || {
        let shared = Arc::new((Cursor::new(), Checked::default()));
        let starter = thread::spawn({
            let shared = shared.clone();
            move || {
                assert!(shared.0.claim());
                shared.1.set(7);
                shared.0.open(0);
            }
        });
        while !shared.0.is_open() {
            thread::yield_now();
        }
        assert_eq!(shared.1.get(), 7);
        starter.join().unwrap();
    });
}

#[test]
fn a_writer_finds_the_file_as_long_as_it_is_known_to_be() {
    explore(3, || {
        let (backed, pages) = (Backed::default(), [(); 2].map(|()| Checked::default()));
        let grow = || {
            for (page, length) in pages.iter().zip(1..) {
                page.set(MAPPED);
                backed.raise(length);
            }
        };
        let write = || {
            // It saw the file at an earlier length.
            backed.raise(0);
            assert!(pages[..backed.get() as usize].iter().all(|page| page.get() == MAPPED));
        };
        race(grow, write);
        assert_eq!(backed.get(), 2);
    });
}

#[test]
fn starts_and_stops_take_turns_and_leave_the_switch_as_the_sampler_is() {
    explore(3, || {
        let (switch, sampler) = (Switch::off(), Checked::default());
        let change = |from, to| {
            assert_eq!(sampler.get(), from);
            sampler.set(to);
        };
        let start = || {
            switch.turn_on(|| {
                change(UNMAPPED, MAPPED);
                Ok::<_, ()>(())
            })
        };
        let stop = || switch.turn_off(|| change(MAPPED, UNMAPPED));
        assert_eq!(switch.turn_on(|| Err(())), Some(Err(())));
        race(|| (start(), stop()), || (stop(), start()));
        stop();
        assert_eq!(start(), Some(Ok(())));
    });
}

#[test]
fn one_thread_of_a_forked_child_prepares_the_tables_before_any_uses_them() {
    explore(3, || {
        let (word, log) = (AtomicU64::new(0), Checked::default());
        let readiness = Readiness(&word);
        let sample = || {
            if readiness.is_ready() {
                assert_eq!(log.get(), 1);
            } else if readiness.claim() {
                log.set(log.get() + 1);
                readiness.set_ready();
            }
        };
        race(sample, sample);
        assert!(readiness.is_ready() && log.get() == 1);
    });
}

fn zeros(len: usize) -> Arc<[AtomicU64]> {
    (0..len).map(|_| AtomicU64::new(0)).collect()
}

/// Adds the record named `name`, which holds that name, and returns where it is.
fn intern(words: &[AtomicU64], name: u64) -> u64 {
    let (log, key) = (Log::new(words), Key::new(Kind::Site).with(name));
    let fill = |record: &[AtomicU64]| {
        record[0].store(name, Relaxed);
        Some(())
    };
    let offset = log.intern(key, 1, fill).unwrap();
    assert_eq!(log.get(Kind::Site, offset).unwrap()[0].load(Relaxed), name);
    offset
}

#[test]
fn the_log_gives_a_name_one_record_and_shows_only_whole_ones() {
    for other in [7, 8, 9] {
        explore(3, move || {
            let words = zeros(32);
            let threads = [7, other].map(|name| {
                let words = words.clone();
                thread::spawn(move || intern(&words, name))
            });
            let names = || Log::new(&words).records(Kind::Site).map(|it| it[0].load(Relaxed));
            assert!(names().all(|name| name == 7 || name == other));
            let [first, second] = threads.map(|thread| thread.join().unwrap());
            assert_eq!(first == second, other == 7);
            assert_eq!(names().count(), if other == 7 { 1 } else { 2 });
        });
    }
}

/// The writer runs first, or loom would not try the reader's load of the index after the writer's own.
#[test]
fn a_record_that_a_reader_finds_in_the_index_is_whole() {
    explore(3, || {
        let words = zeros(32);
        let names = || Log::new(&words).records(Kind::Site).map(|it| it[0].load(Relaxed));
        race(|| intern(&words, 7), || assert!(names().all(|name| name == 7)));
    });
}

#[test]
fn live_blocks_that_share_a_slot_each_get_their_own_sample_back() {
    explore(3, || {
        let words = zeros(LiveBlocks::WORDS);
        let threads = [1, 2].map(|key| {
            let words = words.clone();
            thread::spawn(move || {
                let (live, sample) =
                    (LiveBlocks::new(&words), Sample { site: key, bytes: key, size: key });
                assert!(live.insert(key, sample));
                assert_eq!([live.remove(key), live.remove(key)], [Some(sample), None]);
            })
        });
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}
