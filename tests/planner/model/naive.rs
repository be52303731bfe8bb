//! The definitions, written out with no thought for speed.

use tensalloc::plan::{Buffer, Problem};

pub fn extent(buffer: &Buffer) -> u64 {
    buffer.size + buffer.padding
}

fn meet(a: &Buffer, b: &Buffer) -> bool {
    a.lower < b.upper && b.lower < a.upper
}

/// Whether `newer` is written over the buffer `older`, directly or through others.
fn descends(buffers: &[Buffer], newer: usize, older: usize) -> bool {
    let parent = buffers[newer].overwrites.map(|it| it.buffer);
    parent.is_some_and(|parent| parent == older || descends(buffers, parent, older))
}

/// The size of the block, if the offsets are a plan.
pub fn total(buffers: &[Buffer], offsets: &[u64]) -> Option<u64> {
    let mut ends = Vec::new();
    for (buffer, &offset) in buffers.iter().zip(offsets) {
        ends.push(offset.checked_add(extent(buffer)).filter(|&end| end <= Problem::MAX_BYTES)?);
        let place = buffer.overwrites.map(|it| offsets[it.buffer].saturating_add(it.offset));
        (offset % buffer.alignment == 0 && place.is_none_or(|it| it == offset)).then_some(())?;
    }
    for a in 0..buffers.len() {
        for b in 0..a {
            let share = offsets[a].max(offsets[b]) < ends[a].min(ends[b]);
            let may = descends(buffers, a, b) || descends(buffers, b, a);
            (!share || !meet(&buffers[a], &buffers[b]) || may).then_some(())?;
        }
    }
    Some(ends.into_iter().max().unwrap_or(0))
}

/// The most bytes live at once. An overwrite adds none while the older buffer lasts.
pub fn peak(buffers: &[Buffer]) -> u64 {
    let live_at = |time: u64| {
        let is_live = |buffer: &Buffer| (buffer.lower..buffer.upper).contains(&time);
        let is_inside =
            |it: &Buffer| it.overwrites.is_some_and(|it| time < buffers[it.buffer].upper);
        buffers.iter().filter(|it| is_live(it) && !is_inside(it)).map(extent).sum()
    };
    buffers.iter().flat_map(|it| [it.lower, it.upper]).map(live_at).max().unwrap_or(0)
}

pub fn shared_alignment(buffers: &[Buffer]) -> u64 {
    let most = buffers.iter().map(|buffer| buffer.alignment).min().unwrap_or(1);
    (1..=most).rfind(|each| buffers.iter().all(|buffer| buffer.alignment % each == 0)).unwrap()
}

/// The smallest block for buffers that overwrite nothing: they are dropped in, in every order.
pub fn least_total(buffers: &[Buffer]) -> u64 {
    fn finish(waiting: &[Buffer], placed: &mut Vec<(Buffer, u64)>) -> u64 {
        let total = placed.iter().map(|&(_, end)| end).max().unwrap_or(0);
        let totals = (0..waiting.len()).map(|next| {
            let mut waiting = waiting.to_vec();
            let buffer = waiting.remove(next);
            let under = placed.iter().filter(|(other, _)| meet(other, &buffer));
            let floor = under.map(|&(_, end)| end).max().unwrap_or(0);
            placed.push((buffer, floor.next_multiple_of(buffer.alignment) + extent(&buffer)));
            let total = finish(&waiting, placed);
            placed.pop();
            total
        });
        totals.min().unwrap_or(total)
    }
    finish(buffers, &mut Vec::new())
}
