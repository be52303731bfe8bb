//! Moving scattered storages together, and toward the low addresses.
//!
//! Only the allocator knows where its holes are, so this works by asking it for blocks. First the loose
//! storages are packed, wherever there is room. Then each pack moves again if it is offered a lower
//! block. Both steps go upward from the lowest address, so the hole that a move leaves joins the next.

use core::alloc::Layout;
use std::sync::Arc;

use super::placed::{Claim, Placed};
use super::region::{Region, Reports, Slot};
use crate::storage::{ALIGN, Allocator, Error, block};
use crate::{Device, Storage};

/// The most that is packed into one block, unless a single storage is larger. It bounds the spare memory
/// that a move takes, and what one survivor can pin; and it is many of a GPU's 2 MiB pages.
const PACK_BYTES: usize = 64 << 20;

/// What [`defragment`] did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Compaction {
    /// How many times a storage moved. One may move twice.
    pub moves: usize,
    /// The bytes that those moves copied.
    pub bytes: usize,
    /// How many storages could not move: those that are shared, exported, empty, foreign, on another
    /// device or on a capturing stream, or lie in one block with something else that cannot.
    pub unmovable: usize,
}

/// Packs storages end to end in new blocks of `allocator`, and frees their old ones, so that the holes
/// between them join up. [`Allocator::trim`] can then give that memory back.
///
/// Passing a storage declares it movable: its address may change, and nothing else about it does. Each
/// is copied on its own stream, behind the work that uses it, and the host waits only for work on host
/// memory. With little memory to spare the packs are smaller, and with none nothing moves.
///
/// A pack holds up to 64 MiB, and moves once more if the allocator then offers a lower address. A packed
/// storage belongs to `allocator`, and its bytes are freed only with the rest of its pack, or by the next
/// call. A storage from an arena's replay moves out of its slot, and a leased one stays.
///
/// After an error, every storage is whole, in its old place or its new one.
///
/// A captured graph keeps the old addresses, so do not pass a storage that one uses.
///
/// ```
/// use std::sync::Arc;
/// use tensalloc::{Storage, Tensalloc, plan};
///
/// let mut cache = Vec::new();
/// for byte in 0..100 {
///     cache.push(Storage::builder().filled(4096, byte)?);
/// }
/// cache.retain(|entry| entry.as_slice::<u8>().unwrap()[0] % 50 == 0);
///
/// plan::defragment(Arc::new(Tensalloc), &mut cache)?;
/// assert_eq!(cache[0].as_ptr().addr().abs_diff(cache[1].as_ptr().addr()), 4096);
/// assert_eq!(cache[1].as_slice::<u8>()?, [50; 4096]);
/// # Ok::<(), tensalloc::storage::Error>(())
/// ```
pub fn defragment<'a>(
    allocator: Arc<dyn Allocator>,
    movable: impl IntoIterator<Item = &'a mut Storage>,
) -> Result<Compaction, Error> {
    let mut packer = Packer { allocator, done: Compaction::default() };
    let mut rest: Vec<_> = movable.into_iter().collect();
    let offered = rest.len();
    let device = packer.allocator.device();
    rest.retain(|it| {
        it.is_unique() && it.block().is_some() && !it.is_empty() && it.device() == device
    });
    // A copy that went into a graph would not run.
    rest.retain(|it| {
        let mut allocators = it.allocator().into_iter().chain([&*packer.allocator]);
        !allocators.any(|allocator| allocator.is_capturing(it.stream()))
    });
    let mut movable: Vec<_> = units(rest);
    packer.done.unmovable = offered - movable.iter().map(|unit| unit.storages.len()).sum::<usize>();

    let loose = movable.iter_mut().filter(|unit| !unit.is_pack);
    let mut loose: Vec<_> = loose.flat_map(|unit| &mut unit.storages).map(|it| &mut **it).collect();
    while let Some(stream) = loose.first().map(|storage| storage.stream().clone()) {
        let mut same: Vec<_> = loose.extract_if(.., |it| *it.stream() == stream).collect();
        packer.pack(&mut same)?;
    }
    for mut unit in units(movable.into_iter().flat_map(|unit| unit.storages).collect()) {
        packer.sink(&mut unit.storages)?;
    }
    Ok(packer.done)
}

/// Storages on one stream that move together, lowest first.
struct Unit<'a> {
    storages: Vec<&'a mut Storage>,
    /// Whether they fill a block that was packed for them. Any other unit is a single storage.
    is_pack: bool,
}

/// Lowest first. Storages in a region that something else keeps are left out, since moving them would
/// free nothing.
fn units(mut storages: Vec<&mut Storage>) -> Vec<Unit<'_>> {
    storages.sort_unstable_by_key(|storage| storage.as_ptr());
    let loose = |storage| Unit { storages: vec![storage], is_pack: false };
    let mut units = Vec::new();
    let mut rest = storages.into_iter().peekable();
    while let Some(first) = rest.next() {
        let Some(region) = Placed::region_of(first) else {
            units.push(loose(first));
            continue;
        };
        let is_inside = |it: &&mut Storage| it.block().and_then(|it| region.slot_of(it)).is_some();
        let mut storages = vec![first];
        storages.extend(core::iter::from_fn(|| rest.next_if(is_inside)));
        // Each of their claims is one reference, and `region` is another.
        if Arc::strong_count(&region) > storages.len() + 1 {
            continue;
        }
        let is_full = lay_out(&storages).is_ok_and(|(it, _)| it.size() >= region.layout().size());
        if is_full && storages.iter().all(|storage| storage.stream() == region.home()) {
            units.push(Unit { storages, is_pack: true });
        } else {
            units.extend(storages.into_iter().map(loose));
        }
    }
    units
}

fn align_of(storage: &Storage) -> usize {
    storage.block().map_or(ALIGN, |block| block.layout().align())
}

/// A block for the storages in this order, and the slot of each.
fn lay_out(storages: &[&mut Storage]) -> Result<(Layout, Vec<Slot>), Error> {
    let (mut slots, mut size, mut align) = (Vec::new(), 0_usize, ALIGN);
    for storage in storages {
        align = align.max(align_of(storage));
        let start = block::layout(size, align_of(storage))?.pad_to_align().size();
        size = start + storage.len();
        slots.push(start..size);
    }
    Ok((block::layout(size, align)?, slots))
}

struct Packer {
    allocator: Arc<dyn Allocator>,
    done: Compaction,
}

impl Packer {
    /// Moves storages that are on one stream into blocks as large as the allocator has room for.
    fn pack(&mut self, mut storages: &mut [&mut Storage]) -> Result<(), Error> {
        let mut limit = PACK_BYTES;
        while let Some(first) = storages.first() {
            let (mut count, mut bytes) = (1, first.len());
            while let Some(next) = storages.get(count).filter(|next| bytes + next.len() <= limit) {
                (count, bytes) = (count + 1, bytes + next.len());
            }
            if self.move_if(&mut storages[..count], |_| true)? || count == 1 {
                storages = &mut storages[count..];
                limit = PACK_BYTES.min(limit.max(bytes).saturating_mul(2));
            } else {
                limit = bytes / 2;
            }
        }
        Ok(())
    }

    fn sink(&mut self, storages: &mut [&mut Storage]) -> Result<(), Error> {
        let now = storages[0].as_ptr().addr();
        self.move_if(storages, |offered| offered < now).map(drop)
    }

    /// Asks for one block, and moves the storages there if its address will do. Says whether they moved.
    fn move_if(
        &mut self,
        storages: &mut [&mut Storage],
        will_do: impl FnOnce(usize) -> bool,
    ) -> Result<bool, Error> {
        let (layout, slots) = lay_out(storages)?;
        let stream = storages[0].stream();
        // Not through the out-of-memory hook: a refusal is expected, and the hook may be the caller.
        let region = match Region::new(&self.allocator, layout, stream, Reports::EveryUse) {
            Err(Error::OutOfMemory(_)) => return Ok(false),
            region => region?,
        };
        if !will_do(region.address(0).addr().get()) {
            return Ok(false);
        }
        for (storage, slot) in storages.iter_mut().zip(slots) {
            self.relocate(storage, &region, slot)?;
        }
        Ok(true)
    }

    /// The storage changes only once its copy is queued. Its old block is freed behind that.
    fn relocate(
        &mut self,
        storage: &mut Storage,
        region: &Arc<Region>,
        slot: Slot,
    ) -> Result<(), Error> {
        let len = storage.len();
        let mut builder = Storage::builder().align(align_of(storage));
        // To its own length, a resize only says whether it is allowed.
        if storage.resize(len).is_err() {
            builder = builder.fixed_size();
        }
        if let Some(owner) = storage.allocator().filter(|_| storage.device() == Device::Host) {
            // The host copies at once, and the memory may be pinned, with a device still writing it.
            storage.record_use(storage.stream())?;
            owner.synchronize(storage.stream())?;
        }
        let claim = Claim::new(region, slot, storage.stream())?.expect("the slots are disjoint");
        // SAFETY: the slot was laid out for this length and alignment, and is written next.
        let mut moved = unsafe { claim.into_storage(len, builder) }?;
        moved.copy_from(storage)?;
        *storage = moved;
        self.done.moves += 1;
        self.done.bytes += len;
        Ok(())
    }
}
