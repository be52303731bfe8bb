//! One thread's dealings with spans: opening them, taking blocks, returning blocks, and purging.

use core::mem;

use super::class::Class;
use super::free_list::{FreeList, Shard};
use super::span::{Actions, Levels, Refusal, Span};
use super::tag::Tag;
use crate::geometry::{HUGE_PAGE, PAGE};
use crate::os::{Os, fatal};
use crate::pages::{Claim, Entry, Page, PageHeap, Run, coalesce};
use crate::records::Id;
use crate::sync::Cell;

/// The spans, as one thread sees them.
pub struct SpanAccess<'a, O, P> {
    list: &'a FreeList,
    pages: &'a PageHeap<O>,
    shard: Shard,
    /// Keeps an empty span for the thread, and returns the one that must be retired instead, if any.
    park: P,
}

impl<'a, O: Os, P: Fn(Id) -> Option<Id>> SpanAccess<'a, O, P> {
    #[inline]
    pub fn new(list: &'a FreeList, pages: &'a PageHeap<O>, shard: Shard, park: P) -> Self {
        Self { list, pages, shard, park }
    }

    /// Makes `pages` an empty span, which the caller has as if it had taken it off a list.
    pub fn open(&self, class: Class, pages: Claim) -> Option<Id> {
        let descriptor = || self.list.descriptor(self.shard, self.pages.os());
        let make_room = || self.list.collect_retired() || self.pages.unmap_free(HUGE_PAGE);
        let Some(id) = descriptor().or_else(|| make_room().then(descriptor)?) else {
            self.pages.memory().release(pages);
            return None;
        };
        let run = pages.run();
        self.pages.map().set_entries(run, Entry::Span(id));
        self.pages.map().set_tags(run, Tag::of_span(run.start, class).0);
        self.list.note_pages(self.shard, run.len(), 0);
        self.list.spans().get(id).open(pages, class);
        Some(id)
    }

    /// Fills the last of `slots` from a span that the caller has off its list, and says how many.
    /// Fails if the span's pages were purged and the limit has no room for them.
    pub fn take_blocks(&self, id: Id, slots: &[Cell<usize>]) -> Option<usize> {
        let span = self.list.spans().get(id);
        let mut hold = match span.hold() {
            Ok(hold) => hold,
            Err(Refusal::Held) => return Some(0),
            Err(Refusal::Retired) => {
                self.list.recycle(id, self.shard);
                return Some(0);
            }
        };
        span.set_shard(self.shard.0);
        let (class, run) = (span.class(), span.run());
        if hold.is_purged() {
            let Some(warmed) = self.pages.committer().recommit(self.pages.memory(), run) else {
                self.apply(id, hold.end());
                return None;
            };
            hold.set_purged(false);
            self.list.note_pages(self.shard, warmed, 0);
        }
        // The lowest address goes on top, so that blocks come out in address order.
        let (mut unfilled, size) = (slots, class.size());
        hold.take(slots.len(), |word, mut bits, count| {
            let (rest, row) = unfilled.split_at(unfilled.len() - count);
            let base = run.start.addr() + 64 * word * size;
            let lowest = bits.trailing_zeros() as usize;
            if (bits >> lowest).trailing_ones() as usize == count {
                let mut block = base + (lowest + count) * size;
                for slot in row {
                    block -= size;
                    slot.set(block);
                }
            } else {
                for slot in row.iter().rev() {
                    slot.set(base + bits.trailing_zeros() as usize * size);
                    bits &= bits - 1;
                }
            }
            unfilled = rest;
        });
        self.apply(id, hold.end());
        Some(slots.len() - unfilled.len())
    }

    /// Returns `blocks` to their spans.
    pub fn put_blocks(&self, class: Class, mut blocks: &[Cell<usize>]) {
        let len = class.span_pages() * PAGE;
        while let Some(first) = blocks.first().map(Cell::get) {
            let (id, span) = self.span_of(first, class);
            let start = span.start().addr();
            let has_neighbour =
                blocks.get(1).is_some_and(|next| next.get().wrapping_sub(start) < len);
            let (count, change) = if has_neighbour {
                put_neighbours(span, class, blocks)
            } else {
                let index = class.block_at(first - start);
                (1, span.put_bits(class, index / 64, 1 << (index % 64)))
            };
            if change != 0 {
                self.apply(id, span.add(class, change));
            }
            blocks = &blocks[count..];
        }
    }

    /// The span of a live `block` of `class`.
    #[inline]
    pub fn span_of(&self, block: usize, class: Class) -> (Id, &'a Span) {
        if let Entry::Span(id) = self.pages.map().entry(Page::containing(block))
            && let span = self.list.spans().get(id)
            && span.is_of(class)
        {
            return (id, span);
        }
        fatal("a block was freed that is not live, or not with its own size", block)
    }

    /// Does what a change to the state of the span `id` has called for.
    #[inline]
    fn apply(&self, id: Id, actions: Actions) {
        if actions.link || actions.park {
            self.link_and_park(id, actions);
        }
    }

    #[inline(never)]
    fn link_and_park(&self, id: Id, actions: Actions) {
        if actions.link {
            let span = self.list.spans().get(id);
            self.list.link(id, Shard(span.shard()), span.class());
        }
        if actions.park
            && let Some(id) = (self.park)(id)
        {
            self.retire(id);
        }
    }

    /// Gives a parked span's pages to the page heap, unless it is in use again.
    pub fn retire(&self, id: Id) {
        if let Some(pages) = self.list.spans().get(id).unpark() {
            let (map, run) = (self.pages.map(), pages.run());
            map.set_entries(run, Entry::None);
            map.set_tags(run, Tag::NONE.0);
            self.list.note_pages(self.shard, map.cold_pages(run), run.len());
            self.pages.memory().release(pages);
        }
    }

    /// Purges the pages of a span that only free blocks cover, and says how many.
    pub fn purge(&self, id: Id) -> usize {
        let span = self.list.spans().get(id);
        // A guess, since nothing stops the descriptor from changing yet.
        let has_room =
            span.state().levels() > 0 && span.free_blocks() * span.class().size() >= PAGE;
        let Some(mut hold) = has_room.then(|| span.hold_in_place()).flatten() else { return 0 };
        let (class, run, free) = (span.class(), span.run(), hold.free_bits());
        let is_free = |block: usize| {
            block >= class.span_blocks() || free[block / 64] >> (block % 64) & 1 != 0
        };
        let is_unused = |page: &usize| {
            (class.block_at(page * PAGE)..=class.block_at((page + 1) * PAGE - 1)).all(is_free)
        };
        let unused = (0..run.len()).filter(is_unused).map(|page| Run::new(run.start + page, 1));
        // SAFETY: every block that has a byte in these pages is free, and only a holder takes one.
        let purge = |pages| self.pages.memory().purge(&unsafe { Claim::assume(pages) });
        let purged = coalesce(unused).map(purge).sum();
        if purged > 0 {
            hold.set_purged(true);
            self.list.note_pages(self.shard, 0, purged);
        }
        self.apply(id, hold.end());
        purged
    }
}

/// Marks `blocks` free up to the first that is not in `span`. Says how many that is, and the change
/// of level. Blocks that share a word of the bitmap share one locked instruction.
#[inline(never)]
fn put_neighbours(span: &Span, class: Class, blocks: &[Cell<usize>]) -> (usize, Levels) {
    let (start, len, size) = (span.start().addr(), class.span_pages() * PAGE, class.size());
    let (mut word, mut bits, mut count, mut change) = (0, 0, 0, 0);
    while let Some(block) =
        blocks.get(count).map(Cell::get).filter(|block| block.wrapping_sub(start) < len)
    {
        let index = class.block_at(block - start);
        // Blocks are often freed in the order of their addresses, up or down.
        let (step, room) = match blocks.get(count + 1).map(Cell::get) {
            Some(next) if next == block + size => {
                (size, (64 - index % 64).min(class.span_blocks() - index))
            }
            Some(next) if next == block - size => (size.wrapping_neg(), index % 64 + 1),
            _ => (0, 1),
        };
        let row = blocks[count..].iter().take(room).enumerate();
        let row = row
            .take_while(|(nth, next)| next.get() == block.wrapping_add(nth.wrapping_mul(step)))
            .count();
        let lowest = if step == size { index } else { index + 1 - row };
        let new = u64::MAX >> (64 - row) << (lowest % 64);
        // A bit that is here already is a double free, which `put_bits` then reports.
        if bits != 0 && (index / 64 != word || bits & new != 0) {
            change += span.put_bits(class, word, mem::take(&mut bits));
        }
        (word, bits, count) = (index / 64, bits | new, count + row);
    }
    (count, change + span.put_bits(class, word, bits))
}
