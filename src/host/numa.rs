//! Blocks whose pages stay on one NUMA node.

use core::alloc::Layout;
use core::ffi::{c_uint, c_ulong};
use core::ptr::{self, NonNull};
use std::io;

use crate::Device;
use crate::storage::{Allocator, Block, Error, OutOfMemory, Stream, Usage};
use crate::sync::{AtomicUsize, Relaxed};

/// The most nodes that Linux can be configured for.
const MAX_NODES: usize = 1024;
const WORD_BITS: usize = c_ulong::BITS as usize;

/// Binds each block to a NUMA node. Linux only.
///
/// A binding would outlive a block of the heap, so each block is a mapping of its own: it costs
/// system calls and whole pages. Put a [`Cache`](super::Cache) around it to reuse them.
///
/// Under `mlockall(MCL_FUTURE)` the kernel places the pages before they are bound, unless
/// `MCL_ONFAULT` is given too.
///
/// ```no_run
/// use tensalloc::host::{Cache, Numa};
///
/// let node_0 = Cache::new(Numa::node(0)?, 1 << 30);
/// let weights = tensalloc::Storage::builder().allocator(node_0).zeroed(64 << 20)?;
/// # Ok::<(), tensalloc::storage::Error>(())
/// ```
#[derive(Debug)]
pub struct Numa {
    /// `None` for the node of whichever thread allocates.
    node: Option<u32>,
    page: usize,
    mapped: AtomicUsize,
}

impl Numa {
    /// Binds to `node`. Fails if there is no such node, or this process may not bind memory.
    pub fn node(node: u32) -> Result<Self, Error> {
        Self::tried(Some(node))
    }

    /// Binds each block to the node that the allocating thread is running on. Fails if this process
    /// may not bind memory.
    pub fn local() -> Result<Self, Error> {
        Self::tried(None)
    }

    fn tried(node: Option<u32>) -> Result<Self, Error> {
        // SAFETY: `sysconf` has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let numa = Self { node, page, mapped: AtomicUsize::new(0) };
        let block = numa.allocate(Layout::new::<u8>(), &Stream::DEFAULT)?;
        // SAFETY: just allocated.
        unsafe { numa.deallocate(block, &Stream::DEFAULT) };
        Ok(numa)
    }

    fn mapped_len(&self, layout: Layout) -> usize {
        layout.size().max(1).next_multiple_of(self.page)
    }

    /// Zeroed pages for `layout`.
    fn map(&self, layout: Layout) -> io::Result<NonNull<u8>> {
        let (len, slack) = (self.mapped_len(layout), layout.align().saturating_sub(self.page));
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new mapping, wherever the kernel likes.
        let base = unsafe {
            libc::mmap(ptr::null_mut(), len.saturating_add(slack), protection, flags, -1, 0)
        };
        let Some(base) = NonNull::new(base.cast::<u8>()).filter(|_| base != libc::MAP_FAILED)
        else {
            return Err(io::Error::last_os_error());
        };
        let lead = base.addr().get().wrapping_neg() % layout.align();
        // SAFETY: `lead` is at most `slack`, and nothing uses the ends that are cut off.
        unsafe {
            unmap(base, lead);
            unmap(base.add(lead + len), slack - lead);
            Ok(base.add(lead))
        }
    }
}

/// # Safety
///
/// The pages are ours, and unused.
unsafe fn unmap(start: NonNull<u8>, len: usize) {
    let start = start.as_ptr().cast();
    // SAFETY: the caller's contract.
    unsafe {
        if len != 0 && libc::munmap(start, len) != 0 {
            // Splitting a mapping fails at `vm.max_map_count`. The memory can still go back.
            libc::madvise(start, len, libc::MADV_DONTNEED);
        }
    }
}

fn current_node() -> io::Result<u32> {
    let (mut node, null): (c_uint, _) = (0, ptr::null_mut::<c_uint>());
    // SAFETY: the kernel writes one integer to `node`, and skips the null arguments.
    match unsafe { libc::syscall(libc::SYS_getcpu, null, &raw mut node, null) } {
        0 => Ok(node),
        _ => Err(io::Error::last_os_error()),
    }
}

fn bind(start: NonNull<u8>, len: usize, node: u32) -> io::Result<()> {
    let mut nodes: [c_ulong; MAX_NODES / WORD_BITS] = [0; MAX_NODES / WORD_BITS];
    let word = nodes.get_mut(node as usize / WORD_BITS).ok_or(io::ErrorKind::InvalidInput)?;
    *word = 1 << (node as usize % WORD_BITS);
    // The kernel reads one bit fewer than it is told.
    let (policy, bits) = (libc::MPOL_BIND as c_ulong, MAX_NODES + 1);
    // SAFETY: `nodes` holds the bits that are read, and a policy changes no contents.
    match unsafe {
        libc::syscall(libc::SYS_mbind, start.as_ptr(), len, policy, nodes.as_ptr(), bits, 0usize)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn explain(cause: io::Error, action: core::fmt::Arguments<'_>, layout: Layout) -> Error {
    let advice = match cause.kind() {
        io::ErrorKind::OutOfMemory => return OutOfMemory::new(Device::Host, layout.size()).into(),
        io::ErrorKind::InvalidInput => {
            "; `numactl --show` lists the nodes that this process may use"
        }
        io::ErrorKind::PermissionDenied => "; a container may need CAP_SYS_NICE",
        io::ErrorKind::Unsupported => "; this kernel has no NUMA support",
        _ => "",
    };
    Error::Backend(Box::new(io::Error::new(
        cause.kind(),
        format!("cannot {action}: {cause}{advice}"),
    )))
}

// SAFETY: each block is a private mapping of its own, aligned as asked.
unsafe impl Allocator for Numa {
    fn allocate(&self, layout: Layout, _: &Stream) -> Result<Block, Error> {
        let node = self.node.map_or_else(current_node, Ok);
        let node = node.map_err(|cause| {
            explain(cause, format_args!("find this thread's NUMA node"), layout)
        })?;
        let len = self.mapped_len(layout);
        let start = self
            .map(layout)
            .map_err(|cause| explain(cause, format_args!("map {len} bytes"), layout))?;
        if let Err(cause) = bind(start, len, node) {
            // SAFETY: just mapped.
            unsafe { unmap(start, len) };
            return Err(explain(cause, format_args!("bind memory to NUMA node {node}"), layout));
        }
        self.mapped.fetch_add(len, Relaxed);
        Ok(Block::new(start, layout))
    }

    fn allocate_zeroed(&self, layout: Layout, stream: &Stream) -> Result<Block, Error> {
        self.allocate(layout, stream)
    }

    unsafe fn deallocate(&self, block: Block, _: &Stream) {
        let len = self.mapped_len(block.layout());
        // SAFETY: the caller's contract.
        unsafe { unmap(block.start(), len) };
        self.mapped.fetch_sub(len, Relaxed);
    }

    fn usage(&self) -> Usage {
        Usage::new(self.mapped.load(Relaxed), 0)
    }
}
