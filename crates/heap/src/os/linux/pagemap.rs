//! What the kernel tells about the process's own pages.
//!
//! This asks `/proc/self/pagemap`, since `mincore` is not allowed in a systemd service, and counts pages
//! that were only read.

use super::file::{self, File};
use super::syscall::syscall;
use super::task::thread_id;
use crate::os::mapping::page_size;
use crate::os::{Extent, Presence};

const PAGE: usize = 4096;
/// Bytes in the entry for one kernel page.
const ENTRY: usize = 8;

fn open() -> Option<File> {
    File::open(&[b"/proc/thread-self/pagemap"])
}

fn presence(entry: [u8; ENTRY]) -> Presence {
    const PRESENT: u64 = 1 << 63;
    const SWAPPED: u64 = 1 << 62;
    const EXCLUSIVE: u64 = 1 << 56;
    match u64::from_ne_bytes(entry) & (PRESENT | SWAPPED | EXCLUSIVE) {
        0 => Presence::Absent,
        PRESENT => Presence::Unknown,
        _ => Presence::Own,
    }
}

pub fn scan(extent: Extent, mut visit: impl FnMut(usize, Presence)) -> Option<()> {
    let (pagemap, size, end) = (open()?, page_size(), extent.addr + extent.len);
    let (mut buffer, mut addr) = ([0; 256 * ENTRY], extent.addr);
    while addr < end {
        let len = buffer.len().min((end.div_ceil(size) - addr / size) * ENTRY);
        let (entries, _) = pagemap.read_at(&mut buffer[..len], addr / size * ENTRY)?.as_chunks();
        entries.first()?;
        for &entry in entries {
            let next = end.min((addr / size + 1) * size);
            (addr..next).step_by(PAGE).for_each(|addr| visit(addr, presence(entry)));
            addr = next;
        }
    }
    Some(())
}

/// The kernel does the reading, since the program may have protected the page or may be unmapping it.
pub fn data_probe() -> impl FnMut(usize) -> Option<bool> {
    let mut opened = None;
    move |addr| {
        let (pagemap, thread) =
            opened.get_or_insert_with(|| Some((open()?, thread_id()))).as_ref()?;
        let mut entry = [0; ENTRY];
        let entry = pagemap.read_at(&mut entry, addr / page_size() * ENTRY)?.try_into().ok()?;
        if presence(entry) == Presence::Absent {
            return Some(false);
        }
        holds_data(*thread, addr, &mut [0; PAGE / 8])
    }
}

/// Only the reclaimer asks, and its stack has room for many pages at a time.
pub fn is_blank(extent: Extent) -> bool {
    const CHUNK: usize = 16 * PAGE;
    let (thread, mut words, end) = (thread_id(), [0; CHUNK / 8], extent.addr + extent.len);
    (extent.addr..end).step_by(CHUNK).all(|addr| {
        holds_data(thread, addr, &mut words[..CHUNK.min(end - addr) / 8]) == Some(false)
    })
}

/// Has the kernel copy the memory at `addr` into `words`, and says whether any is not zero.
fn holds_data(thread: usize, addr: usize, words: &mut [u64]) -> Option<bool> {
    let len = size_of_val(words);
    let [own, theirs] = [words.as_mut_ptr().expose_provenance(), addr].map(|at| [at, len]);
    // SAFETY: each pair of words is an `iovec`, and the kernel writes only to `words`.
    let copied = unsafe {
        syscall!(SYS_process_vm_readv, thread, &raw const own, 1, &raw const theirs, 1, 0)
    };
    // With no early exit, the compiler tests many words at once.
    (copied == Ok(len)).then(|| words.iter().fold(0, |bits, word| bits | word) != 0)
}

pub fn anonymous_memory() -> Option<usize> {
    let mut pages = None;
    file::for_each_line(&[b"/proc/thread-self/statm"], |line| {
        let mut fields = line.split(|&byte| byte == b' ').skip(1).map(file::parse);
        let (resident, from_files) = (fields.next().flatten(), fields.next().flatten());
        pages = resident
            .zip(from_files)
            .map(|(resident, from_files)| resident.saturating_sub(from_files));
    });
    Some(pages? * page_size())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::mapping::Mapping;
    use crate::os::pointer;

    #[test]
    fn untouched_read_zeroed_and_written_pages_are_told_apart() {
        let mapping = Mapping::new(4 * page_size()).unwrap();
        let pages = [0, 1, 2, 3].map(|nth| mapping.0.addr + nth * page_size());
        // SAFETY: the pages are this test's.
        unsafe {
            pointer(pages[2]).write_volatile(pointer(pages[1]).read_volatile());
            pointer(pages[3] + PAGE - 1).write_volatile(1);
        }
        assert_eq!(pages.map(data_probe()), [false, false, false, true].map(Some));
        let is_blank_up_to = |end| is_blank(Extent { addr: pages[1], len: end - pages[1] });
        assert!(is_blank_up_to(pages[3]) && !is_blank_up_to(pages[3] + PAGE));
        let mut found = Vec::new();
        scan(mapping.0, |addr, presence| found.extend(pages.contains(&addr).then_some(presence)))
            .unwrap();
        assert_eq!(found, [Presence::Absent, Presence::Unknown, Presence::Own, Presence::Own]);
    }
}
