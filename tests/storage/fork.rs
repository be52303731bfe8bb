//! A child that is forked while other threads are in the middle of a call.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use tensalloc::host::Cache;
use tensalloc::storage::{by_pointer, registry};
use tensalloc::{Device, Storage, Tensalloc};

use crate::global::asking;
use crate::support::alone;

const FORKS: usize = 200;

/// Adopts `count` storages of the current allocator, then releases them.
fn use_the_table(count: usize) {
    // SAFETY: no slice is taken, and each count is released once.
    let adopt = |_| unsafe { by_pointer::adopt(Storage::zeroed(64).unwrap()).unwrap() };
    for pointer in (0..count).map(adopt).collect::<Vec<_>>() {
        // SAFETY: as above.
        assert_eq!(unsafe { by_pointer::release(pointer.as_ptr()) }.unwrap(), 0);
    }
}

fn succeeds_in_a_child(child: impl FnOnce()) -> bool {
    // SAFETY: the child leaves by `_exit`, or by the alarm if it hangs.
    unsafe {
        let (pid, mut status) = (libc::fork(), -1);
        if pid == 0 {
            libc::alarm(30);
            libc::_exit(catch_unwind(AssertUnwindSafe(child)).is_err().into());
        }
        libc::waitpid(pid, &mut status, 0) == pid && status == 0
    }
}

#[test]
fn the_first_lock_may_be_taken_after_a_fork_has_begun() {
    static FORKING: AtomicBool = AtomicBool::new(false);
    static LOCKED: AtomicBool = AtomicBool::new(false);

    /// It gives up in the end, since some C libraries hold back the other thread's first lock.
    extern "C" fn wait_for_the_lock_to_be_held() {
        FORKING.store(true, SeqCst);
        let began = Instant::now();
        while !LOCKED.load(SeqCst) && began.elapsed() < Duration::from_secs(2) {
            thread::yield_now();
        }
    }

    /// The registry allocates under its lock.
    fn stall_once() -> bool {
        if !LOCKED.swap(true, SeqCst) {
            thread::sleep(Duration::from_millis(200));
        }
        true
    }

    alone(|| {
        // SAFETY: the handler is a plain function.
        unsafe { libc::pthread_atfork(Some(wait_for_the_lock_to_be_held), None, None) };
        let allocator = Arc::new(Tensalloc);
        let first_user = thread::spawn(|| {
            while !FORKING.load(SeqCst) {
                thread::yield_now();
            }
            asking(stall_once, || registry::register(allocator, 0)).unwrap();
        });
        assert!(succeeds_in_a_child(|| registry::reset(Device::Host)));
        first_user.join().unwrap();
    });
}

#[test]
fn other_fork_handlers_can_use_the_pointer_table() {
    extern "C" fn handler() {
        // SAFETY: it only ends this process, should it hang.
        unsafe { libc::alarm(30) };
        use_the_table(8);
    }

    alone(|| {
        // SAFETY: the handler is a plain function.
        unsafe { libc::pthread_atfork(Some(handler), Some(handler), Some(handler)) };
        use_the_table(8);
        assert!(succeeds_in_a_child(|| use_the_table(3000)));
        use_the_table(3000);
    });
}

#[test]
fn the_child_can_use_the_registry_the_pointer_table_and_a_cache() {
    alone(|| {
        let (cache, done) = (Cache::new(Tensalloc, 1 << 20), AtomicBool::new(false));
        let swap = || registry::register(Arc::new(cache.clone()), 0).unwrap();
        let inherited = Storage::from_slice(&[42u8]).unwrap();
        // SAFETY: no slice is in use.
        let inherited = unsafe { by_pointer::adopt(inherited) }.unwrap().as_ptr();
        let child = || {
            swap();
            // Enough addresses to visit every shard.
            use_the_table(3000);
            // SAFETY: the count is the child's copy of ours.
            let byte_and_count = unsafe { (*inherited, by_pointer::release(inherited).unwrap()) };
            assert_eq!(byte_and_count, (42, 0));
        };

        let failed = thread::scope(|scope| {
            let busy: [&(dyn Fn() + Sync); 3] =
                [&swap, &|| use_the_table(8), &|| use_the_table(500)];
            for work in busy {
                let done = &done;
                scope.spawn(move || {
                    while !done.load(SeqCst) {
                        work();
                    }
                });
            }
            let failed = (0..FORKS).find(|_| !succeeds_in_a_child(child));
            done.store(true, SeqCst);
            failed
        });
        assert_eq!(failed, None);
    });
}
