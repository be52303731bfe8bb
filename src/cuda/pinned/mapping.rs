//! The memory that a chunk registers.

use std::io;

use memmap2::MmapMut;

/// What the child of a fork gets of pinned memory.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Inherited {
    /// A copy of its own. The kernel makes that during the fork, since pinned pages cannot be copied on write.
    #[default]
    Copied,
    /// The parent's very pages, as with `cudaHostAlloc`. So a data loader's workers cost no memory.
    Shared,
}

pub fn map(len: usize, inherited: Inherited) -> io::Result<MmapMut> {
    #[cfg(target_os = "linux")]
    if inherited == Inherited::Shared {
        // A shared mapping of this device is anonymous memory.
        let zeros = std::fs::File::options().read(true).write(true).open("/dev/zero")?;
        // SAFETY: nothing else has the memory behind it.
        return unsafe { memmap2::MmapOptions::new().len(len).map_mut(&zeros) };
    }
    let mapping = MmapMut::map_anon(len)?;
    #[cfg(target_os = "linux")]
    let _ = mapping.advise(memmap2::Advice::HugePage);
    Ok(mapping)
}
