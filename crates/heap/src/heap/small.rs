//! The slow paths of small blocks: a bin that is empty or full, and finding the span to refill it.

use super::parts::Parts;
use super::pressure;
use crate::os::Os;
use crate::pages::{Fill, Request, Zone};
use crate::policy::tuning::FREES_PER_CHECK;
use crate::records::Id;
use crate::spans::Class;
use crate::sync::Cell;
use crate::thread_cache::{Figure, Local, move_down};

/// One call for a block of one class.
pub struct Small<'a, O> {
    parts: &'a Parts<O>,
    local: Option<Local<'a>>,
    class: Class,
}

impl<'a, O: Os> Small<'a, O> {
    #[inline]
    pub fn new(parts: &'a Parts<O>, local: Option<Local<'a>>, class: Class) -> Self {
        Self { parts, local, class }
    }

    pub fn alloc(&self) -> Option<usize> {
        if let Some(bins) = self.local.and_then(Local::bins) {
            bins.lower_floor(self.class);
            if let Some(block) = bins.pop(self.class) {
                return Some(block);
            }
            let slots = bins.grow(self.class);
            // Half, so that neither the next few allocations nor the next few frees miss.
            let filled = self.refill(&slots[..slots.len() / 2]);
            if filled > 0 {
                bins.set_len(self.class, filled);
                return bins.pop(self.class);
            }
        }
        let one = [Cell::new(0)];
        (self.refill(&one) > 0 || self.scavenge(&one)).then(|| one[0].get())
    }

    pub fn free(&self, block: usize) {
        if !self.put_in_bin(block) {
            self.flush(&[Cell::new(block)]);
        }
        pressure::after_free(self.parts, self.local, 0);
    }

    fn put_in_bin(&self, block: usize) -> bool {
        let (Some(local), class) = (self.local, self.class) else { return false };
        if local.is_check_due() {
            self.parts.threads().count(self.local, Figure::Calls, FREES_PER_CHECK as usize);
            // A block from another thread's span could stay on top of this bin for good, sharing
            // a cache line with that thread's blocks.
            if self.parts.spans(None).span_of(block, class).1.shard() != local.shard().0 {
                return false;
            }
        }
        let Some(bins) = local.bins() else { return false };
        if bins.push(class, block) {
            return true;
        }
        let blocks = bins.blocks(class);
        if bins.grow(class).len() == blocks.len() {
            // The newer half is likelier to be in the CPU's cache, so it stays.
            let (older, newer) = blocks.split_at(blocks.len() / 2);
            self.flush(older);
            move_down(blocks, older.len());
            bins.set_len(class, newer.len());
        }
        bins.push(class, block)
    }

    fn flush(&self, blocks: &[Cell<usize>]) {
        self.parts.threads().count(self.local, Figure::Calls, 1);
        self.parts.flush(self.local, self.class, blocks);
    }

    /// Fills the first of `slots` with blocks, and says how many.
    fn refill(&self, slots: &[Cell<usize>]) -> usize {
        let shard = Local::shard_of(self.local);
        let mut unfilled = slots.len();
        while unfilled > 0 {
            let new = || (unfilled == slots.len()).then(|| self.find_span())?;
            let span = self.parts.free_list().pop(shard, self.class).or_else(new);
            let Some(taken) = span.and_then(|id| self.take_blocks(id, &slots[..unfilled])) else {
                move_down(slots, unfilled);
                break;
            };
            unfilled -= taken;
        }
        slots.len() - unfilled
    }

    /// When memory is short: one block from any shard's span, or from the smallest new one.
    #[cold]
    fn scavenge(&self, one: &[Cell<usize>; 1]) -> bool {
        self.parts.give_up_caches(self.local);
        let new_span = || {
            let pages = self.parts.take_any(self.shape(), Fill::Anything)?;
            self.parts.spans(self.local).open(self.class, pages)
        };
        while let Some(id) = self.any_span().or_else(new_span) {
            match self.take_blocks(id, one) {
                Some(0) => {}
                taken => return taken.is_some(),
            }
        }
        false
    }

    fn take_blocks(&self, id: Id, slots: &[Cell<usize>]) -> Option<usize> {
        let count = self.parts.spans(self.local).take_blocks(id, slots)?;
        self.parts.threads().count(self.local, Figure::SmallTaken, count * self.class.size());
        self.parts.threads().count(self.local, Figure::Calls, 1);
        Some(count)
    }

    /// A span of the class from any shard.
    fn any_span(&self) -> Option<Id> {
        self.parts.free_list().steal(Local::shard_of(self.local), self.class)
    }

    fn shape(&self) -> Request<'static> {
        Request::exactly(self.class.span_pages(), self.class.span_align(), Zone::Spans)
    }

    /// A span for a shard whose list is empty: from warm pages, another shard, or cold pages.
    #[cold]
    fn find_span(&self) -> Option<Id> {
        let (parts, local, shape) = (self.parts, self.local, self.shape());
        let release = |pages| parts.pages().memory().release(pages);
        let reserve = match local.and_then(|local| local.cache().reserve().take_pages()) {
            Some(reserve) if shape.place(reserve.run()).is_some() => reserve,
            remnant => {
                remnant.into_iter().for_each(release);
                let most =
                    local.map_or(shape.pages, |local| local.reserve().next_size(shape.pages));
                let request = Request { most, ..shape.by(local.map(Local::cursor)) };
                match parts.take_warm(local, request, Fill::Anything) {
                    Some(warm) => warm,
                    None => match self.steal() {
                        Some(stolen) => return Some(stolen),
                        None => parts.take_any(request, Fill::Anything)?,
                    },
                }
            }
        };
        let fit = shape.first_from(reserve.run().start);
        let (skipped, pages, rest) = reserve.isolate(fit);
        release(skipped);
        match local {
            Some(local) => local.reserve().put_pages(rest),
            None => release(rest),
        }
        parts.spans(local).open(self.class, pages)
    }

    /// Another shard's span, if the heap would otherwise grow with much room left inside spans.
    fn steal(&self) -> Option<Id> {
        let stolen = self.parts.are_spans_slack().then(|| self.any_span())??;
        // It counts as growth, so that a new epoch looks again whether there still is such room.
        self.parts.pages().committer().clock().advance(self.class.span_pages());
        Some(stolen)
    }
}
