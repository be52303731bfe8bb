//! The ELF modules that the loader has mapped. Finding one takes the loader's lock.

use core::ffi::{c_int, c_void};
use core::ops::Range;

/// A program or library that is never unloaded.
#[derive(Clone, Copy)]
pub struct Module {
    /// What the loader added to the addresses in the file.
    pub base: usize,
    pub headers: &'static [libc::Elf64_Phdr],
    /// How many modules were loaded before it. The loader looks for symbols in that order.
    pub rank: usize,
}

impl Module {
    /// The C library. In a static program that is the program.
    pub fn libc() -> Option<Self> {
        // No wrapper replaces this function.
        Self::containing(libc::__errno_location as *const () as usize)
    }

    /// The module that holds this code.
    pub fn own() -> Option<Self> {
        Self::containing(Self::own as *const () as usize)
    }

    fn containing(addr: usize) -> Option<Self> {
        type Search = (usize, usize, Option<Module>);
        unsafe extern "C" fn visit(
            info: *mut libc::dl_phdr_info,
            _: usize,
            search: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader describes a mapped module, and `search` is the one below. The
            // module is kept only if it is one of the two that are never unloaded.
            let (headers, base, (addr, rank, found)) = unsafe {
                let headers =
                    core::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
                (headers, (*info).dlpi_addr as usize, &mut *search.cast::<Search>())
            };
            let module = Module { base, headers, rank: *rank };
            *rank += 1;
            *found = module.segment_of(*addr).map(|_| module);
            found.is_some().into()
        }
        let mut search: Search = (addr, 0, None);
        // SAFETY: `visit` is given the state that it expects.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.2
    }

    /// The addresses that `header` describes.
    pub fn range(self, header: &libc::Elf64_Phdr) -> Range<usize> {
        let start = self.base.wrapping_add(header.p_vaddr as usize);
        start..start + header.p_memsz as usize
    }

    /// The loaded segment that holds `addr`, if this module has one.
    pub fn segment_of(self, addr: usize) -> Option<&'static libc::Elf64_Phdr> {
        let mut loaded = self.headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
        loaded.find(|header| self.range(header).contains(&addr))
    }
}
