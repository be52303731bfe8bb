//! The slow paths of small blocks: a bin that is empty or full, and the spans that refill it.

use super::Heap;
use super::cache::Local;
use super::class::Class;
use super::free_list::Shard;
use super::pages::{Claim, Entry, Fill, Tag, Want, Zone};
use super::slab::Id;
use super::span::Refusal;
use super::tuning::{FREES_PER_CHECK, METADATA_ROOM};
use crate::os::Os;
use crate::sync::Cell;

fn shard_of(local: Option<Local<'_>>) -> Shard {
    local.map_or(Shard::FIRST, Local::shard)
}

/// Moves all but the first `by` of `slots` to the start.
fn move_down(slots: &[Cell<usize>], by: usize) {
    slots.iter().zip(&slots[by..]).for_each(|(slot, block)| slot.set(block.get()));
}

impl<O: Os> Heap<O> {
    pub(super) fn alloc_small(&self, local: Option<Local<'_>>, class: Class) -> Option<usize> {
        if let Some(local) = local {
            if let Some(block) = local.pop(class) {
                return Some(block);
            }
            let slots = local.grow(class);
            // Half, so that neither the next few allocations nor the next few frees miss.
            let filled = self.refill(Some(local), class, &slots[..slots.len() / 2]);
            if filled > 0 {
                local.set_len(class, filled);
                return local.pop(class);
            }
        }
        let one = [Cell::new(0)];
        let found = self.refill(local, class, &one) > 0 || {
            self.give_up_caches(local);
            self.scavenge(local, class, &one)
        };
        found.then(|| one[0].get())
    }

    #[inline]
    pub(super) fn free_small(&self, local: Option<Local<'_>>, class: Class, block: usize) {
        self.put_small(local, class, block);
        self.after_free(local, 0);
    }

    fn put_small(&self, local: Option<Local<'_>>, class: Class, block: usize) {
        if let Some(local) = local {
            if local.is_check_due() {
                self.tally(Some(local), 0, FREES_PER_CHECK as usize);
                // A block from another thread's span could stay on top of this bin for good, sharing
                // a cache line with that thread's blocks.
                if self.span_of(block, class).1.shard() != local.shard().0 {
                    return self.flush(Some(local), class, &[Cell::new(block)]);
                }
            }
            if local.push(class, block) {
                return;
            }
            let blocks = local.blocks(class);
            if local.grow(class).len() == blocks.len() {
                // The newer half is likelier to be in the CPU's cache, so it stays.
                let (older, newer) = blocks.split_at(blocks.len() / 2);
                self.free_list.touch(local.shard(), class, self.pool.budget.reviews());
                self.flush(Some(local), class, older);
                move_down(blocks, older.len());
                local.set_len(class, newer.len());
            }
            if local.push(class, block) {
                return;
            }
        }
        self.flush(local, class, &[Cell::new(block)]);
    }

    /// Fills the first of `slots` with blocks, and says how many.
    fn refill(&self, local: Option<Local<'_>>, class: Class, slots: &[Cell<usize>]) -> usize {
        let shard = shard_of(local);
        self.free_list.touch(shard, class, self.pool.budget.reviews());
        let mut unfilled = slots.len();
        while unfilled > 0 {
            let new = || (unfilled == slots.len()).then(|| self.find_span(local, class))?;
            let span = self.free_list.pop(shard, class).or_else(new);
            let Some(taken) = span.and_then(|id| self.take_blocks(local, id, &slots[..unfilled]))
            else {
                move_down(slots, unfilled);
                break;
            };
            unfilled -= taken;
        }
        slots.len() - unfilled
    }

    /// When memory is short: one block from any shard's span, or from the smallest new one.
    #[cold]
    fn scavenge(&self, local: Option<Local<'_>>, class: Class, one: &[Cell<usize>; 1]) -> bool {
        let new_span = || {
            let pages = self.take_any(Self::span_shape(class), Fill::Anything)?;
            self.open_span(shard_of(local), class, pages)
        };
        while let Some(id) = self.free_list.steal(class, None).or_else(new_span) {
            match self.take_blocks(local, id, one) {
                Some(0) => {}
                taken => return taken.is_some(),
            }
        }
        false
    }

    /// Fills the last of `slots` from a span that the caller has off its list, and says how many.
    /// Fails if the span's pages were purged and the limit has no room for them.
    fn take_blocks(
        &self,
        local: Option<Local<'_>>,
        id: Id,
        slots: &[Cell<usize>],
    ) -> Option<usize> {
        let (span, shard) = (self.free_list.spans.get(id), shard_of(local));
        let mut hold = match span.hold() {
            Ok(hold) => hold,
            Err(Refusal::Held) => return Some(0),
            Err(Refusal::Retired) => {
                self.free_list.recycle(id, shard);
                return Some(0);
            }
        };
        span.set_shard(shard.0);
        let (class, run) = (span.class(), span.run());
        if hold.is_hollow() {
            if !self.pool.rewarm(run) {
                self.discharge(local, id, hold.end());
                return None;
            }
            hold.set_hollow(false);
            self.note_growth();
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
        self.discharge(local, id, hold.end());
        let count = slots.len() - unfilled.len();
        self.tally(local, count * size, 1);
        Some(count)
    }

    fn span_shape(class: Class) -> Want<'static> {
        Want::exactly(class.span_pages(), class.span_align(), Zone::Spans)
    }

    /// A span for a shard whose list is empty: from warm pages, another shard, or cold pages.
    #[cold]
    fn find_span(&self, local: Option<Local<'_>>, class: Class) -> Option<Id> {
        let shape = Self::span_shape(class);
        let supply = match local.and_then(|local| local.cache().stash.take_supply()) {
            Some(supply) if shape.place(supply.run()).is_some() => supply,
            remnant => {
                remnant.into_iter().for_each(|pages| self.pool.release(pages));
                let want = Want {
                    most: local.map_or(shape.pages, |local| local.next_supply(shape.pages)),
                    ..shape.by(local.map(|local| &local.shelves().seeker))
                };
                match self.take_warm(local, want, Fill::Anything) {
                    Some(warm) => warm,
                    None => match self.free_list.steal(class, Some(self.pool.budget.reviews())) {
                        Some(stolen) => return Some(stolen),
                        None => self.take_any(want, Fill::Anything)?,
                    },
                }
            }
        };
        let fit = shape.first_from(supply.run().start);
        let (skipped, pages, rest) = supply.isolate(fit);
        self.pool.release(skipped);
        match local {
            Some(local) => local.put_supply(rest),
            None => self.pool.release(rest),
        }
        self.open_span(shard_of(local), class, pages)
    }

    fn open_span(&self, shard: Shard, class: Class, pages: Claim) -> Option<Id> {
        let descriptor = || self.free_list.descriptor(shard, &self.pool.os);
        let make_room = || self.free_list.collect_retired() || self.pool.surrender(METADATA_ROOM);
        let Some(id) = descriptor().or_else(|| make_room().then(descriptor)?) else {
            self.pool.release(pages);
            return None;
        };
        self.pool.map.set_entries(pages.run(), Entry::Span(id));
        self.pool.map.set_tags(pages.run(), Tag::of_span(pages.run().start, class));
        self.free_list.spans.get(id).open(pages, class);
        Some(id)
    }
}
