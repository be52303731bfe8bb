//! The streams that have used some memory. `cuda::order` states the invariant that this serves.
//!
//! The rule is that of a readers-writer lock, in stream order. A write follows every earlier use. A read
//! follows the last write, so a stream that has once followed it reads on without waiting. The set keeps
//! the record, and its owner makes the streams wait.

#![cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "arenas treat every use as a write"))]

/// What a stream does to the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UseKind {
    Read,
    Write,
}

#[derive(Debug)]
struct Use<S, T> {
    stream: S,
    value: T,
    follows_last_write: bool,
    is_last_writer: bool,
}

/// Streams, known by an `S`, in the order of their first use. `T` is what the owner keeps for each.
#[derive(Debug)]
pub struct UseSet<S, T = ()>(Vec<Use<S, T>>);

impl<S, T> Default for UseSet<S, T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<S: PartialEq, T> UseSet<S, T> {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&S, &T)> + Clone {
        self.0.iter().map(|it| (&it.stream, &it.value))
    }

    /// The streams that a write on `stream` must follow.
    pub fn others<'a>(&'a self, stream: &'a S) -> impl Iterator<Item = (&'a S, &'a T)> {
        self.iter().filter(move |&(other, _)| other != stream)
    }

    pub fn get(&self, stream: &S) -> Option<&T> {
        self.iter().find_map(|(other, value)| (other == stream).then_some(value))
    }

    /// Adds `stream` if it is new. The first stream has no write to follow, and any other has yet to.
    pub fn add(&mut self, stream: S, value: impl FnOnce() -> T) -> &mut T {
        let index = self.0.iter().position(|it| it.stream == stream).unwrap_or_else(|| {
            let follows_last_write = self.0.is_empty();
            self.0.push(Use { stream, value: value(), follows_last_write, is_last_writer: false });
            self.0.len() - 1
        });
        &mut self.0[index].value
    }

    /// Gives the place of `old` to `new`, whose later work the caller has ordered after that of `old`.
    pub fn replace(&mut self, old: &S, new: S) {
        if let Some(found) = self.0.iter_mut().find(|it| it.stream == *old) {
            found.stream = new;
        }
    }

    /// Notes a use by `stream`, which is in the set, and now follows the uses that it conflicts with.
    pub fn note_ordered(&mut self, stream: &S, kind: UseKind) {
        for it in &mut self.0 {
            let is_it = it.stream == *stream;
            match kind {
                UseKind::Read => it.follows_last_write |= is_it,
                UseKind::Write => (it.follows_last_write, it.is_last_writer) = (is_it, is_it),
            }
        }
    }

    /// Whether `stream` may read without waiting for another.
    pub fn may_read(&self, stream: &S) -> bool {
        self.0.iter().any(|it| it.stream == *stream && it.follows_last_write)
    }

    /// The stream that made the last write, unless that has been [settled](Self::settle_write).
    pub fn last_writer(&self) -> Option<(&S, &T)> {
        self.0.iter().find(|it| it.is_last_writer).map(|it| (&it.stream, &it.value))
    }

    /// Notes that the owner has waited for the last write, on behalf of every later use.
    pub fn settle_write(&mut self) {
        self.0.iter_mut().for_each(|it| it.is_last_writer = false);
    }

    /// Takes out the streams for which `is_over` says so. It may change the value of any.
    pub fn extract(&mut self, mut is_over: impl FnMut(&S, &mut T) -> bool) -> Vec<(S, T)> {
        let over = self.0.extract_if(.., |it| is_over(&it.stream, &mut it.value));
        over.map(|it| (it.stream, it.value)).collect()
    }
}

#[test]
fn reads_share_the_last_write_and_a_write_ends_that() {
    let mut set = UseSet::<char>::default();
    "abc".chars().for_each(|stream| *set.add(stream, || ()) = ());
    let readers = |set: &UseSet<_>| String::from_iter("abc".chars().filter(|it| set.may_read(it)));
    assert_eq!(readers(&set), "a");
    set.note_ordered(&'b', UseKind::Read);
    assert_eq!((readers(&set), set.last_writer()), ("ab".into(), None));
    set.note_ordered(&'c', UseKind::Write);
    set.note_ordered(&'a', UseKind::Read);
    assert_eq!((readers(&set), set.last_writer()), ("ac".into(), Some((&'c', &()))));
}
