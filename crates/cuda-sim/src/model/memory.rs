//! The unified address space, and the blocks of `cuMemAlloc`.
//!
//! All memory, pinned memory too, also has a *physical* address, which is never reused. Contents
//! and accesses go by that, so two mappings of one handle are the same memory.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;

use super::clock::{Clock, Stamp};
use super::{ContextId, GRANULE, Handle, Machine, Mode, prices};
use crate::status::{Result, Status, invalid, require};
use crate::violation::Kind;

/// Device addresses. Linux puts nothing here unless asked, so a host that follows one faults.
const ADDRESSES: Range<u64> = 16 << 40..80 << 40;

/// The alignment of every allocation.
pub const ALIGNMENT: u64 = 512;

pub struct Device {
    pub capacity: u64,
    pub used: u64,
    pub peak: u64,
    pub default_pool: Option<Handle>,
}

impl Device {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, used: 0, peak: 0, default_pool: None }
    }

    pub fn free(&self) -> u64 {
        self.capacity.saturating_sub(self.used)
    }

    pub fn take(&mut self, bytes: u64) -> Result {
        if bytes > self.free() {
            return Err(Status::OUT_OF_MEMORY.into());
        }
        self.used += bytes;
        self.peak = self.peak.max(self.used);
        Ok(())
    }
}

/// Each device's `CUmemAccess_flags`.
pub type Rights = [u8; crate::config::MAX_DEVICES];

/// Where a region came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backing {
    Block { context: ContextId },
    Mapping { handle: Handle, rights: Rights },
    Pooled { pool: Handle },
    Pinned,
    Registered,
}

impl Backing {
    pub fn is_host(&self) -> bool {
        matches!(self, Self::Pinned | Self::Registered)
    }
}

/// Addresses with memory behind them.
pub struct Region {
    pub size: u64,
    pub device: usize,
    pub backing: Backing,
    pub physical: u64,
    /// The work that has used these addresses.
    pub users: Clock,
}

/// Whose rights an access needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// A kernel or a fill in this context.
    Direct(ContextId),
    /// A copy in this context. The driver stages other devices' blocks, but no other memory of theirs.
    Staged(ContextId),
    /// A peer copy, which reaches each side through its own device.
    Owner,
}

/// The bytes that one access covers.
#[derive(Clone, PartialEq, Eq)]
pub struct Place {
    pub address: u64,
    pub len: u64,
    pub route: Route,
    pub on_host: bool,
    /// Their physical addresses. Pageable memory has none.
    pub extents: Vec<Range<u64>>,
}

impl Place {
    pub fn is_pageable(&self) -> bool {
        self.extents.is_empty()
    }

    pub fn host_bytes(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(
            std::ptr::with_exposed_provenance_mut(self.address as usize),
            self.len as usize,
        )
    }
}

pub struct Space {
    pub regions: BTreeMap<u64, Region>,
    taken: RangeSet<u64>,
    physical_end: u64,
}

impl Space {
    pub fn new() -> Self {
        Self { regions: BTreeMap::new(), taken: RangeSet::new(), physical_end: 0 }
    }

    /// Takes the lowest addresses that fit, or those at `hint`.
    pub fn take(&mut self, size: u64, alignment: u64, hint: u64) -> Result<u64> {
        let fit = |gap: Range<u64>, from: u64| {
            let start = from.checked_next_multiple_of(alignment)?;
            (start >= gap.start && start.checked_add(size)? <= gap.end).then_some(start)
        };
        let hinted = (hint != 0)
            .then(|| self.taken.gaps(&ADDRESSES).find_map(|gap| fit(gap, hint)))
            .flatten();
        let start = hinted
            .or_else(|| self.taken.gaps(&ADDRESSES).find_map(|gap| fit(gap.clone(), gap.start)));
        let start = start.ok_or(Status::OUT_OF_MEMORY)?;
        self.taken.insert(start..start + size);
        Ok(start)
    }

    pub fn give_back(&mut self, address: u64, size: u64) {
        self.taken.remove(address..address + size);
    }

    pub fn new_physical(&mut self, size: u64) -> u64 {
        self.physical_end += size;
        self.physical_end - size
    }

    /// Puts new memory at `address`.
    pub fn add(&mut self, address: u64, size: u64, device: usize, backing: Backing) {
        let physical = self.new_physical(size);
        self.regions
            .insert(address, Region { size, device, backing, physical, users: Clock::default() });
    }

    pub fn find(&self, address: u64) -> Option<(u64, &Region)> {
        let (&start, region) = self.regions.range(..=address).next_back()?;
        (address - start < region.size).then_some((start, region))
    }

    /// The regions that hold any of these bytes, in order.
    pub fn overlapping(&self, address: u64, len: u64) -> impl Iterator<Item = (u64, &Region)> {
        let first = self.find(address).map_or(address, |(start, _)| start);
        self.regions
            .range(first..address.saturating_add(len))
            .map(|(&start, region)| (start, region))
    }

    pub fn note_use(&mut self, place: &Place, stamp: Stamp) {
        let below = self.regions.range_mut(..place.address + place.len).rev();
        let used = below.take_while(|(start, region)| **start + region.size > place.address);
        used.for_each(|(_, region)| region.users.add(stamp));
    }
}

/// The size and alignment of a block: a large one takes whole granules.
fn block_layout(size: u64) -> Option<(u64, u64)> {
    let alignment = if size > GRANULE / 2 { GRANULE } else { ALIGNMENT };
    Some((size.checked_next_multiple_of(alignment)?, alignment))
}

impl Machine {
    pub fn allocate(&mut self, size: u64) -> Result<u64> {
        let (context, device) = (self.current()?, self.current_device()?);
        self.forbid_during_capture()?;
        require!(size > 0, "the size is 0");
        let (taken, alignment) = block_layout(size).ok_or(Status::OUT_OF_MEMORY)?;
        let address = self.space.take(taken, alignment, 0)?;
        self.devices[device].take(taken).inspect_err(|_| self.space.give_back(address, taken))?;
        self.space.add(address, size, device, Backing::Block { context });
        self.totals.memory_nanos += prices::ALLOC.at(size);
        Ok(address)
    }

    /// The block or pool allocation that starts at `address`.
    pub fn allocation(&self, address: u64) -> Result<&Region> {
        let region = self.space.regions.get(&address);
        let allocated = region
            .filter(|it| matches!(it.backing, Backing::Block { .. } | Backing::Pooled { .. }));
        allocated.ok_or_else(|| invalid(format!("no allocation starts at {address:#x}")))
    }

    /// Frees a block or a pool allocation at once.
    pub fn free(&mut self, address: u64) -> Result {
        self.allocation(address)?;
        let region = self.remove_region(address);
        self.forget(region.physical, region.size);
        self.totals.memory_nanos += prices::FREE.at(region.size);
        self.return_memory(address, &region, None)
    }

    pub(super) fn return_block(&mut self, address: u64, region: &Region) {
        let (taken, _) = block_layout(region.size).expect("it was allocated");
        self.space.give_back(address, taken);
        self.devices[region.device].used -= taken;
    }

    pub(super) fn remove_region(&mut self, address: u64) -> Region {
        self.space.regions.remove(&address).expect("the caller has found it")
    }

    pub(super) fn forget(&mut self, physical: u64, size: u64) {
        self.contents.forget(physical..physical + size);
        self.history.forget(physical..physical + size);
    }

    /// Reports unless the host has proof that all work on the region at `address` is complete.
    pub fn expect_idle(&mut self, address: u64) {
        if self
            .space
            .regions
            .get(&address)
            .is_some_and(|region| !self.queues.known.includes(&region.users))
        {
            self.report(
                Kind::PendingWork,
                format!("work that uses {address:#x} is not known to be complete"),
            );
        }
    }

    /// Finds `len` bytes, at least one, of device or pinned memory, and checks the rights to them.
    pub fn locate(&self, address: u64, len: u64, mode: Mode, route: Route) -> Result<Place> {
        let bad = |why: String| {
            Status::INVALID_VALUE
                .blame(Kind::BadAccess, format!("{mode:?} of {len} bytes at {address:#x}: {why}"))
        };
        let mut place = Place { address, len, route, on_host: false, extents: Vec::new() };
        let (mut at, end) = (address, address.saturating_add(len));
        for (start, region) in self.space.overlapping(address, len) {
            // Only mappings join up.
            let mapping = matches!(region.backing, Backing::Mapping { .. });
            if start > at || (!mapping && at != address) {
                break;
            } else if !self.permits(region, mode, route)? {
                return Err(bad(format!("the device has no access to {at:#x}")));
            }
            let stop = end.min(start + region.size);
            let extent = region.physical + (at - start)..region.physical + (stop - start);
            match place.extents.last_mut() {
                Some(last) if last.end == extent.start => last.end = extent.end,
                _ => place.extents.push(extent),
            }
            (place.on_host, at) = (region.backing.is_host(), stop);
            if !mapping {
                break;
            }
        }
        if at < end { Err(bad(format!("the memory ends at {at:#x}"))) } else { Ok(place) }
    }

    /// As `locate`, for the side of a copy that may be pageable.
    pub fn locate_host(&self, address: u64, len: u64, mode: Mode, route: Route) -> Result<Place> {
        if address == 0
            || ADDRESSES.contains(&address)
            || self.space.overlapping(address, len).next().is_some()
        {
            return self.locate(address, len, mode, route);
        }
        Ok(Place { address, len, route, on_host: true, extents: Vec::new() })
    }

    fn permits(&self, region: &Region, mode: Mode, route: Route) -> Result<bool> {
        let device = match route {
            Route::Direct(context) | Route::Staged(context) => self.device_of(context)?,
            Route::Owner => region.device,
        };
        let needed = if mode == Mode::Read { 1 } else { 3 };
        Ok(match (region.backing, route) {
            (Backing::Mapping { rights, .. }, _) => rights[device] >= needed,
            (Backing::Pooled { pool }, _) => self.pools.get(pool)?.rights[device] >= needed,
            (Backing::Block { context: owner }, Route::Direct(context)) => {
                device == region.device
                    || self.contexts.get(&context).is_some_and(|it| it.peers.contains(&owner))
            }
            _ => true,
        })
    }

    pub fn region(&self, address: u64) -> Option<(u64, &Region)> {
        self.space.find(address)
    }

    pub fn peek(&self, address: u64, out: &mut [u8]) -> Result {
        self.load(&self.locate(address, out.len() as u64, Mode::Read, Route::Owner)?).copy_to(out);
        Ok(())
    }
}
