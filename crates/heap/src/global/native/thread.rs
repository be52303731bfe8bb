//! Each thread's cache, found through one thread-local pointer.
//!
//! The pointer is never null and has no destructor of its own, so it can be read at any point in a
//! thread's life with no check. A thread without a cache points at one that is always closed.

use core::cell::Cell;
use core::ffi::c_void;
use core::ptr;
use std::sync::OnceLock;

use super::{HEAP, observe, reclaimer, sampling};
use crate::os::process::ExitHook;
use crate::thread_cache::{Cache, Local, Reason};

/// Stands in until a thread's first call.
// SAFETY: a cache is `Blank`.
pub static NOT_YET: Cache = unsafe { core::mem::zeroed() };
/// Stands in once a thread has given its cache back. Later destructors are served without one.
// SAFETY: as above.
static NO_LONGER: Cache = unsafe { core::mem::zeroed() };

/// Stands in while a thread is inside another library's hook.
// SAFETY: as above.
static IN_HOOK: Cache = unsafe { core::mem::zeroed() };

/// Gives caches back. Until it is set, at load, no thread gets a cache. Reading it never waits.
static EXIT_HOOK: OnceLock<ExitHook> = OnceLock::new();

/// Where a thread keeps its pointer.
///
/// # Safety
///
/// `get` returns what the calling thread last `set`, and before that [`NOT_YET`].
pub unsafe trait Slot {
    /// The calling thread's pointer.
    fn get() -> &'static Cache;
    /// Changes it.
    ///
    /// # Safety
    ///
    /// `cache` is the calling thread's, or a stand-in.
    unsafe fn set(cache: &'static Cache);
}

/// An ordinary thread-local. In a shared library, reading one may call `malloc`.
pub struct ThreadLocal;

thread_local! {
    // A pointer, because Rust 1.88 allows no reference to a mutable static in a constant.
    static CACHE: Cell<*const Cache> = const { Cell::new(&raw const NOT_YET) };
}

// SAFETY: that is what a thread-local does.
unsafe impl Slot for ThreadLocal {
    #[inline]
    fn get() -> &'static Cache {
        // SAFETY: it was made from a `&'static Cache`.
        unsafe { &*CACHE.get() }
    }

    #[inline]
    unsafe fn set(cache: &'static Cache) {
        CACHE.set(cache);
    }
}

pub fn init<S: Slot>() {
    if let Some(hook) = ExitHook::new(on_exit::<S>) {
        EXIT_HOOK.get_or_init(|| hook);
    }
}

/// The calling thread's cache or its stand-in, for the fast paths alone.
#[inline]
pub fn fast<S: Slot>() -> Local<'static> {
    // SAFETY: the cache is this thread's, or a stand-in, which is never opened.
    unsafe { Local::new(S::get()) }
}

/// The calling thread's cache, if it has one.
#[inline]
pub fn existing<S: Slot>() -> Option<Local<'static>> {
    Some(fast::<S>()).filter(|local| local.id().is_some())
}

/// The calling thread's cache, which its first call creates.
#[inline]
pub fn local<S: Slot>() -> Option<Local<'static>> {
    existing::<S>().or_else(acquire::<S>)
}

#[cold]
fn acquire<S: Slot>() -> Option<Local<'static>> {
    let hook = EXIT_HOOK.get().filter(|_| ptr::eq(S::get(), &NOT_YET))?;
    if let Some(cache) = forgotten(hook.value()) {
        // SAFETY: it is this thread's.
        unsafe { S::set(cache) };
        return existing::<S>();
    }
    let local = HEAP.acquire_cache()?;
    observe::follow(|open| local.cache().set_closed(Reason::Observed, !open));
    sampling::join(local);
    // SAFETY: it has just become this thread's.
    unsafe { S::set(local.cache()) };
    // Last, because libc may allocate here. If the hook never runs, a later thread adopts the cache.
    hook.arm(ptr::from_ref(local.cache()).cast());
    Some(local)
}

/// Runs `call`, which may come back into the heap, while the thread's cache is in the middle of a
/// call. Those inner calls go without a cache, just as another thread's could.
pub fn without_cache<S: Slot>(call: &mut dyn FnMut()) {
    let cache = S::get();
    // SAFETY: one is a stand-in, and the other is what the thread had.
    unsafe {
        S::set(&IN_HOOK);
        call();
        S::set(cache);
    }
}

/// Whether the calling thread is inside [`without_cache`].
pub fn is_in_hook<S: Slot>() -> bool {
    ptr::eq(S::get(), &IN_HOOK)
}

/// The thread's cache by the `value` of its hook. macOS resets thread-locals while a thread exits,
/// before the hook has run.
///
/// On Linux the value proves nothing. glibc calls `free` after a thread's last destructor, and what
/// such a call arms the hook with is still there for the next thread that gets the same stack.
fn forgotten(value: *mut c_void) -> Option<&'static Cache> {
    // SAFETY: the hook is only ever armed with a cache, and caches are never unmapped.
    unsafe { value.cast::<Cache>().as_ref() }.filter(|_| cfg!(target_os = "macos"))
}

/// # Safety
///
/// The calling thread is exiting, and `value` is its hook's.
unsafe extern "C" fn on_exit<S: Slot>(value: *mut c_void) {
    let cache = existing::<S>().map(Local::cache).or_else(|| forgotten(value));
    // SAFETY: the cache is this thread's. The hook and the thread's pointer were the only ways to it.
    unsafe {
        S::set(&NO_LONGER);
        cache.into_iter().for_each(|cache| HEAP.release_cache(Local::new(cache)));
    }
    reclaimer::on_thread_exit();
}
