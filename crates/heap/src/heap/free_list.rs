//! The global free list: for each shard and class, a lock-free stack of spans that have free blocks.

use super::class::{CLASSES, Class};
use super::geometry::{SHARDS, SPAN_CHUNK, SPAN_CHUNKS};
use super::slab::{Id, Slab, Stack};
use super::span::Span;
use super::tuning::{COLLECT_FROM, STEAL_AFTER};
use crate::os::{Blank, Os, blank};
use crate::sync::{AtomicU8, AtomicU32, Relaxed};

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

struct List {
    spans: Stack,
    /// The heap's review at which the shard last allocated or freed in this class.
    last_used: AtomicU32,
}
blank!(List { spans, last_used });

#[repr(align(64))]
struct Lists {
    classes: [List; CLASSES],
    /// Descriptors that describe nothing.
    spare: Stack,
}
blank!(Lists { classes, spare });

pub struct FreeList {
    pub spans: Slab<Span, SPAN_CHUNK, SPAN_CHUNKS>,
    shards: [Lists; SHARDS],
    /// The highest shard that has been used.
    last_shard: AtomicU8,
}
blank!(FreeList { spans, shards, last_shard });

impl FreeList {
    #[inline]
    fn lists(&self, shard: Shard) -> &Lists {
        &self.shards[usize::from(shard.0) % SHARDS]
    }

    #[inline]
    fn list(&self, shard: Shard, class: Class) -> &List {
        &self.lists(shard).classes[class.index()]
    }

    pub fn open_shard(&self, shard: Shard) {
        self.last_shard.fetch_max(shard.0, Relaxed);
    }

    pub fn shards(&self) -> impl Iterator<Item = Shard> {
        (0..=self.last_shard.load(Relaxed)).map(Shard)
    }

    /// Puts a span that the caller must link on the list of its shard.
    #[inline]
    pub fn link(&self, id: Id, shard: Shard, class: Class) {
        self.spans.push(&self.list(shard, class).spans, id);
    }

    #[inline]
    pub fn pop(&self, shard: Shard, class: Class) -> Option<Id> {
        self.spans.pop(&self.list(shard, class).spans)
    }

    /// Keeps other shards from stealing this shard's spans of `class` for a while after `review`.
    #[inline]
    pub fn touch(&self, shard: Shard, class: Class, review: u32) {
        let last_used = &self.list(shard, class).last_used;
        if last_used.load(Relaxed) != review {
            last_used.store(review, Relaxed);
        }
    }

    /// Takes a span from a shard that has left `class` unused by `review`, or from any if `None`.
    pub fn steal(&self, class: Class, review: Option<u32>) -> Option<Id> {
        let is_unused = |&shard: &Shard| {
            let last_used = self.list(shard, class).last_used.load(Relaxed);
            review.is_none_or(|now| {
                now.wrapping_sub(last_used).cast_signed() >= STEAL_AFTER.cast_signed()
            })
        };
        self.shards().filter(is_unused).find_map(|shard| self.pop(shard, class))
    }

    /// An unused descriptor.
    pub fn descriptor(&self, shard: Shard, os: &impl Os) -> Option<Id> {
        let spare = |shard| self.spans.pop(&self.lists(shard).spare);
        spare(shard).or_else(|| self.shards().find_map(spare)).or_else(|| {
            let len = self.spans.len();
            if len >= COLLECT_FROM && len.is_power_of_two() {
                self.collect_retired();
            }
            self.spans.add(os)
        })
    }

    /// Keeps the descriptor of a retired span that has come off its list.
    pub fn recycle(&self, id: Id, shard: Shard) {
        self.spans.push(&self.lists(shard).spare, id);
    }

    /// Recycles the retired descriptors on every list. Those of a class that the program has
    /// stopped using would otherwise stay there. Says whether there were any.
    pub fn collect_retired(&self) -> bool {
        let mut found = false;
        for shard in self.shards() {
            for list in &self.lists(shard).classes {
                let kept = Stack::blank();
                // Bounded, because other threads may be pushing as fast as this one pops.
                for id in (0..self.spans.len()).map_while(|_| self.spans.pop(&list.spans)) {
                    if self.spans.get(id).is_reusable() {
                        self.recycle(id, shard);
                        found = true;
                    } else {
                        self.spans.push(&kept, id);
                    }
                }
                while let Some(id) = self.spans.pop(&kept) {
                    self.spans.push(&list.spans, id);
                }
            }
        }
        found
    }

    /// Every descriptor on a list with its class, or with `None` if it is spare. For the checker.
    pub fn listed(&self) -> impl Iterator<Item = (Id, Option<Class>)> {
        self.shards.iter().flat_map(|lists| {
            let linked =
                Class::all().map(|class| (&lists.classes[class.index()].spans, Some(class)));
            linked
                .chain([(&lists.spare, None)])
                .flat_map(|(stack, class)| self.spans.walk(stack).map(move |id| (id, class)))
        })
    }
}
