//! The real operating system: the calls that are the same on Linux and macOS.

use core::ptr::NonNull;
use core::time::Duration;

use super::caller::keeping_errno;
use super::{Backing, Blank, Extent, MoveError, Os, Room, native, pointer};

/// The running kernel.
#[derive(Clone, Copy, Debug, Default)]
pub struct Kernel;

/// Anonymous memory that the heuristic overcommit check leaves alone. Otherwise the heap's mappings
/// could merge into one that is larger than the machine, and `fork` would refuse to copy it.
const UNRESERVED: libc::c_int = libc::MAP_NORESERVE;

/// A new area is tried at one of this many places, which lie a 256th of the address space apart,
/// below where the kernel puts other mappings.
const PLACES: usize = 61;
/// Places tried before an area goes wherever the kernel likes.
const PLACE_ATTEMPTS: usize = 4;

pub(super) fn page_size() -> usize {
    // SAFETY: no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// # Safety
///
/// With `MAP_FIXED`, the caller owns the range.
unsafe fn mmap(addr: usize, len: usize, flags: libc::c_int) -> Option<Extent> {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the caller's contract.
    let mapped =
        keeping_errno(|| unsafe { libc::mmap(pointer(addr).cast(), len, access, flags, -1, 0) });
    (mapped != libc::MAP_FAILED).then(|| Extent { addr: mapped.expose_provenance(), len })
}

/// A mapping that is unmapped again unless it is kept.
pub(super) struct Mapping(pub Extent);

impl Mapping {
    pub fn new(len: usize) -> Option<Self> {
        Self::near(0, len, UNRESERVED)
    }

    fn near(hint: usize, len: usize, flags: libc::c_int) -> Option<Self> {
        // SAFETY: a hint replaces nothing.
        unsafe { mmap(hint, len, flags) }.map(Self)
    }

    pub fn keep(self) -> usize {
        core::mem::ManuallyDrop::new(self).0.addr
    }

    /// Keeps the first `len` bytes that start at a multiple of `align`.
    fn keep_aligned(self, len: usize, align: usize) -> usize {
        let end = self.0.addr + self.0.len;
        let start = self.keep();
        let addr = start.next_multiple_of(align);
        drop(Self(Extent { addr: start, len: addr - start }));
        drop(Self(Extent { addr: addr + len, len: end - (addr + len) }));
        addr
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.0.len > 0 {
            // SAFETY: `self` owns the range.
            unsafe { Kernel.unmap(self.0) }
        }
    }
}

// SAFETY: each method keeps its promise by the manual page of the call that it makes.
unsafe impl Os for Kernel {
    fn page_size(&self) -> usize {
        page_size()
    }

    fn create<T: Blank>(&self) -> Option<NonNull<T>> {
        const { assert!(align_of::<T>() <= 4096) };
        if cfg!(tensalloc_loom) {
            // Loom's atomics cannot be zeroed.
            return None;
        }
        let mapping = Mapping::new(size_of::<T>())?;
        // Metadata is touched here and there, and one touch must not cost 2 MiB.
        self.advise(mapping.0, Backing::Small);
        NonNull::new(pointer(mapping.keep()).cast())
    }

    unsafe fn destroy<T>(&self, metadata: NonNull<T>) {
        // SAFETY: the caller's contract.
        unsafe { self.unmap(Extent { addr: metadata.addr().get(), len: size_of::<T>() }) }
    }

    fn grants(&self, bytes: usize) -> bool {
        // Past the machine's size, ask the way glibc would.
        bytes <= keeping_errno(native::machine_memory) || Mapping::near(0, bytes, 0).is_some()
    }

    fn map(&self, len: usize, align: usize) -> Option<usize> {
        let anywhere = Mapping::new(len.checked_add(align)?)?;
        let top = anywhere.0.addr;
        // Gone first, so that under `ulimit -v` the two do not count together.
        drop(anywhere);
        // The kernel may give the same address each time, so the stack's and the size vary the place.
        let seed = (top ^ (&raw const top).addr() ^ len) / 16;
        (0..PLACE_ATTEMPTS)
            .map(|attempt| top - (1 + (seed + 17 * attempt) % PLACES) * (top / 256))
            .map(|place| place.next_multiple_of(align))
            .find(|&addr| self.map_at(Extent { addr, len }))
            .or_else(|| Some(Mapping::new(len + align)?.keep_aligned(len, align)))
    }

    fn map_at(&self, extent: Extent) -> bool {
        Mapping::near(extent.addr, extent.len, UNRESERVED)
            .filter(|mapping| mapping.0 == extent)
            .map(Mapping::keep)
            .is_some()
    }

    unsafe fn unmap(&self, extent: Extent) {
        // SAFETY: the caller's contract. A failure only leaves untouched addresses mapped.
        keeping_errno(|| unsafe { libc::munmap(pointer(extent.addr).cast(), extent.len) });
    }

    unsafe fn purge(&self, extent: Extent) -> bool {
        // SAFETY: the caller's contract.
        keeping_errno(|| unsafe { native::purge(extent) })
    }

    unsafe fn remap(&self, extent: Extent) -> bool {
        // SAFETY: the caller's contract.
        unsafe { mmap(extent.addr, extent.len, UNRESERVED | libc::MAP_FIXED) }.is_some()
    }

    fn advise(&self, extent: Extent, backing: Backing) -> bool {
        keeping_errno(|| native::advise(extent, backing))
    }

    unsafe fn move_pages(&self, from: Extent, to: usize) -> Result<(), MoveError> {
        // SAFETY: the caller's contract.
        keeping_errno(|| unsafe { native::move_pages(from, to) })
    }

    fn is_resident(&self, addr: usize) -> bool {
        let page = pointer(addr & !(page_size() - 1));
        let mut state = 0u8;
        // SAFETY: one page is asked about, and there is one byte for the answer.
        let status =
            keeping_errno(|| unsafe { libc::mincore(page.cast(), 1, (&raw mut state).cast()) });
        status == 0 && state & 1 != 0
    }

    fn spare_mappings(&self) -> usize {
        keeping_errno(native::spare_mappings)
    }

    fn room(&self) -> Option<Room> {
        keeping_errno(native::room)
    }

    fn now(&self) -> Duration {
        #[cfg(tensalloc_loom)]
        return Duration::ZERO;
        #[cfg(not(tensalloc_loom))]
        super::process::now()
    }

    #[cfg(target_arch = "x86_64")]
    unsafe fn zero_in_bulk(&self, extent: Extent) {
        use core::arch::x86_64::{__m128i, _mm_setzero_si128, _mm_sfence, _mm_stream_si128};
        const LINE: usize = 64;
        let end = extent.addr + extent.len;
        let first = extent.addr.next_multiple_of(LINE).min(end);
        let last = end - (end - first) % LINE;
        // SAFETY: the three parts make up `extent`, and each streamed store is aligned. The fence
        // orders those stores before whatever the caller does next.
        unsafe {
            self.zero(Extent { addr: extent.addr, len: first - extent.addr });
            self.zero(Extent { addr: last, len: end - last });
            for line in (first..last).step_by(LINE).map(|line| pointer(line).cast::<__m128i>()) {
                (0..4).for_each(|part| _mm_stream_si128(line.add(part), _mm_setzero_si128()));
            }
            _mm_sfence();
        }
    }

    fn current_thread(&self) -> u64 {
        native::current_thread()
    }

    fn has_exited(&self, thread: u64) -> bool {
        keeping_errno(|| native::has_exited(thread))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bulk_zeros_cover_their_extent_and_no_more() {
        for (start, len) in (0..=64).flat_map(|start| (0..200).map(move |len| (start, len))) {
            let mut bytes = [1u8; 300];
            let addr = bytes.as_mut_ptr().expose_provenance() + start;
            // SAFETY: the extent lies in `bytes`.
            unsafe { Kernel.zero_in_bulk(Extent { addr, len }) };
            let expected = core::array::from_fn(|at| u8::from(!(start..start + len).contains(&at)));
            assert_eq!(bytes, expected, "{len} bytes from {start}");
        }
    }

    #[test]
    fn no_call_changes_errno() {
        let (from, to) = (Mapping::new(page_size()).unwrap(), Mapping::new(page_size()).unwrap());
        let unaligned = Extent { addr: from.0.addr + 1, len: 1 };
        let no_thread = Kernel.current_thread() | 0xff_ffff;
        // SAFETY: the pages are this test's, and the kernel refuses an address inside one.
        let calls: [(&str, &dyn Fn()); 10] = unsafe {
            [
                ("grants", &|| _ = Kernel.grants(1 << 62)),
                ("map", &|| _ = Kernel.map(1 << 62, page_size())),
                ("unmap", &|| Kernel.unmap(unaligned)),
                ("purge", &|| _ = Kernel.purge(unaligned)),
                ("remap", &|| _ = Kernel.remap(unaligned)),
                ("advise", &|| _ = Kernel.advise(unaligned, Backing::Small)),
                ("move_pages", &|| _ = Kernel.move_pages(from.0, to.0.addr)),
                ("is_resident", &|| _ = Kernel.is_resident(0)),
                ("room", &|| _ = Kernel.room()),
                ("has_exited", &|| _ = Kernel.has_exited(no_thread)),
            ]
        };
        for (name, call) in calls {
            errno::set_errno(errno::Errno(libc::EDOM));
            call();
            assert_eq!(errno::errno().0, libc::EDOM, "{name}");
        }
    }
}
