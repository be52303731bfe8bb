//! Taking the memory from behind addresses that stay in use, and putting new memory there.

use core::ptr::NonNull;
use std::thread;

use memmap2::MmapMut;

use super::{Memory, map};
use crate::Device;
use crate::cuda::driver::{Address, Handle, OwnedStream};
use crate::storage::{Error, OutOfMemory};

/// One end of a copy.
type End = (Device, NonNull<u8>);

fn on_host(bytes: &mut MmapMut) -> End {
    (Device::Host, NonNull::from(&mut bytes[..]).cast())
}

fn on_device(stream: &OwnedStream, start: u64) -> End {
    (
        stream.as_ref().context().device(),
        Address(start).as_ptr().expect("no device address is null"),
    )
}

/// # Safety
///
/// Both ends have `len` bytes, which nothing else is using.
unsafe fn copy(stream: &OwnedStream, from: End, to: End, len: usize) -> Result<(), Error> {
    // SAFETY: the caller's contract; and no work is left on return, even after a failure.
    unsafe { stream.as_ref().copy(from, to, len) }?;
    Ok(stream.as_ref().synchronize().inspect_err(|_| outlast(stream))?)
}

/// Returns once `stream` has no work left, after a wait for it has failed.
///
/// The device's lock is held, and a host callback on another stream may be waiting for it. So this waits for
/// the whole device only if the driver answers no question about the stream.
fn outlast(stream: &OwnedStream) {
    if stream.as_ref().synchronize().is_ok() {
        return;
    }
    loop {
        match stream.as_ref().is_idle() {
            Ok(true) => return,
            Ok(false) => thread::yield_now(),
            Err(_) => return stream.as_ref().finish().unwrap_or_default(),
        }
    }
}

impl Memory {
    /// Whether no mapping is paused.
    pub fn is_whole(&self) -> bool {
        self.paused == 0 && self.aliases.values().all(|alias| alias.is_mapped)
    }

    /// Gives every mapping's memory back to the driver. If the contents cannot all be saved, none is.
    ///
    /// # Safety
    ///
    /// The memory is mapped into a range, and all work that uses it has completed.
    pub unsafe fn pause(&mut self, keep: bool) -> Result<(), Error> {
        let stream = OwnedStream::new(self.context)?;
        let save = |start, size| {
            let mut saved =
                MmapMut::map_anon(size).map_err(|_| OutOfMemory::new(Device::Host, size))?;
            // SAFETY: the caller's contract.
            unsafe { copy(&stream, on_device(&stream, start), on_host(&mut saved), size) }
                .map(|()| saved)
        };
        let mapped = self.mappings.iter().filter(|(_, mapping)| mapping.handle.is_some());
        let saves = mapped.map(|(&start, mapping)| {
            keep.then(|| save(start, mapping.size)).transpose().map(|saved| (start, saved))
        });
        let saves = saves.collect::<Result<Vec<_>, _>>()?;
        // SAFETY: the caller's contract.
        unsafe { self.pause_aliases() }?;
        for (start, saved) in saves {
            let mapping = self.mappings.get_mut(&start).expect("it has just been saved");
            self.calls += 2;
            // SAFETY: the caller's contract.
            unsafe { self.context.unmap(Address(start), mapping.size) }?;
            // If this fails, dropping the handle tries once more.
            let _ = mapping.handle.take().map(Handle::release);
            mapping.saved = saved;
            self.paused += mapping.size;
            self.ledger.remove(mapping.size);
        }
        Ok(())
    }

    /// Puts new memory behind every paused mapping, with any contents that were kept. If that does not all
    /// fit, nothing changes. After another failure, each mapping is either whole again or as it was.
    pub fn resume(&mut self) -> Result<(), Error> {
        let (context, wanted, ledger) = (self.context, self.paused, self.ledger.clone());
        let stream = OwnedStream::new(context)?;
        let _growing = ledger.admit(wanted, self.total).ok_or_else(|| self.shortage(wanted))?;
        let sizes: Vec<_> =
            self.mappings.values().filter(|it| it.handle.is_none()).map(|it| it.size).collect();
        let handles = self.create(sizes.into_iter(), wanted)?;

        let paused = self.mappings.iter_mut().filter(|(_, mapping)| mapping.handle.is_none());
        for ((&start, mapping), handle) in paused.zip(handles) {
            let mut restore = || {
                // SAFETY: the addresses are the mapping's, and no work uses them before the resume returns.
                unsafe {
                    map(context, &self.devices, &mut self.calls, start, &handle)
                        .map_err(|it| it.error)?;
                    let to = on_device(&stream, start);
                    mapping
                        .saved
                        .as_mut()
                        .map_or(Ok(()), |saved| copy(&stream, on_host(saved), to, handle.size()))
                }
            };
            // An earlier attempt may have failed to undo its mapping. Unmapping a hole does nothing.
            // SAFETY: as above.
            let unmap = || unsafe { context.unmap(Address(start), handle.size()) };
            unmap()?;
            restore().inspect_err(|_| _ = unmap())?;
            (mapping.handle, mapping.saved) = (Some(handle), None);
            self.paused -= mapping.size;
            ledger.add(mapping.size);
        }
        Ok(self.resume_aliases()?)
    }
}
