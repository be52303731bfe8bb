//! Further mappings of handles, at other addresses than their own.

use core::ops::Range;

use super::{MapError, Memory, map};
use crate::cuda::driver::{Address, Result};

#[derive(Debug)]
pub struct Alias {
    /// Where the handle's own mapping starts.
    pub home: u64,
    /// False while the memory is paused.
    pub is_mapped: bool,
}

impl Memory {
    /// Reserves `size` bytes of addresses outside the pool's range, for aliases.
    pub fn reserve_outside(&mut self, size: usize) -> Result<Range<u64>> {
        self.calls += 1;
        self.context.reserve(size, self.granule).map(|start| start.0..start.add(size).0)
    }

    /// Undoes [`reserve_outside`](Self::reserve_outside).
    ///
    /// # Safety
    ///
    /// That call returned `range`, and nothing is mapped there.
    pub unsafe fn unreserve_outside(&mut self, range: Range<u64>) -> Result<()> {
        self.calls += 1;
        // SAFETY: the caller's contract.
        unsafe { self.context.unreserve(Address(range.start), (range.end - range.start) as usize) }
    }

    /// Maps the handle whose own mapping starts at `home` at `at` too. If that fails and is `still_mapped`,
    /// the alias exists, and can only be removed.
    ///
    /// # Safety
    ///
    /// The addresses from `at` are reserved by the pool, and nothing is mapped there.
    pub unsafe fn add_alias(&mut self, home: u64, at: u64) -> Result<(), MapError> {
        let mapping = self.mappings.get_mut(&home).expect("a mapping starts there");
        let handle = mapping.handle.as_ref().expect("only handles have aliases");
        // SAFETY: the caller's contract.
        let mapped = unsafe { map(self.context, &self.devices, &mut self.calls, at, handle) };
        if mapped.as_ref().err().is_none_or(|error| error.still_mapped) {
            mapping.aliases += 1;
            self.aliases.insert(at, Alias { home, is_mapped: true });
        }
        mapped
    }

    /// Unmaps the aliases that start in `range`, up to the first failure.
    ///
    /// # Safety
    ///
    /// All work that uses these addresses has completed.
    pub unsafe fn remove_aliases(&mut self, range: Range<u64>) -> Result<()> {
        while let Some((&at, &Alias { home, .. })) = self.aliases.range(range.clone()).next() {
            // SAFETY: the caller's contract. Unmapping a paused alias does nothing.
            unsafe { self.unmap(at, self.mappings[&home].size) }?;
            self.aliases.remove(&at);
            self.mappings.get_mut(&home).expect("an alias keeps its mapping").aliases -= 1;
        }
        Ok(())
    }

    pub(super) fn open_aliases_to(&mut self, ordinal: u16) -> Result<()> {
        for (&at, alias) in self.aliases.iter().filter(|(_, alias)| alias.is_mapped) {
            self.calls += 1;
            let size = self.mappings[&alias.home].size;
            // SAFETY: the mapping is the pool's.
            unsafe { self.context.set_access(Address(at), size, &[ordinal]) }?;
        }
        Ok(())
    }

    /// Unmaps every alias, and remembers it.
    ///
    /// # Safety
    ///
    /// All work that uses the memory has completed.
    pub(super) unsafe fn pause_aliases(&mut self) -> Result<()> {
        for (&at, alias) in self.aliases.iter_mut().filter(|(_, alias)| alias.is_mapped) {
            self.calls += 1;
            // SAFETY: the caller's contract.
            unsafe { self.context.unmap(Address(at), self.mappings[&alias.home].size) }?;
            alias.is_mapped = false;
        }
        Ok(())
    }

    /// Maps the paused aliases again, once every handle is back.
    pub(super) fn resume_aliases(&mut self) -> Result<()> {
        for (&at, alias) in self.aliases.iter_mut().filter(|(_, alias)| !alias.is_mapped) {
            let handle = self.mappings[&alias.home].handle.as_ref().expect("it has been resumed");
            // SAFETY: the addresses are the alias's, and no work uses them before the resume returns.
            unsafe {
                // An earlier attempt may have failed to undo its mapping.
                self.context.unmap(Address(at), handle.size())?;
                map(self.context, &self.devices, &mut self.calls, at, handle)
                    .map_err(|it| it.error)?;
            }
            alias.is_mapped = true;
        }
        Ok(())
    }
}
