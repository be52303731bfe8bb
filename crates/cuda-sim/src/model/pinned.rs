//! Pinned host memory.

use super::memory::Backing;
use super::{Machine, Mode, Route, prices};
use crate::status::{Result, Status, invalid, require};
use crate::violation::Kind;

impl Machine {
    pub fn allocate_pinned(&mut self, size: u64) -> Result<u64> {
        let device = self.current_device()?;
        self.forbid_during_capture()?;
        if size == 0 {
            return Ok(0);
        }
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping touches no existing memory.
        let pages =
            unsafe { libc::mmap(std::ptr::null_mut(), size as usize, protection, flags, -1, 0) };
        if pages == libc::MAP_FAILED {
            return Err(Status::OUT_OF_MEMORY.into());
        }
        let address = pages.expose_provenance() as u64;
        self.space.add(address, size, device, Backing::Pinned);
        self.totals.memory_nanos += prices::by_mib(prices::HOST_ALLOC, size);
        Ok(address)
    }

    pub fn register(&mut self, address: u64, size: u64) -> Result {
        let device = self.current_device()?;
        self.forbid_during_capture()?;
        require!(
            address != 0 && size != 0 && address.checked_add(size).is_some(),
            "{size} bytes at {address:#x}"
        );
        if let Some((start, region)) = self.space.overlapping(address, size).next() {
            let twice = region.backing == Backing::Registered;
            let status =
                if twice { Status::HOST_MEMORY_ALREADY_REGISTERED } else { Status::INVALID_VALUE };
            return Err(status.blame(Kind::Invalid, format!("the driver knows {start:#x} already")));
        }
        self.space.add(address, size, device, Backing::Registered);
        self.totals.memory_nanos += prices::by_mib(prices::REGISTER, size);
        Ok(())
    }

    /// Fails unless host memory of this sort starts at `address`.
    pub fn check_pinned(&self, address: u64, backing: Backing) -> Result {
        match self.space.find(address) {
            Some((start, region)) if start == address && region.backing == backing => Ok(()),
            None if backing == Backing::Registered => Err(Status::HOST_MEMORY_NOT_REGISTERED
                .blame(Kind::Invalid, format!("{address:#x} is not registered"))),
            _ => Err(invalid(format!("no such pinned memory starts at {address:#x}"))),
        }
    }

    /// Frees or unregisters host memory, after the caller has waited for every device.
    pub fn unpin(&mut self, address: u64, backing: Backing) -> Result {
        self.check_pinned(address, backing)?;
        // Another thread may have queued work since that wait.
        self.expect_idle(address);
        let region = self.remove_region(address);
        self.forget(region.physical, region.size);
        let price = if backing == Backing::Pinned { prices::HOST_FREE } else { prices::UNREGISTER };
        self.totals.memory_nanos += prices::by_mib(price, region.size);
        if backing == Backing::Pinned && self.queues.known.includes(&region.users) {
            // SAFETY: `allocate_pinned` mapped these pages, and no queued work refers to them.
            unsafe {
                libc::munmap(
                    std::ptr::with_exposed_provenance_mut(address as usize),
                    region.size as usize,
                )
            };
        }
        Ok(())
    }

    /// Checks an access that the CPU makes now. Bytes that are not pinned have no pending work.
    pub fn host_access(&mut self, address: u64, len: u64, mode: Mode) -> Result {
        let regions = self.space.overlapping(address, len);
        let parts: Vec<_> = regions
            .map(|(start, it)| start.max(address)..(start + it.size).min(address + len))
            .collect();
        for part in parts.into_iter().filter(|part| !part.is_empty()) {
            let place = self.locate(part.start, part.end - part.start, mode, Route::Owner)?;
            if !place.on_host {
                return Err(Status::INVALID_VALUE
                    .blame(Kind::BadAccess, format!("{address:#x} is device memory")));
            }
            self.check_order(&place, mode, &self.queues.known.clone(), format_args!("the host"));
        }
        Ok(())
    }
}
