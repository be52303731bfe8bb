//! Copies a block that changes its address, without making the untouched parts of it resident.

use super::memory::Memory;
use super::prover::has_unproven;
use super::run::{Page, Run};
use crate::geometry::PAGE;
use crate::os::{Extent, Os};

/// Copies `from` to `to`. Where the target may not be resident, it leaves out each page that holds zeros
/// on both sides. Reading a page takes no memory, and one with data is told by its first bytes.
///
/// # Safety
///
/// The caller owns both ranges, which are disjoint.
pub unsafe fn copy_sparsely(memory: &Memory<impl Os>, from: Extent, to: usize) {
    let (os, end) = (memory.os(), to + from.len);
    let source =
        |start: usize, end: usize| Extent { addr: start - to + from.addr, len: end - start };
    let target = Run::between(Page::containing(to), Page(end.div_ceil(PAGE)));
    // What lies before this has been copied or left out.
    let mut done = to;
    // SAFETY: each extent is a part of one of the caller's ranges.
    unsafe {
        if has_unproven(memory, target) {
            for page in target.cut(1) {
                let (addr, next) = (page.start.addr().max(to), page.end.addr().min(end));
                if os.is_zero(source(addr, next)) && os.is_zero(Extent { addr, len: next - addr }) {
                    os.copy(source(done, addr), done);
                    done = next;
                }
            }
        }
        os.copy(source(done, end), done);
    }
}
