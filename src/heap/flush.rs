//! Returns small blocks to their spans, and empty spans to the pool.

use super::Heap;
use super::cache::Local;
use super::class::Class;
use super::free_list::Shard;
use super::geometry::PAGE;
use super::pages::{Entry, Page};
use super::slab::Id;
use super::span::Span;
use super::tuning::FLUSH_BATCH;
use crate::os::{Os, fatal};
use crate::sync::Cell;

/// Blocks that are next to each other in a bin, and share one word of a span's bitmap.
#[derive(Clone, Copy)]
struct Neighbours<'a> {
    id: Id,
    span: &'a Span,
    word: u16,
    count: u16,
    bits: u64,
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
        while !blocks.is_empty() {
            // Blocks freed in random order cost a few cache misses each. A locked instruction waits
            // for every miss before it, so a batch is looked up first, and its misses overlap.
            let mut batch = [None; FLUSH_BATCH];
            for slot in &mut batch {
                let Some(found) = self.neighbours(class, blocks) else { break };
                blocks = &blocks[usize::from(found.count)..];
                *slot = Some(found);
            }
            let mut batch = batch.iter().map_while(Option::as_ref).peekable();
            let mut count = 0;
            while let Some(found) = batch.next() {
                found.span.put_bits(usize::from(found.word), found.bits);
                count += usize::from(found.count);
                if batch.peek().is_none_or(|next| next.id != found.id) {
                    self.add_free(local, found.id, found.span, core::mem::take(&mut count));
                }
            }
        }
    }

    /// The first of `blocks`, and those after it that share its word.
    #[inline]
    fn neighbours(&self, class: Class, blocks: &[Cell<usize>]) -> Option<Neighbours<'_>> {
        let (first, others) = blocks.split_first()?;
        let (id, span) = self.span_of(first.get(), class);
        let start = span.start().addr();
        let index = class.block_at(first.get() - start);
        let (word, mut bits, mut count) = (index / 64, 1 << (index % 64), 1);

        let base = start + 64 * word * class.size();
        let len = (64 * class.size()).min(start + class.span_pages() * PAGE - base);
        for offset in others.iter().map(|block| block.get().wrapping_sub(base)).take_while(|&offset| offset < len) {
            let bit = 1 << class.block_at(offset);
            if bits & bit != 0 {
                // A double free, which `put_bits` reports when it comes to the second one.
                break;
            }
            bits |= bit;
            count += 1;
        }
        span.expect_taken(word, bits);
        Some(Neighbours { id, span, word: word as u16, count, bits })
    }

    /// The span of a live `block` of `class`.
    #[inline]
    pub(super) fn span_of(&self, block: usize, class: Class) -> (Id, &Span) {
        if let Entry::Span(id) = self.pool.map.entry(Page::containing(block))
            && let span = self.free_list.spans.get(id)
            && span.class() == class
        {
            return (id, span);
        }
        fatal("a block was freed that is not live, or not with its own size", block)
    }

    /// Counts blocks whose bits are set as free, and does what that calls for.
    #[inline]
    pub(super) fn add_free(&self, local: Option<Local<'_>>, id: Id, span: &Span, count: usize) {
        let duties = span.add_free(count);
        if duties.link {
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
            self.pool.release(pages);
        }
    }
}
