//! Huge pages by the kernel's settings; moving and purging by trying the heap's own calls.

use tensalloc::internal::heap::{Extent, Kernel, Os, pointer};

use super::{Files, Finding};

const ENABLED: &str = "/sys/kernel/mm/transparent_hugepage/enabled";
/// Since Linux 6.8, this overrides [`ENABLED`] unless it says `inherit`.
const ENABLED_2_MIB: &str = "/sys/kernel/mm/transparent_hugepage/hugepages-2048kB/enabled";
const DEFRAG: &str = "/sys/kernel/mm/transparent_hugepage/defrag";

pub fn huge(files: Files<'_>, page_size: usize) -> Finding {
    let finding = |state: &str| Finding::new("huge pages", state);
    let set = |file| format!("echo madvise | sudo tee {file}");
    if page_size != 4096 {
        return finding(&format!("not used over base pages of {} KiB", page_size >> 10));
    }
    let Some((file, mode)) = [ENABLED_2_MIB, ENABLED]
        .into_iter()
        .find_map(|file| Some((file, files.choice(file).filter(|mode| mode != "inherit")?)))
    else {
        return finding("unknown: the kernel has none, or /sys is hidden");
    };
    let status = files.read("/proc/self/status").unwrap_or_default();
    if mode == "never" {
        finding("no: turned off").advise(format!("large tensors are faster after `{}`", set(file)))
    } else if status.lines().any(|line| line.split_whitespace().eq(["THP_enabled:", "0"])) {
        finding("no: turned off for this process")
            .advise("start from a parent that has not called prctl(PR_SET_THP_DISABLE)")
    } else if files.choice(DEFRAG).is_some_and(|when| when == "never") {
        finding(&format!("yes ({mode}), until memory is fragmented"))
            .advise(format!("let the kernel make new ones with `{}`", set(DEFRAG)))
    } else {
        finding(&format!("yes ({mode})"))
    }
}

pub fn moving() -> Finding {
    // SAFETY: both pages are the trial's, and the second is read only if it is still mapped.
    let works = trial(|page, next| unsafe {
        Kernel.move_pages(page, next).is_ok() && pointer(next).read() == 1
    });
    if works {
        return Finding::new("page moving", "yes");
    }
    Finding::new("page moving", "no: peaks are higher, and realloc copies")
        .advise("use Linux 5.7 or later, and a sandbox that allows mremap(MREMAP_DONTUNMAP)")
}

pub fn purging() -> Finding {
    // SAFETY: the page is the trial's.
    if trial(|page, _| unsafe { Kernel.purge(page) }) {
        return Finding::new("giving back", "yes");
    }
    Finding::new("giving back", "no: free memory stays with the process")
        .advise("use a sandbox or emulator that honours madvise(MADV_DONTNEED)")
}

/// Gives `call` a page that starts with a one, and the address of a spare page. Both are leaked,
/// since a failed move may leave the second to someone else.
fn trial(call: impl FnOnce(Extent, usize) -> bool) -> bool {
    let len = Kernel.page_size();
    Kernel.map(2 * len, len).is_some_and(|addr| {
        // SAFETY: it was just mapped.
        unsafe { pointer(addr).write(1) };
        call(Extent { addr, len }, addr + len)
    })
}

#[cfg(test)]
mod tests {
    use super::super::with_files;
    use super::*;

    #[test]
    fn the_setting_that_withholds_huge_pages_is_the_one_named() {
        let (on, off) = ((ENABLED, "always [madvise] never"), (ENABLED, "always madvise [never]"));
        let cases: [(&[_], _, _); 8] = [
            (&[], "unknown", None),
            (&[on, (DEFRAG, "always [defer] never")], "yes (madvise)", None),
            (&[off], "no", Some(ENABLED)),
            (&[off, (ENABLED_2_MIB, "always [inherit] never")], "no", Some(ENABLED)),
            (&[off, (ENABLED_2_MIB, "[always] inherit never")], "yes (always)", None),
            (&[on, (ENABLED_2_MIB, "always inherit [never]")], "no", Some(ENABLED_2_MIB)),
            (&[on, ("/proc/self/status", "Name:\tx\nTHP_enabled:\t0")], "no", Some("prctl")),
            (&[on, (DEFRAG, "always defer [never]")], "yes (madvise), until", Some(DEFRAG)),
        ];
        for (files, state, named) in cases {
            let finding = with_files(files, |files| huge(files, 4096));
            assert!(finding.state.starts_with(state), "{files:?}: {}", finding.state);
            assert_eq!(finding.advice.is_some(), named.is_some(), "{files:?}");
            assert!(finding.advice.unwrap_or_default().contains(named.unwrap_or("")), "{files:?}");
        }
        let large = with_files(&[off], |files| huge(files, 64 << 10));
        assert_eq!((&*large.state, large.advice), ("not used over base pages of 64 KiB", None));
    }
}
