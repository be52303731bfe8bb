//! Returns small blocks to their spans, and empty spans to the pool.

use core::mem;

use super::Heap;
use super::cache::Local;
use super::class::Class;
use super::free_list::Shard;
use super::geometry::PAGE;
use super::pages::{Entry, Page, Tag};
use super::slab::Id;
use super::span::{Duties, Levels, Span};
use crate::os::{Os, fatal};
use crate::sync::Cell;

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

impl<O: Os> Heap<O> {
    /// Returns every block in the caller's bins to its span.
    pub(super) fn flush_bins(&self, local: Local<'_>) {
        for class in Class::all() {
            if !local.blocks(class).is_empty() {
                self.flush(Some(local), class, local.blocks(class));
                local.set_len(class, 0);
            }
        }
    }

    /// Returns `blocks` to their spans.
    pub(super) fn flush(&self, local: Option<Local<'_>>, class: Class, mut blocks: &[Cell<usize>]) {
        self.tally(local, (blocks.len() * class.size()).wrapping_neg(), 1);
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
                self.discharge(local, id, span.add(class, change));
            }
            blocks = &blocks[count..];
        }
    }

    /// The span of a live `block` of `class`.
    #[inline]
    pub(super) fn span_of(&self, block: usize, class: Class) -> (Id, &Span) {
        if let Entry::Span(id) = self.pool.map.entry(Page::containing(block))
            && let span = self.free_list.spans.get(id)
            && span.is_of(class)
        {
            return (id, span);
        }
        fatal("a block was freed that is not live, or not with its own size", block)
    }

    /// Does what a change to the state of the span `id` has called for.
    #[inline]
    pub(super) fn discharge(&self, local: Option<Local<'_>>, id: Id, duties: Duties) {
        if duties.link || duties.park {
            self.link_and_park(local, id, duties);
        }
    }

    #[inline(never)]
    fn link_and_park(&self, local: Option<Local<'_>>, id: Id, duties: Duties) {
        if duties.link {
            let span = self.free_list.spans.get(id);
            self.free_list.link(id, Shard(span.shard()), span.class());
        }
        if duties.park
            && let Some(id) = local.map_or(Some(id), |local| local.park(id))
        {
            self.unpark(id);
        }
    }

    /// Gives a parked span's pages to the pool, unless it is in use again.
    pub(super) fn unpark(&self, id: Id) {
        if let Some(pages) = self.free_list.spans.get(id).unpark() {
            self.pool.map.set_entries(pages.run(), Entry::None);
            self.pool.map.set_tags(pages.run(), Tag::NONE);
            self.pool.release(pages);
        }
    }
}
