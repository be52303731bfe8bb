//! A device storage, and the order of the streams that use it.
//!
//! The storage's allocator orders the streams that outlive the use: the storage's own, the default
//! one and the pools'. Any other is a visitor. It waits for the storage's stream on arrival, and
//! that stream waits for it before the bytes are written, shown to other code or freed.

use core::mem::ManuallyDrop;
use std::borrow::Cow;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::{CudaStream, SyncOnDrop};

use crate::Storage;
use crate::cuda::driver::{self, Context, Event, StreamRef};
use crate::cuda::interop::visits::Visits;
use crate::cuda::interop::{locked, streams, unless_forked};
use crate::cuda::pool::{driver_stream, of_cudarc};
use crate::storage::{Access, Error, Stream};

pub struct Tracked {
    /// Dropped only once the visitors have been waited for.
    storage: ManuallyDrop<Storage>,
    pub context: Context,
    guests: Mutex<Guests>,
}

#[derive(Default)]
struct Guests {
    visits: Visits,
    /// Other devices that may be reading, on streams unknown. cudarc's copy between devices names
    /// the source's stream to the source, and then runs on the destination's.
    peers: Vec<Context>,
}

/// The storage, as its visitors see it.
#[derive(Clone, Copy)]
struct Home<'a> {
    storage: &'a Storage,
    context: Context,
}

impl<'a> Home<'a> {
    fn is_foreign(self) -> bool {
        self.storage.allocator().is_none()
    }

    /// What the allocator knows `stream` as, if it can be told of it.
    fn recognise(self, stream: &CudaStream) -> Result<Option<Cow<'a, Stream>>, Error> {
        let own = self.storage.stream();
        Ok(if self.is_foreign() || !self.context.is(stream.context()) {
            None
        } else if driver_stream(self.context, own)?.is(stream) {
            Some(Cow::Borrowed(own))
        } else if stream.cu_stream().is_null() {
            Some(Cow::Owned(Stream::DEFAULT))
        } else {
            streams::of_pool(stream).map(Cow::Owned)
        })
    }

    fn visitor<'s>(self, stream: &'s CudaStream) -> Result<StreamRef<'s>, Error> {
        let stream = of_cudarc(stream, self.context)?;
        match stream.is_capturing()? {
            true => {
                Err(Error::Unsupported("capturing memory that its pool cannot keep for the graph"))
            }
            false => Ok(stream),
        }
    }

    /// The storage's stream, ordered after every use that the allocator knows of.
    fn stream(self) -> Result<StreamRef<'a>, Error> {
        let own = self.storage.stream();
        let stream = driver_stream(self.context, own)?;
        if !self.is_foreign() {
            self.storage.record_use(own)?;
        }
        Ok(stream)
    }

    fn admit(self, visitor: StreamRef<'_>) -> Result<(), Error> {
        streams::order(visitor, self.stream()?)
    }

    /// Another framework writes on the storage's stream and tells nobody, so every use must follow it.
    fn readmit(self, visitor: StreamRef<'_>) -> Result<(), Error> {
        if self.storage.access().others_may_write() { self.admit(visitor) } else { Ok(()) }
    }

    /// Puts whatever is done with the storage from now on after `event`.
    fn wait(self, event: &Event) -> driver::Result<()> {
        let on_device = || -> Result<bool, Error> {
            // A foreign owner frees in no stream's order, and a capture cannot wait for the event.
            if self.is_foreign()
                || driver_stream(self.context, self.storage.stream())?.is_capturing()?
            {
                return Ok(false);
            }
            self.stream()?.wait_outside_capture(event)?;
            Ok(true)
        };
        if on_device().unwrap_or(false) { Ok(()) } else { event.synchronize() }
    }
}

impl Guests {
    fn settle(&mut self, home: Home<'_>) -> driver::Result<()> {
        self.peers.iter().try_for_each(|peer| peer.synchronize())?;
        self.peers.clear();
        self.visits.settle(|event| home.wait(event))
    }
}

impl Tracked {
    pub fn new(storage: Storage, context: Context) -> Self {
        Self { storage: ManuallyDrop::new(storage), context, guests: Mutex::default() }
    }

    pub fn address(&self) -> u64 {
        self.storage.as_ptr().addr() as u64
    }

    pub fn len(&self) -> usize {
        self.storage.len()
    }

    fn home(&self) -> Home<'_> {
        Home { storage: &self.storage, context: self.context }
    }

    fn split(&mut self) -> (Home<'_>, &mut Guests) {
        let guests = self.guests.get_mut().unwrap_or_else(PoisonError::into_inner);
        (Home { storage: &self.storage, context: self.context }, guests)
    }

    /// The storage, whose uses from now on follow every write.
    pub fn storage(&self) -> Result<&Storage, Error> {
        unless_forked()?;
        locked(&self.guests).visits.settle_write(|event| self.home().wait(event))?;
        Ok(&self.storage)
    }

    /// The storage, whose uses and release from now on follow every use.
    pub fn settled(&mut self) -> Result<&Storage, Error> {
        let (home, guests) = self.split();
        guests.settle(home)?;
        Ok(&self.storage)
    }

    /// Notes that cudarc may be about to read on another device, if it is in that device's context.
    pub fn expect_peer(&self) -> Result<(), Error> {
        if let Some(peer) = self.context.other_current()? {
            let peers = &mut locked(&self.guests).peers;
            peers.extend(Some(peer).filter(|peer| !peers.contains(peer)));
        }
        Ok(())
    }

    /// Prepares for a read that is queued on `stream` while the result lives.
    pub fn read<'a>(&'a self, stream: &'a CudaStream) -> Result<SyncOnDrop<'a>, Error> {
        unless_forked()?;
        if self.storage.is_empty() {
            return Ok(SyncOnDrop::Sync(None));
        }
        let home = self.home();
        if let Some(known) = home.recognise(stream)? {
            let storage = self.storage()?;
            match storage.allocator().zip(storage.block()) {
                // SAFETY: that allocator made the block.
                Some((allocator, block)) if !storage.access().others_may_write() => unsafe {
                    allocator.record_read(block, &known)?;
                },
                _ => storage.record_use(&known)?,
            }
            return Ok(SyncOnDrop::Sync(None));
        }
        let visitor = home.visitor(stream)?;
        home.readmit(visitor)?;
        let marker = locked(&self.guests).visits.read(visitor, || home.admit(visitor))?;
        // SAFETY: whatever removes a marker needs `&mut self`.
        Ok(unsafe { &*marker }.guard(visitor))
    }

    /// Copies the bytes if they are shared or read-only. Bytes that another framework writes too are
    /// written where they are.
    pub fn make_writable(&mut self) -> Result<(), Error> {
        let in_place = match self.storage.access() {
            Access::Shared => true,
            access => access == Access::Exclusive && self.storage.is_unique(),
        };
        if !in_place && !self.storage.is_empty() {
            unless_forked()?;
            self.settled()?;
            self.storage.make_unique()?;
        }
        Ok(())
    }

    /// Prepares for a write likewise, and gives the address: shared bytes are copied first.
    pub fn write<'a>(&'a mut self, stream: &'a CudaStream) -> Result<(u64, SyncOnDrop<'a>), Error> {
        unless_forked()?;
        if self.storage.is_empty() {
            return Ok((self.address(), SyncOnDrop::Sync(None)));
        }
        self.make_writable()?;
        let address = self.address();
        let (home, guests) = self.split();
        if let Some(known) = home.recognise(stream)? {
            guests.settle(home)?;
            home.storage.record_use(&known)?;
            return Ok((address, SyncOnDrop::Sync(None)));
        }
        let visitor = home.visitor(stream)?;
        home.readmit(visitor)?;
        if !guests.peers.is_empty() {
            guests.settle(home)?;
        }
        Ok((address, guests.visits.write(visitor, || home.admit(visitor))?.guard(visitor)))
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        // Memory that may still be in use leaks.
        if self.settled().is_ok() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.storage) };
        }
    }
}
