//! Each thread's cache, found through one thread-local pointer.
//!
//! The pointer is never null and has no destructor of its own, so it can be read at any point in a
//! thread's life with no check. A thread without a cache points at one that is always closed.

use core::cell::Cell;
use core::ffi::c_void;
use core::ptr;

use super::{HEAP, observe};
use crate::heap::{Cache, Local};
use crate::os::process::ExitHook;
use crate::sync::{Acquire, AtomicUsize, Release};

/// Stands in until a thread's first call.
// SAFETY: a cache is `Blank`.
static NOT_YET: Cache = unsafe { core::mem::zeroed() };
/// Stands in once a thread has given its cache back. Later destructors are served without one.
// SAFETY: as above.
static NO_LONGER: Cache = unsafe { core::mem::zeroed() };

/// The [`ExitHook`] that gives caches back. Until there is one, no thread gets a cache.
static EXIT_HOOK: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static CACHE: Cell<&'static Cache> = const { Cell::new(&NOT_YET) };
}

pub fn init() {
    if let Some(hook) = ExitHook::new(on_exit) {
        // Release pairs with the Acquire in `acquire`, and publishes the key.
        // Unmodelled Release: what it publishes is inside libc, where loom cannot look.
        EXIT_HOOK.store(hook.to_bits(), Release);
    }
}

/// The calling thread's cache or its stand-in, for the fast paths alone.
#[inline]
pub fn fast() -> Local<'static> {
    // SAFETY: the cache is this thread's, or a stand-in, which is never opened.
    unsafe { Local::new(CACHE.get()) }
}

/// The calling thread's cache, if it has one.
#[inline]
pub fn existing() -> Option<Local<'static>> {
    Some(fast())
        .filter(|local| !ptr::eq(local.cache(), &NOT_YET) && !ptr::eq(local.cache(), &NO_LONGER))
}

/// The calling thread's cache, which its first call creates.
#[inline]
pub fn local() -> Option<Local<'static>> {
    existing().or_else(acquire)
}

#[cold]
fn acquire() -> Option<Local<'static>> {
    // Unmodelled Acquire: it pairs with `init`, for state inside libc.
    let hook =
        ExitHook::from_bits(EXIT_HOOK.load(Acquire)).filter(|_| ptr::eq(CACHE.get(), &NOT_YET))?;
    // SAFETY: the hook is only ever armed with the thread's cache.
    if let Some(cache) = unsafe { hook.value().cast::<Cache>().as_ref() } {
        // macOS resets thread-locals while a thread exits, before the hook has run.
        CACHE.set(cache);
        return existing();
    }
    let local = HEAP.acquire_cache()?;
    observe::follow(|open| local.cache().set_open(open));
    CACHE.set(local.cache());
    // Last, because libc may allocate here. If the hook never runs, a later thread adopts the cache.
    hook.arm(ptr::from_ref(local.cache()).cast());
    Some(local)
}

/// # Safety
///
/// `cache` is the calling thread's.
unsafe extern "C" fn on_exit(cache: *mut c_void) {
    CACHE.set(&NO_LONGER);
    // SAFETY: the caller's contract. The hook and the thread's pointer were the only ways to it.
    unsafe { HEAP.release_cache(Local::new(&*cache.cast())) };
}
