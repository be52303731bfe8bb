//! The global free list: for each shard and class, a Treiber stack of spans that have free blocks.
//!
//! Invariant: a span is on one list if its state says `LINKED`, unless one thread has it in hand. A
//! retired span stays on its list until a thread pops it, which then keeps the descriptor as a spare.

use super::class::{CLASSES, Class};
use super::span::Span;
use crate::geometry::{SHARDS, SPAN_CHUNK, SPAN_CHUNKS};
use crate::os::{Os, blank};
use crate::records::{Id, RecordTable, Stack};
use crate::sync::{AtomicU8, AtomicUsize, Relaxed};

/// One copy of the lists. Threads on different shards write no line in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard(pub u8);

impl Shard {
    /// Serves the threads that have no cache.
    pub const FIRST: Self = Self(0);

    pub fn of_cache(cache: Id) -> Self {
        Self((cache.index() % SHARDS) as u8)
    }
}

#[repr(align(64))]
struct Lists {
    classes: [Stack; CLASSES],
    /// Where a sweep puts the spans that it has passed, so that it keeps none from other threads.
    swept: [Stack; CLASSES],
    /// Descriptors that describe nothing.
    spare: Stack,
    /// Warm pages that the shard has added to spans, less those that it has taken out. It wraps: only the
    /// sum over all shards means anything.
    pages: AtomicUsize,
}
blank!(Lists { classes, swept, spare, pages });

pub struct FreeList {
    spans: RecordTable<Span, SPAN_CHUNK, SPAN_CHUNKS>,
    shards: [Lists; SHARDS],
    /// The highest shard that has been used.
    last_shard: AtomicU8,
}
blank!(FreeList { spans, shards, last_shard });

impl FreeList {
    /// Every descriptor, in use or not.
    #[inline]
    pub fn spans(&self) -> &RecordTable<Span, SPAN_CHUNK, SPAN_CHUNKS> {
        &self.spans
    }

    #[inline]
    fn lists(&self, shard: Shard) -> &Lists {
        &self.shards[usize::from(shard.0) % SHARDS]
    }

    pub fn open_shard(&self, shard: Shard) {
        self.last_shard.fetch_max(shard.0, Relaxed);
    }

    fn shards(&self) -> impl Iterator<Item = Shard> {
        (0..=self.last_shard.load(Relaxed)).map(Shard)
    }

    /// Every shard, starting at `own`, so that threads which search at once do not all meet at the first.
    fn shards_from(&self, own: Shard) -> impl Iterator<Item = Shard> {
        let later = own.0..=self.last_shard.load(Relaxed).max(own.0);
        later.chain(0..own.0).map(Shard)
    }

    /// The warm pages in all spans.
    pub fn pages(&self) -> usize {
        let sum = self
            .shards()
            .fold(0usize, |sum, shard| sum.wrapping_add(self.lists(shard).pages.load(Relaxed)));
        sum.cast_signed().max(0).cast_unsigned()
    }

    pub(super) fn note_pages(&self, shard: Shard, added: usize, removed: usize) {
        self.lists(shard).pages.fetch_add(added.wrapping_sub(removed), Relaxed);
    }

    /// Puts a span that the caller must link on the list of its shard.
    #[inline]
    pub(super) fn link(&self, id: Id, shard: Shard, class: Class) {
        self.spans.push(&self.lists(shard).classes[class.index()], id);
    }

    #[inline]
    pub fn pop(&self, shard: Shard, class: Class) -> Option<Id> {
        let (lists, nth) = (self.lists(shard), class.index());
        self.spans.pop(&lists.classes[nth]).or_else(|| self.spans.pop(&lists.swept[nth]))
    }

    /// Takes a span from any shard, for a thread of `own`.
    pub fn steal(&self, own: Shard, class: Class) -> Option<Id> {
        self.shards_from(own).find_map(|shard| self.pop(shard, class))
    }

    /// An unused descriptor. The one thread that doubles the table collects the retired ones.
    pub(super) fn descriptor(&self, shard: Shard, os: &impl Os) -> Option<Id> {
        let spare = |shard| self.spans.pop(&self.lists(shard).spare);
        self.shards_from(shard).find_map(spare).or_else(|| {
            let new = self.spans.add(os)?;
            if new.index() >= SPAN_CHUNK && new.index().is_power_of_two() {
                self.collect_retired();
            }
            Some(new)
        })
    }

    /// Keeps the descriptor of a retired span that has come off its list.
    pub(super) fn recycle(&self, id: Id, shard: Shard) {
        self.spans.push(&self.lists(shard).spare, id);
    }

    /// Recycles the retired descriptors on every list. Those of a class that the program has
    /// stopped using would otherwise stay there. Says whether there were any.
    pub fn collect_retired(&self) -> bool {
        let mut found = false;
        for shard in self.shards() {
            let lists = self.lists(shard);
            for (list, swept) in lists.classes.iter().zip(&lists.swept) {
                // There and back again, which leaves the spans in their order.
                found |= self.sweep(list, swept, shard) | self.sweep(swept, list, shard);
            }
        }
        found
    }

    /// Moves the spans of one stack to another, one at a time, but for the retired ones.
    fn sweep(&self, from: &Stack, to: &Stack, shard: Shard) -> bool {
        let mut found = false;
        // Bounded, because other threads may be pushing as fast as this one pops.
        for id in (0..self.spans.len()).map_while(|_| self.spans.pop(from)) {
            if self.spans.get(id).is_reusable() {
                self.recycle(id, shard);
                found = true;
            } else {
                self.spans.push(to, id);
            }
        }
        found
    }

    /// Every descriptor on a list with its class, or with `None` if it is spare. For the checker.
    pub fn listed(&self) -> impl Iterator<Item = (Id, Option<Class>)> {
        self.shards.iter().flat_map(|lists| {
            let linked = Class::all().flat_map(|class| {
                [&lists.classes, &lists.swept].map(|stacks| (&stacks[class.index()], Some(class)))
            });
            linked
                .chain([(&lists.spare, None)])
                .flat_map(|(stack, class)| self.spans.walk(stack).map(move |id| (id, class)))
        })
    }
}
