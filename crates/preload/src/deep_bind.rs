//! Points libc's own symbols for the malloc family at this library.
//!
//! A library that is opened with `RTLD_DEEPBIND`, as PHP opens its extensions, looks in libc before it
//! looks here, and so does `dlsym` on libc's handle. It would then pass this heap's blocks to glibc's
//! `free`. glibc no longer has hooks to catch that, so the entries of its symbol table are rewritten,
//! in this process's private copy.

use core::ffi::{CStr, c_char};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use core::{ptr, slice};

use libc::Elf64_Sym;
use tensalloc::internal::global::{Module, keeping_errno};
use tensalloc_heap::on_load::on_load;

use crate::malloc::page_size;

/// What glibc's allocator defines, each with or without the prefix `__libc_`.
const FAMILY: [&str; 20] = [
    "malloc",
    "calloc",
    "realloc",
    "reallocarray",
    "free",
    "cfree",
    "free_sized",
    "free_aligned_sized",
    "memalign",
    "aligned_alloc",
    "posix_memalign",
    "valloc",
    "pvalloc",
    "malloc_usable_size",
    "malloc_trim",
    "mallinfo",
    "mallinfo2",
    "mallopt",
    "malloc_stats",
    "malloc_info",
];

/// A module's dynamic symbols, found through its GNU hash table.
struct Symbols {
    entries: *mut Elf64_Sym,
    names: *const c_char,
    buckets: &'static [u32],
    /// The hash of each entry from `first_hashed` on. The lowest bit ends a bucket.
    hashes: *const u32,
    first_hashed: usize,
}

impl Symbols {
    fn of(module: Module) -> Option<Self> {
        const DT_STRTAB: usize = 5;
        const DT_SYMTAB: usize = 6;
        const DT_GNU_HASH: usize = 0x6fff_fef5;
        let dynamic = module.headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC)?;
        let table = |tag| {
            let entries = module.range(dynamic).step_by(size_of::<[usize; 2]>());
            // SAFETY: the section is mapped, and consists of pairs of words.
            let mut entries =
                entries.map(|at| unsafe { ptr::with_exposed_provenance::<[usize; 2]>(at).read() });
            // The loader has made the address absolute, unless the section is read-only.
            let [_, addr] = entries.find(|entry| entry[0] == tag)?;
            Some(if addr < module.base { module.base + addr } else { addr })
        };
        let header = ptr::with_exposed_provenance::<u32>(table(DT_GNU_HASH)?);
        // SAFETY: the table is four words, a Bloom filter of double words, the buckets and the hashes.
        let (buckets, first_hashed) = unsafe {
            let [count, first_hashed, filter, _] =
                header.cast::<[u32; 4]>().read().map(|word| word as usize);
            (slice::from_raw_parts(header.add(4 + 2 * filter), count), first_hashed)
        };
        Some(Self {
            entries: ptr::with_exposed_provenance_mut(table(DT_SYMTAB)?),
            names: ptr::with_exposed_provenance(table(DT_STRTAB)?),
            buckets,
            hashes: buckets.as_ptr_range().end,
            first_hashed,
        })
    }

    /// The entry for each version of the symbol `prefix` + `name`.
    fn named(&self, prefix: &str, name: &str) -> impl Iterator<Item = *mut Elf64_Sym> {
        let spelling = move || prefix.bytes().chain(name.bytes());
        let hash =
            spelling().fold(5381u32, |hash, byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        let first = self.buckets[hash as usize % self.buckets.len()] as usize;
        // SAFETY: a bucket leads to entries and hashes up to one that ends it, and names are terminated.
        unsafe {
            let next = move |&index: &usize| {
                (self.hashes.add(index - self.first_hashed).read() & 1 == 0).then_some(index + 1)
            };
            core::iter::successors(Some(first).filter(|&first| first != 0), next)
                .map(|index| self.entries.add(index))
                .filter(move |&entry| {
                    CStr::from_ptr(self.names.add((*entry).st_name as usize))
                        .to_bytes()
                        .iter()
                        .copied()
                        .eq(spelling())
                })
        }
    }
}

/// Rewrites the entries, unless that has been done. The loader allocates before it binds a library,
/// so the first allocation is early enough even if another constructor comes before this library's.
#[inline]
pub fn redirect_once() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.load(Relaxed) && !DONE.swap(true, Relaxed) {
        keeping_errno(redirect);
    }
}

on_load!(redirect_once);

#[cold]
fn redirect() -> Option<()> {
    let (libc, own) = (Module::libc()?, Module::own()?);
    // Loaded after libc, as by `dlopen`, this library is not the process's `malloc`.
    (own.rank < libc.rank).then_some(())?;
    let (theirs, ours) = (Symbols::of(libc)?, Symbols::of(own)?);
    let segment = libc.segment_of(theirs.entries.addr())?;
    let start = libc.range(segment).start / page_size() * page_size();
    let protect = |more: libc::c_int| {
        let kinds = [
            (libc::PF_R, libc::PROT_READ),
            (libc::PF_W, libc::PROT_WRITE),
            (libc::PF_X, libc::PROT_EXEC),
        ];
        let own_access = kinds.into_iter().filter(|(flag, _)| segment.p_flags & flag != 0);
        let access = own_access.fold(more, |access, (_, kind)| access | kind);
        // SAFETY: the segment keeps all the access that it had. The call is raw, because a wrapper of
        // `mprotect` may not be ready to run.
        unsafe {
            libc::syscall(libc::SYS_mprotect, start, libc.range(segment).end - start, access) == 0
        }
    };
    protect(libc::PROT_WRITE).then_some(())?;
    for name in FAMILY {
        let Some(replacement) = ours.named("", name).next() else { continue };
        for entry in theirs.named("", name).chain(theirs.named("__libc_", name)) {
            // SAFETY: the segment is writable. The loader adds libc's base to the value, wrapping.
            unsafe {
                let addr = own.base as u64 + (*replacement).st_value;
                (*entry).st_value = addr.wrapping_sub(libc.base as u64);
            }
        }
    }
    protect(0).then_some(())
}
