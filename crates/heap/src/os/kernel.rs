//! The real operating system: what is the same on every back end.

use core::ptr::NonNull;

use super::intercept::{self, Call};
use super::mapping::{self, Mapping, page_size};
use super::{Backing, Blank, Extent, MoveError, Os, Room, native, pointer};

/// The running kernel.
#[derive(Clone, Copy, Debug, Default)]
pub struct Kernel;

/// A new area is tried at one of this many places, which lie a 256th of the address space apart,
/// below where the kernel puts other mappings.
const PLACES: usize = 61;
/// Places tried before an area goes wherever the kernel likes.
const PLACE_ATTEMPTS: usize = 4;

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
        drop(Mapping(Extent { addr: metadata.addr().get(), len: size_of::<T>() }));
    }

    fn grants(&self, bytes: usize) -> bool {
        // Past the machine's size, ask the way glibc would.
        bytes <= native::machine_memory() || Mapping::reserved(bytes).is_some()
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
        Mapping::at(extent).map(Mapping::keep).is_some()
    }

    fn map_apart(&self, len: usize) -> Option<usize> {
        Mapping::reserved(len).map(Mapping::keep)
    }

    unsafe fn resize(&self, extent: Extent, len: usize) -> Option<usize> {
        // SAFETY: the caller's contract.
        unsafe { native::resize(extent, len) }
    }

    unsafe fn unmap(&self, extent: Extent) {
        if intercept::before(Call::Unmap).is_ok() {
            // SAFETY: the caller's contract. A failure only leaves the addresses mapped.
            unsafe { native::unmap(extent) }
        }
    }

    unsafe fn purge(&self, extent: Extent) -> bool {
        // SAFETY: the caller's contract.
        unsafe { native::purge(extent) }
    }

    unsafe fn remap(&self, extent: Extent) -> bool {
        // SAFETY: the caller's contract.
        unsafe { mapping::replace(extent) }
    }

    fn advise(&self, extent: Extent, backing: Backing) -> bool {
        native::advise(extent, backing)
    }

    unsafe fn move_pages(&self, from: Extent, to: usize) -> Result<(), MoveError> {
        // SAFETY: the caller's contract.
        unsafe { native::move_pages(from, to) }
    }

    #[cfg(linux_back_end)]
    fn scan(&self, extent: Extent, visit: impl FnMut(usize, super::Presence)) -> bool {
        native::scan(extent, visit).is_some()
    }

    #[cfg(linux_back_end)]
    fn data_probe(&self) -> impl FnMut(usize) -> Option<bool> {
        native::data_probe()
    }

    #[cfg(linux_back_end)]
    fn is_blank(&self, extent: Extent) -> bool {
        native::is_blank(extent)
    }

    #[cfg(linux_back_end)]
    fn anonymous_memory(&self) -> Option<usize> {
        native::anonymous_memory()
    }

    #[cfg(linux_back_end)]
    fn split(&self, part: Extent) {
        native::split(part);
    }

    #[cfg(linux_back_end)]
    fn fence_all_threads(&self) -> bool {
        native::fence_all_threads()
    }

    fn allows_release(&self) -> bool {
        native::hooks::allow_release()
    }

    fn is_mapped(&self, extent: Extent) -> bool {
        native::is_mapped(extent)
    }

    fn address_limit(&self) -> Option<usize> {
        native::address_limit()
    }

    fn spare_mappings(&self) -> usize {
        native::spare_mappings()
    }

    fn room(&self) -> Option<Room> {
        native::room()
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
        native::has_exited(thread)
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
                ("data_probe", &|| _ = Kernel.data_probe()(4096)),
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
