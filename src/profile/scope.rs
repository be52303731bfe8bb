//! Tags for the events of one thread.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::Arc;

use super::{report, sampler};

thread_local! {
    /// The full tag of each open scope, outermost first.
    static OPEN: RefCell<Vec<Arc<str>>> = const { RefCell::new(Vec::new()) };
}

/// Tags this thread's events and samples with `name` until the result is dropped.
///
/// Scopes nest: `attention` inside `forward` gives the tag `forward/attention`. One that is opened
/// while neither a [`Profiler`](super::Profiler) nor the [sampler] runs costs a few loads and tags nothing.
///
/// A scope belongs to its thread, so open one inside each rayon task that should be tagged.
///
/// ```
/// use tensalloc::profile::{self, Profiler};
///
/// let profiler = Profiler::start()?;
/// let _epoch = profile::scope("train");
/// let _batch = profile::scope("warm-up");
/// profile::step();
/// assert_eq!(profiler.stop().events[0].tag.as_deref(), Some("train/warm-up"));
/// # Ok::<(), profile::AlreadyProfiling>(())
/// ```
#[inline]
pub fn scope(name: &str) -> Scope {
    let is_watched = report::is_on() || sampler::is_on();
    Scope { tag: if is_watched { open(name) } else { None }, thread_bound: PhantomData }
}

/// An open [`scope`].
#[derive(Debug)]
#[must_use = "the scope ends when this is dropped"]
pub struct Scope {
    tag: Option<Arc<str>>,
    thread_bound: PhantomData<*const ()>,
}

impl Drop for Scope {
    #[inline]
    fn drop(&mut self) {
        if let Some(tag) = &self.tag {
            close(tag);
        }
    }
}

pub fn current_tag() -> Option<Arc<str>> {
    with_open(|open| open.last().cloned())?
}

#[cold]
fn open(name: &str) -> Option<Arc<str>> {
    with_open(|open| {
        let tag: Arc<str> = match open.last() {
            Some(outer) => format!("{outer}/{name}").into(),
            None => name.into(),
        };
        open.push(tag.clone());
        // SAFETY: the scope keeps the tag until it has called `close`.
        unsafe { sampler::set_scope(&tag) };
        tag
    })
}

#[cold]
fn close(tag: &Arc<str>) {
    // By identity, since scopes can be dropped in any order.
    with_open(|open| open.retain(|other| !Arc::ptr_eq(other, tag)));
    // SAFETY: as in `open`, for the scope that is now innermost.
    unsafe { sampler::set_scope(current_tag().as_deref().unwrap_or("")) };
}

/// `None` once the thread's locals are destroyed, when storages can still be dropped.
fn with_open<R>(action: impl FnOnce(&mut Vec<Arc<str>>) -> R) -> Option<R> {
    OPEN.try_with(|open| action(&mut open.borrow_mut())).ok()
}
