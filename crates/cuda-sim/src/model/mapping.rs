//! Virtual memory management: ranges, handles and the mappings between them.

use std::ops::Range;

use super::clock::Clock;
use super::memory::{Backing, Place, Region};
use super::{Handle, Machine, prices};
use crate::status::{Result, Status, invalid, require};
use crate::violation::Kind;

/// The granularity of sizes and addresses.
pub const GRANULE: u64 = 2 << 20;

/// The memory of `cuMemCreate`. It lives until it is both released and unmapped.
pub struct Physical {
    device: usize,
    start: u64,
    size: u64,
    references: u64,
    mappings: u64,
    is_exportable: bool,
}

fn check_granules(size: u64) -> Result {
    require!(size > 0 && size.is_multiple_of(GRANULE), "{size} bytes is not a number of granules");
    Ok(())
}

impl Machine {
    pub fn check_vmm(&self) -> Result {
        if self.config.vmm { Ok(()) } else { Err(Status::NOT_SUPPORTED.into()) }
    }

    pub fn reserve(&mut self, size: u64, alignment: u64, hint: u64) -> Result<u64> {
        self.check_vmm()?;
        check_granules(size)?;
        require!(alignment == 0 || alignment.is_power_of_two(), "{alignment} is not an alignment");
        require!(hint.is_multiple_of(GRANULE), "{hint:#x} is not aligned");
        let address = self.space.take(size, alignment.max(GRANULE), hint)?;
        self.reservations.insert(address, size);
        self.totals.memory_nanos += prices::RESERVE;
        Ok(address)
    }

    pub fn unreserve(&mut self, address: u64, size: u64) -> Result {
        require!(
            self.reservations.get(&address) == Some(&size),
            "{size} bytes at {address:#x} is not a whole range"
        );
        require!(
            self.space.overlapping(address, size).next().is_none(),
            "the range at {address:#x} has mappings"
        );
        self.reservations.remove(&address);
        self.space.give_back(address, size);
        self.totals.memory_nanos += prices::RESERVE;
        Ok(())
    }

    /// The reserved range that holds `address`.
    pub fn reservation(&self, address: u64) -> Option<Range<u64>> {
        let (&start, size) = self.reservations.range(..=address).next_back()?;
        Some(start..start + size).filter(|range| range.contains(&address))
    }

    fn check_reserved(&self, address: u64, size: u64) -> Result {
        require!(address.is_multiple_of(GRANULE), "{address:#x} is not aligned");
        let reserved = self.reservation(address).is_some_and(|range| size <= range.end - address);
        require!(reserved, "{size} bytes at {address:#x} are not within a reserved range");
        Ok(())
    }

    pub fn create(&mut self, size: u64, device: usize, is_exportable: bool) -> Result<Handle> {
        self.check_vmm()?;
        check_granules(size)?;
        self.devices[device].take(size)?;
        self.totals.memory_nanos += prices::CREATE.at(size);
        let start = self.space.new_physical(size);
        Ok(self.physical.insert(Physical {
            device,
            start,
            size,
            references: 1,
            mappings: 0,
            is_exportable,
        }))
    }

    /// The memory behind a handle that the program still holds.
    fn held(&mut self, handle: Handle) -> Result<&mut Physical> {
        let physical = self.physical.get_mut(handle)?;
        if physical.references == 0 {
            return Err(Status::INVALID_VALUE
                .blame(Kind::DeadHandle, format!("{:#x} was released", handle.0)));
        }
        Ok(physical)
    }

    pub fn release(&mut self, handle: Handle) -> Result {
        self.held(handle)?.references -= 1;
        self.free_if_unused(handle)
    }

    /// Whether the bytes that were at `old` are released, and `new` is mapped memory in their place.
    pub(super) fn is_replaced(&self, old: &Place, new: &Place) -> bool {
        let is_held = |extent: &Range<u64>| {
            self.physical
                .live
                .values()
                .any(|it| (it.start..it.start + it.size).contains(&extent.start))
        };
        new.extents.iter().all(is_held) && !old.extents.iter().any(is_held)
    }

    pub fn check_exportable(&mut self, handle: Handle) -> Result {
        require!(self.held(handle)?.is_exportable, "the memory was not made for a descriptor");
        Ok(())
    }

    pub fn import(&mut self, handle: Handle) -> Result {
        self.physical.get_mut(handle).map(|physical| physical.references += 1)
    }

    pub fn retain_handle_at(&mut self, address: u64) -> Result<Handle> {
        let Some(Backing::Mapping { handle, .. }) =
            self.space.find(address).map(|(_, it)| it.backing)
        else {
            return Err(Status::INVALID_VALUE.into());
        };
        self.physical.get_mut(handle)?.references += 1;
        Ok(handle)
    }

    fn free_if_unused(&mut self, handle: Handle) -> Result {
        if let Physical { device, start, size, references: 0, mappings: 0, .. } =
            *self.physical.get(handle)?
        {
            self.physical.remove(handle)?;
            self.forget(start, size);
            self.devices[device].used -= size;
            self.totals.memory_nanos += prices::RELEASE.at(size);
        }
        Ok(())
    }

    pub fn map(&mut self, address: u64, size: u64, offset: u64, handle: Handle) -> Result {
        if offset != 0 || size != self.held(handle)?.size {
            return Err(
                Status::NOT_SUPPORTED.blame(Kind::Invalid, "only a whole handle can be mapped")
            );
        }
        self.check_reserved(address, size)?;
        require!(
            self.space.overlapping(address, size).next().is_none(),
            "{address:#x} is mapped already"
        );
        let physical = self.held(handle)?;
        physical.mappings += 1;
        let backing = Backing::Mapping { handle, rights: Default::default() };
        let region = Region {
            size,
            device: physical.device,
            backing,
            physical: physical.start,
            users: Clock::default(),
        };
        self.space.regions.insert(address, region);
        self.totals.memory_nanos += prices::MAP.at(size);
        Ok(())
    }

    /// The starts of the mappings in a range, which must not cut one.
    fn whole_mappings(&self, address: u64, size: u64) -> Result<Vec<u64>> {
        check_granules(size)?;
        self.check_reserved(address, size)?;
        let whole = |(start, region): (u64, &Region)| {
            require!(
                start >= address && start + region.size <= address + size,
                "it cuts the mapping at {start:#x}"
            );
            Ok(start)
        };
        self.space.overlapping(address, size).map(whole).collect()
    }

    pub fn unmap(&mut self, address: u64, size: u64) -> Result {
        for start in self.whole_mappings(address, size)? {
            self.expect_idle(start);
            let region = self.remove_region(start);
            self.totals.memory_nanos += prices::UNMAP.at(region.size);
            if let Backing::Mapping { handle, .. } = region.backing {
                self.physical.get_mut(handle)?.mappings -= 1;
                self.free_if_unused(handle)?;
            }
        }
        Ok(())
    }

    /// `grants` pairs a device with its new `CUmemAccess_flags`.
    pub fn set_access(&mut self, address: u64, size: u64, grants: &[(usize, u8)]) -> Result {
        let starts = self.whole_mappings(address, size)?;
        let regions = || starts.iter().map(|start| &self.space.regions[start]);
        require!(
            regions().map(|it| it.size).sum::<u64>() == size,
            "the range at {address:#x} has a hole"
        );
        regions().try_for_each(|region| self.check_grants(region.device, grants))?;
        for start in starts {
            let region = self.space.regions.get_mut(&start).expect("it was just found");
            self.totals.memory_nanos += prices::SET_ACCESS.at(region.size) * grants.len() as u64;
            if let Backing::Mapping { rights, .. } = &mut region.backing {
                let revokes = grants.iter().any(|&(device, flags)| flags < rights[device]);
                grants.iter().for_each(|&(device, flags)| rights[device] = flags);
                if revokes {
                    self.expect_idle(start);
                }
            }
        }
        Ok(())
    }

    pub(super) fn check_grants(&self, owner: usize, grants: &[(usize, u8)]) -> Result {
        match grants.iter().find(|&&(device, _)| !self.can_reach(device, owner)) {
            Some((device, _)) => {
                Err(Status::INVALID_DEVICE.blame(Kind::Invalid, format!("{device} is not a peer")))
            }
            None => Ok(()),
        }
    }

    pub fn access(&self, address: u64, device: usize) -> Result<u8> {
        match self.space.find(address).map(|(_, region)| region.backing) {
            Some(Backing::Mapping { rights, .. }) => Ok(rights[device]),
            _ => Err(invalid(format!("{address:#x} is not mapped"))),
        }
    }
}
