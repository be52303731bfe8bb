//! The process's pool of pinned memory for PyTorch's tensors.

use core::alloc::Layout;
use std::sync::OnceLock;

use tensalloc::cuda::PinnedPool;
use tensalloc::internal::cuda::PinnedBlock;
use tensalloc::storage::Error;

/// Direct I/O needs a buffer to start at a page, as PyTorch's own larger blocks do.
const PAGE: usize = 4096;

/// Kernels read pinned memory too, and are written for the alignment of a GPU's blocks.
const LEAST_ALIGN: usize = 512;

static POOL: OnceLock<PinnedPool> = OnceLock::new();

pub fn existing() -> Option<&'static PinnedPool> {
    POOL.get()
}

/// The first call makes the pool, in the context of the GPU `ordinal`. Every GPU can use its blocks.
pub fn allocate(ordinal: u16, size: usize) -> Result<PinnedBlock, Error> {
    let pool = match existing() {
        Some(pool) => pool,
        None => PinnedPool::shared_with_children(ordinal).map(|made| POOL.get_or_init(|| made))?,
    };
    let align = if size < PAGE { LEAST_ALIGN } else { PAGE };
    let layout = Layout::from_size_align(size, align);
    PinnedBlock::new(pool, layout.map_err(|_| Error::InvalidLayout { size, align })?)
}
