//! The memory behind the pool's addresses. Every driver memory call is made, and counted, here.
//!
//! The invariant: the table of mappings and the [`Ledger`] say what the driver holds, after any failure too.
//! Nothing here knows of streams, so a caller that takes memory away vouches that its work is complete.
//!
//! Handles can be exported to other processes and used for RDMA, where the GPU allows.

mod aliases;
mod ledger;
mod pause;

use core::ops::Range;
use std::collections::BTreeMap;
use std::sync::Arc;

use memmap2::MmapMut;

use aliases::Alias;
pub use ledger::Ledger;

use super::policy::{HANDLE_MAX, Supply};
use crate::cuda::driver::{Address, Context, DriverError, DriverPool, Handle, OwnedStream, Result};
use crate::storage::{Error, OutOfMemory};

/// The addresses of large blocks and stitches, in multiples of the device's memory.
const ADDRESS_ROOM: usize = 8;

/// What the driver's own pool is asked for in multiples of.
const SEGMENT_GRANULE: usize = 2 << 20;

#[derive(Debug)]
enum Source {
    /// One range of addresses, with handles mapped into it.
    Range { start: Address, size: usize },
    /// Separate segments. The stream carries only their allocation and release.
    Segments { pool: DriverPool, stream: OwnedStream },
}

/// Memory that is given back as a whole.
#[derive(Debug)]
struct Mapping {
    size: usize,
    /// `None` for a segment, and while the mapping is paused.
    handle: Option<Handle>,
    /// While it is paused: its contents, if they are kept.
    saved: Option<MmapMut>,
    /// How many aliases it has.
    aliases: usize,
}

#[derive(Debug)]
pub struct Memory {
    context: Context,
    source: Source,
    mappings: BTreeMap<u64, Mapping>,
    aliases: BTreeMap<u64, Alias>,
    /// Segments that never became mappings, and that the driver would not take back at the time.
    orphans: Vec<Address>,
    /// The devices that may use the memory, this one first.
    devices: Vec<u16>,
    granule: usize,
    /// All the memory that the device has.
    total: usize,
    ledger: Arc<Ledger>,
    /// The bytes in all mappings, and in those that are paused.
    reserved: usize,
    paused: usize,
    peak: usize,
    calls: u64,
}

/// A mapping that failed. If undoing it failed too, the addresses are still mapped.
pub struct MapError {
    pub error: DriverError,
    pub still_mapped: bool,
}

impl Memory {
    pub fn new(context: Context, ledger: Arc<Ledger>) -> Result<Self> {
        let total = context.memory()?.total;
        let (source, granule) = if context.has_virtual_memory()? {
            let granule = context.granularity()?;
            let least = total.next_multiple_of(granule).max(32 * HANDLE_MAX);
            let reserve = |size| Ok(Source::Range { start: context.reserve(size, granule)?, size });
            let roomy: Result<_> = reserve(least * (ADDRESS_ROOM + 1));
            (roomy.or_else(|_| reserve(least * 2))?, granule)
        } else {
            let (pool, stream) = (DriverPool::new(context)?, OwnedStream::new(context)?);
            (Source::Segments { pool, stream }, SEGMENT_GRANULE)
        };
        let (mappings, orphans, devices) = (BTreeMap::new(), Vec::new(), vec![context.ordinal()]);
        Ok(Self {
            context,
            source,
            mappings,
            aliases: BTreeMap::new(),
            orphans,
            devices,
            granule,
            total,
            ledger,
            reserved: 0,
            paused: 0,
            peak: 0,
            calls: 1,
        })
    }

    #[inline]
    pub fn context(&self) -> Context {
        self.context
    }

    /// All the memory that the device has.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.total
    }

    pub fn ledger(&self) -> Arc<Ledger> {
        Arc::clone(&self.ledger)
    }

    pub fn supply(&self) -> Supply {
        let headroom = self.total.min(self.ledger.limit()).saturating_sub(self.ledger.resident());
        Supply { reserved: self.reserved, headroom, granule: self.granule }
    }

    /// The bytes that are mapped and not paused.
    pub fn resident(&self) -> usize {
        self.reserved - self.paused
    }

    /// How many handles or segments there are.
    pub fn mapping_count(&self) -> usize {
        self.mappings.len()
    }

    pub fn peak(&self) -> usize {
        self.peak
    }

    pub fn calls(&self) -> u64 {
        self.calls
    }

    /// The error for a request of `size` bytes that does not fit.
    pub fn shortage(&self, size: usize) -> Error {
        OutOfMemory::new(self.context.device(), size).into()
    }

    /// The reserved addresses, unless memory comes in segments.
    pub fn range(&self) -> Option<Range<u64>> {
        match self.source {
            Source::Range { start, size } => Some(start.0..start.add(size).0),
            Source::Segments { .. } => None,
        }
    }

    /// The mappings that lie wholly inside `range`.
    pub fn mappings_in(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let end = range.end;
        let mappings =
            self.mappings.range(range).map(|(&start, mapping)| start..start + mapping.size as u64);
        mappings.filter(move |mapping| mapping.end <= end)
    }

    /// The handle that is mapped at `address`, and where it starts.
    pub fn handle_at(&self, address: u64) -> Option<(u64, &Handle)> {
        let own = self.mappings.range(..=address).next_back();
        let alias = self.aliases.range(..=address).next_back();
        let alias = alias.map(|(start, alias)| (start, &self.mappings[&alias.home]));
        let (&start, mapping) = own.into_iter().chain(alias).max_by_key(|&(start, _)| start)?;
        Some((start, mapping.handle.as_ref()?)).filter(|_| address - start < mapping.size as u64)
    }

    fn insert(&mut self, start: u64, size: usize, handle: Option<Handle>) {
        self.mappings.insert(start, Mapping { size, handle, saved: None, aliases: 0 });
        self.ledger.add(size);
        self.reserved += size;
        self.peak = self.peak.max(self.reserved);
    }

    /// Makes handles of these sizes, for a request of `asked` bytes: all, or none.
    pub fn create(
        &mut self,
        sizes: impl Iterator<Item = usize>,
        asked: usize,
    ) -> Result<Vec<Handle>, Error> {
        let handles = sizes.inspect(|_| self.calls += 1).map(|size| self.context.create(size));
        handles.collect::<Result<_>>().map_err(|it| it.into_storage(self.context.device(), asked))
    }

    /// Puts new memory behind the addresses from `start`.
    ///
    /// # Safety
    ///
    /// The addresses are a hole in the pool's range.
    pub unsafe fn map_new(&mut self, start: u64, handle: Handle) -> Result<(), MapError> {
        // SAFETY: the caller's contract.
        unsafe { map(self.context, &self.devices, &mut self.calls, start, &handle) }?;
        self.insert(start, handle.size(), Some(handle));
        Ok(())
    }

    /// Unmaps addresses, and changes no table.
    ///
    /// # Safety
    ///
    /// All work that uses these addresses has completed.
    pub unsafe fn unmap(&mut self, start: u64, size: usize) -> Result<()> {
        self.calls += 1;
        // SAFETY: the caller's contract.
        unsafe { self.context.unmap(Address(start), size) }
    }

    /// Takes a segment that holds `asked` bytes, ready for any stream. Returns its start and its size.
    pub fn add_segment(&mut self, asked: usize) -> Result<(u64, usize), Error> {
        let (size, ledger) = (asked.next_multiple_of(self.granule), self.ledger());
        let _growing = ledger.admit(size, self.total).ok_or_else(|| self.shortage(asked))?;
        let start =
            self.take_segment(size).map_err(|it| it.into_storage(self.context.device(), asked))?;
        Ok((start, size))
    }

    fn take_segment(&mut self, size: usize) -> Result<u64> {
        let Source::Segments { pool, stream } = &self.source else {
            unreachable!("a range grows by mapping");
        };
        self.calls += 1;
        let start = pool.allocate(size, stream.as_ref())?;
        if let Err(error) = stream.as_ref().synchronize() {
            // SAFETY: nothing has used the segment.
            if unsafe { pool.free(start, stream.as_ref()) }.is_err() {
                self.orphans.push(start);
            }
            return Err(error);
        }
        self.insert(start.0, size, None);
        Ok(start.0)
    }

    /// Gives the mapping at `start` back to the driver, and says whether it has. It stays as it was if the
    /// driver fails, or if an alias would keep its memory.
    ///
    /// # Safety
    ///
    /// All work that uses the mapping has completed.
    pub unsafe fn release(&mut self, start: u64) -> bool {
        // SAFETY: the caller's contract.
        self.mappings[&start].aliases == 0 && unsafe { self.release_unaliased(start) }.is_ok()
    }

    /// # Safety
    ///
    /// As for [`release`](Self::release).
    unsafe fn release_unaliased(&mut self, start: u64) -> Result<()> {
        let size = self.mappings[&start].size;
        if self.range().is_some() && self.mappings[&start].handle.is_none() {
            self.mappings.remove(&start);
            (self.reserved, self.paused) = (self.reserved - size, self.paused - size);
            return Ok(());
        }
        match &self.source {
            // SAFETY: the caller's contract.
            Source::Range { .. } => unsafe { self.unmap(start, size) }?,
            Source::Segments { pool, stream } => {
                // SAFETY: as above.
                unsafe { pool.free(Address(start), stream.as_ref()) }?
            }
        }
        self.calls += 1;
        self.reserved -= size;
        self.ledger.remove(size);
        if let Some(Mapping { handle: Some(handle), .. }) = self.mappings.remove(&start) {
            // If this fails, dropping the handle tries once more.
            let _ = handle.release();
        }
        Ok(())
    }

    /// Has the driver's pool give up the segments that were released.
    pub fn flush(&mut self) {
        if let Source::Segments { pool, stream } = &self.source {
            self.calls += 1;
            // SAFETY: nothing has used these.
            self.orphans.retain(|&start| unsafe { pool.free(start, stream.as_ref()) }.is_err());
            // After a failure the driver's pool keeps them, and they serve the next segment.
            let _ = stream.as_ref().synchronize().and_then(|()| pool.trim(0));
        }
    }

    /// The other devices that may use the memory.
    pub fn peers(&self) -> &[u16] {
        &self.devices[1..]
    }

    pub fn is_open_to(&self, ordinal: u16) -> bool {
        self.devices.contains(&ordinal)
    }

    /// Lets another device use all memory, present and future.
    pub fn open_to(&mut self, ordinal: u16) -> Result<()> {
        match &self.source {
            Source::Segments { pool, .. } => pool.share_with(ordinal)?,
            Source::Range { .. } => {
                for (&start, mapping) in
                    self.mappings.iter().filter(|(_, mapping)| mapping.handle.is_some())
                {
                    self.calls += 1;
                    // SAFETY: the mapping is the pool's.
                    unsafe { self.context.set_access(Address(start), mapping.size, &[ordinal]) }?;
                }
                self.open_aliases_to(ordinal)?;
            }
        }
        self.devices.push(ordinal);
        Ok(())
    }

    /// Gives the addresses back, if nothing is mapped there.
    pub fn close(&mut self) {
        if let Source::Range { start, size } = self.source
            && self.mappings.is_empty()
        {
            // SAFETY: the range is the pool's. The driver refuses if a failed mapping remains.
            let _ = unsafe { self.context.unreserve(start, size) };
        }
    }
}

/// # Safety
///
/// The addresses from `start` are reserved by the caller, and not mapped.
unsafe fn map(
    context: Context,
    devices: &[u16],
    calls: &mut u64,
    start: u64,
    handle: &Handle,
) -> Result<(), MapError> {
    let (start, size) = (Address(start), handle.size());
    *calls += 2;
    // SAFETY: the caller's contract; and no work has seen the mapping that is undone.
    unsafe {
        context.map(start, handle).map_err(|error| MapError { error, still_mapped: false })?;
        context.set_access(start, size, devices).map_err(|error| {
            let still_mapped = context.unmap(start, size).is_err();
            MapError { error, still_mapped }
        })
    }
}
