//! A child that is forked while other threads are in the middle of a call.

use std::panic::catch_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use tensalloc::host::Cache;
use tensalloc::storage::{by_pointer, registry};
use tensalloc::{Storage, Tensalloc};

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
            // SAFETY: the child leaves by `_exit`, or by the alarm if it hangs.
            let failed = (0..FORKS).find(|_| unsafe {
                let (pid, mut status) = (libc::fork(), -1);
                if pid == 0 {
                    libc::alarm(30);
                    libc::_exit(
                        catch_unwind(std::panic::AssertUnwindSafe(child))
                            .is_err()
                            .into(),
                    );
                }
                libc::waitpid(pid, &mut status, 0) != pid || status != 0
            });
            done.store(true, SeqCst);
            failed
        });
        assert_eq!(failed, None);
    });
}
