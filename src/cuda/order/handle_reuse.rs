//! Streams that are destroyed with work pending, and the new streams that get their handles.
//!
//! Blocks that are known by pointer stay with a handle. So before a new stream takes over a dead one's
//! blocks, it waits for the work that the dead one had at its last free.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::key::HomeStream;
use crate::cuda::driver::{Event, Result, StreamRef};

/// The stream that last used some handle, and an event behind the handle's last free.
#[derive(Debug)]
struct Holder {
    id: u64,
    last_free: Event,
}

impl Holder {
    /// Makes `stream`, which has this `id`, the holder. If it was not, it waits for the last free.
    fn pass_to(&mut self, stream: StreamRef<'_>, id: u64) -> Result<()> {
        if self.id != id {
            stream.wait(&self.last_free)?;
            self.id = id;
        }
        Ok(())
    }
}

/// The holder of each handle. Its calls take a stream that is not capturing, and whose handle can be reused.
#[derive(Debug, Default)]
pub struct HandleReuse(Mutex<HashMap<HomeStream, Holder>>);

impl HandleReuse {
    fn holders(&self) -> MutexGuard<'_, HashMap<HomeStream, Holder>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Call it before an allocation on `stream`.
    pub fn note_allocation(&self, stream: StreamRef<'_>) -> Result<()> {
        let id = stream.id()?;
        let mut holders = self.holders();
        let holder = holders.get_mut(&HomeStream::of_handle(stream.handle()));
        holder.map_or(Ok(()), |holder| holder.pass_to(stream, id))
    }

    /// Call it before a free on `stream`.
    pub fn note_free(&self, stream: StreamRef<'_>) -> Result<()> {
        let id = stream.id()?;
        let mut holders = self.holders();
        let holder = match holders.entry(HomeStream::of_handle(stream.handle())) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Holder { id, last_free: Event::new(stream.context())? })
            }
        };
        // A stream that has allocated only in captures is not yet the holder.
        holder.pass_to(stream, id)?;
        holder.last_free.record(stream)
    }
}
