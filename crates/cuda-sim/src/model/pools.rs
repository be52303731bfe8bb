//! The driver's stream-ordered pools.
//!
//! A pool is an account of bytes, since the driver remaps idle memory to wherever it is needed.
//! So it does not fragment, and reserves no more than a card's would.

use super::memory::{ALIGNMENT, Backing, Region, Rights};
use super::streams::Stream;
use super::{Handle, Machine, Mode, Point, Route, Work, prices};
use crate::status::{Result, Status, invalid, require};

/// A pool grows and shrinks by this much.
const CHUNK: u64 = 32 << 20;

/// A free that its stream may not have reached.
struct Freed {
    address: u64,
    size: u64,
    at: Point,
}

#[derive(Default)]
pub struct Pool {
    device: usize,
    pub rights: Rights,
    limit: u64,
    threshold: u64,
    /// Whether the reuse attributes 1 to 3 are off: following events, opportunistic, adding waits.
    forbidden: [bool; 3],
    reserved: u64,
    used: u64,
    peak_reserved: u64,
    peak_used: u64,
    freed: Vec<Freed>,
    destroyed: bool,
}

impl Pool {
    /// Bytes that no stream can be using.
    fn idle(&self) -> u64 {
        self.reserved - self.used - self.freed.iter().map(|freed| freed.size).sum::<u64>()
    }
}

impl Machine {
    /// A `limit` of 0 is none.
    pub fn create_pool(&mut self, device: usize, limit: u64) -> Result<Handle> {
        if !self.config.pools {
            return Err(Status::NOT_SUPPORTED.into());
        }
        let limit =
            limit.checked_next_multiple_of(CHUNK).filter(|&limit| limit > 0).unwrap_or(u64::MAX);
        let mut pool = Pool { device, limit, ..Pool::default() };
        pool.rights[device] = 3;
        Ok(self.pools.insert(pool))
    }

    pub fn default_pool(&mut self, device: usize) -> Result<Handle> {
        let pool =
            self.devices[device].default_pool.map_or_else(|| self.create_pool(device, 0), Ok)?;
        Ok(*self.devices[device].default_pool.insert(pool))
    }

    fn pool(&mut self, handle: Handle) -> Result<&mut Pool> {
        let pool = self.pools.get_mut(handle)?;
        require!(!pool.destroyed, "the pool was destroyed");
        Ok(pool)
    }

    /// Its memory goes back once its allocations are freed.
    pub fn destroy_pool(&mut self, handle: Handle) -> Result {
        require!(
            self.devices.iter().all(|it| it.default_pool != Some(handle)),
            "a default pool cannot be destroyed"
        );
        let pool = self.pool(handle)?;
        (pool.destroyed, pool.threshold) = (true, 0);
        self.shrink_pool(handle, 0)
    }

    pub fn pool_attribute(&mut self, pool: Handle, attribute: u32) -> Result<u64> {
        let pool = self.pool(pool)?;
        Ok(match attribute {
            1..=3 => u64::from(!pool.forbidden[attribute as usize - 1]),
            4 => pool.threshold,
            5 => pool.reserved,
            6 => pool.peak_reserved,
            7 => pool.used,
            8 => pool.peak_used,
            _ => return Err(invalid(format!("unknown attribute {attribute}"))),
        })
    }

    pub fn set_pool_attribute(&mut self, pool: Handle, attribute: u32, value: u64) -> Result {
        let pool = self.pool(pool)?;
        match (attribute, value) {
            (1..=3, _) => pool.forbidden[attribute as usize - 1] = value == 0,
            (4, _) => pool.threshold = value,
            (6, 0) => pool.peak_reserved = pool.reserved,
            (8, 0) => pool.peak_used = pool.used,
            _ => return Err(invalid(format!("attribute {attribute} cannot be set to {value}"))),
        }
        Ok(())
    }

    pub fn set_pool_access(&mut self, pool: Handle, grants: &[(usize, u8)]) -> Result {
        let owner = self.pool(pool)?.device;
        self.check_grants(owner, grants)?;
        require!(
            grants.iter().all(|&(device, flags)| device != owner || flags == 3),
            "its own device keeps access"
        );
        let rights = &mut self.pool(pool)?.rights;
        grants.iter().for_each(|&(device, flags)| rights[device] = flags);
        Ok(())
    }

    pub fn trim_pool(&mut self, pool: Handle, keep: u64) -> Result {
        self.pool(pool)?;
        self.shrink_pool(pool, keep)
    }

    /// What the pools do when the host synchronizes.
    pub fn shrink_pools(&mut self) -> Result {
        let pools: Vec<_> =
            self.pools.live.iter().map(|(&handle, pool)| (handle, pool.threshold)).collect();
        pools.into_iter().try_for_each(|(pool, threshold)| self.shrink_pool(pool, threshold))
    }

    /// Gives back idle chunks down to `keep` bytes. A free counts once the host has seen it complete.
    fn shrink_pool(&mut self, handle: Handle, keep: u64) -> Result {
        let pool = self.pools.get_mut(handle)?;
        for freed in pool.freed.extract_if(.., |freed| self.queues.known.covers(freed.at.stamp)) {
            self.space.give_back(freed.address, freed.size);
        }
        let chunks = pool.idle().min(pool.reserved.saturating_sub(keep)) / CHUNK;
        pool.reserved -= chunks * CHUNK;
        self.devices[pool.device].used -= chunks * CHUNK;
        self.totals.memory_nanos += chunks * (prices::UNMAP.at(CHUNK) + prices::RELEASE.at(CHUNK));
        if pool.destroyed && pool.reserved == 0 {
            self.pools.remove(handle)?;
        }
        Ok(())
    }

    fn check_pool_stream(&mut self, stream: Stream) -> Result {
        if stream.lane.is_some() {
            // A card would add a memory node to the graph, which is not simulated.
            return Err(Status::NOT_SUPPORTED.into());
        }
        self.forbid_during_capture()?;
        self.check_implied(stream)
    }

    pub fn allocate_async(&mut self, size: u64, handle: Handle, stream: Stream) -> Result<u64> {
        let device = self.pool(handle)?.device;
        self.check_pool_stream(stream)?;
        if size == 0 {
            return Ok(0);
        }
        let taken = size.checked_next_multiple_of(ALIGNMENT).ok_or(Status::OUT_OF_MEMORY)?;
        let after = self.make_room(handle, taken, stream)?;
        let address = self.space.take(taken, ALIGNMENT, 0)?;
        let pool = self.pool(handle)?;
        pool.used += taken;
        pool.peak_used = pool.peak_used.max(pool.used);
        self.space.add(address, size, device, Backing::Pooled { pool: handle });
        self.totals.memory_nanos += prices::POOL_CALL;
        self.enqueue_after(
            stream,
            Work::Discard(self.locate(address, size, Mode::Write, Route::Owner)?),
            after,
        )?;
        Ok(address)
    }

    /// Makes `size` bytes idle: from frees that `stream` follows, then by growing, and last from
    /// other frees. Returns those, which it must wait for.
    fn make_room(&mut self, handle: Handle, size: u64, stream: Stream) -> Result<Vec<Point>> {
        let (queues, pool) = (&self.queues, self.pools.get_mut(handle)?);
        let [no_events, no_polling, no_waits] = pool.forbidden;
        let usable = |freed: &Freed| {
            let stamp = freed.at.stamp;
            (stamp.queue == stream.queue || queues.known.covers(stamp))
                || (!no_events && queues.tail(stream.queue).clock.covers(stamp))
                || (!no_polling && queues.is_done(stamp))
        };
        let at_hand =
            pool.idle() + pool.freed.iter().filter(|it| usable(it)).map(|it| it.size).sum::<u64>();
        let device = &mut self.devices[pool.device];
        let room = device.free().min(pool.limit - pool.reserved) / CHUNK;
        let chunks = size.saturating_sub(at_hand).div_ceil(CHUNK).min(room);
        if size > chunks * CHUNK + if no_waits { at_hand } else { pool.reserved - pool.used } {
            return Err(Status::OUT_OF_MEMORY.into());
        }
        device.take(chunks * CHUNK)?;
        pool.reserved += chunks * CHUNK;
        pool.peak_reserved = pool.peak_reserved.max(pool.reserved);
        let price = prices::CREATE.at(CHUNK) + prices::MAP.at(CHUNK) + prices::SET_ACCESS.at(CHUNK);
        self.totals.memory_nanos += chunks * price;

        let (mut missing, mut after) = (size.saturating_sub(pool.idle()), Vec::new());
        for must_wait in [false, true] {
            for freed in pool.freed.iter_mut().filter(|freed| usable(freed) != must_wait) {
                let part = freed.size.min(missing);
                if part > 0 {
                    self.space.give_back(freed.address, part);
                    (freed.address, freed.size, missing) =
                        (freed.address + part, freed.size - part, missing - part);
                    after.extend(must_wait.then(|| freed.at.clone()));
                }
            }
        }
        pool.freed.retain(|freed| freed.size > 0);
        Ok(after)
    }

    pub fn free_async(&mut self, address: u64, stream: Stream) -> Result {
        self.check_pool_stream(stream)?;
        if address == 0 {
            return Ok(());
        }
        let place =
            self.locate(address, self.allocation(address)?.size, Mode::Write, Route::Owner)?;
        self.enqueue(stream, Work::Discard(place))?;
        let region = self.remove_region(address);
        self.history.forget(region.physical..region.physical + region.size);
        self.totals.memory_nanos += prices::POOL_CALL;
        self.return_memory(address, &region, Some(self.queues.tail(stream.queue).clone()))
    }

    /// Returns a freed allocation to its pool, `at` a point or at once, or to its device.
    pub(super) fn return_memory(
        &mut self,
        address: u64,
        region: &Region,
        at: Option<Point>,
    ) -> Result {
        if let Backing::Pooled { pool } = region.backing {
            let (pool, size) = (self.pools.get_mut(pool)?, region.size.next_multiple_of(ALIGNMENT));
            pool.used -= size;
            pool.freed.push(Freed { address, size, at: at.unwrap_or_default() });
        } else {
            self.return_block(address, region);
        }
        Ok(())
    }
}
