//! How much memory the command has, and may have. Each answer is `None` where nothing says.

use std::path::Path;
use std::{env, fs};

/// One part in this many of the available memory is left for what the heap does not count: its own
/// tables, stacks, and the kernel's page tables.
const MARGIN: u64 = 32;

/// Every unit is binary, as in `TENSALLOC_LIMIT`.
pub fn parse_size(text: &str) -> Result<u64, parse_size::Error> {
    parse_size::Config::new().with_binary().parse_size(text)
}

/// The most that a command may hold: `TENSALLOC_LIMIT`, or else what is [`available`].
pub fn budget() -> Option<u64> {
    let limit = env::var("TENSALLOC_LIMIT").ok().and_then(|text| parse_size(text.trim()).ok());
    limit.or_else(available)
}

/// Has the heap refuse to hold more than `bytes`, so that the command ends with a message before the
/// kernel kills it.
pub fn limit_heap(bytes: Option<u64>) {
    tensalloc::set_limit(bytes.and_then(|bytes| bytes.try_into().ok()));
}

/// The memory that this process has written and holds, in the heap or not.
pub fn written() -> Option<u64> {
    kibibytes(Path::new("/proc/self/status"), "RssAnon:")
}

/// The most memory that this process has had resident.
#[cfg(not(target_os = "macos"))]
pub fn peak_rss() -> Option<u64> {
    // Not `getrusage`, whose peak on Linux includes the program that ran before `exec`.
    kibibytes(Path::new("/proc/self/status"), "VmHWM:")
}

/// The most memory that this process has had resident.
#[cfg(target_os = "macos")]
pub fn peak_rss() -> Option<u64> {
    // SAFETY: `rusage` is plain integers, and the call writes only to it.
    let (status, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::getrusage(libc::RUSAGE_SELF, &mut usage), usage)
    };
    (status == 0).then_some(usage.ru_maxrss as u64)
}

/// How much more the heap can hold before the machine swaps or the kernel kills the process.
pub fn available() -> Option<u64> {
    available_under(Path::new("/")).map(|bytes| bytes - bytes / MARGIN)
}

/// Where one version of cgroups keeps its figures.
struct Hierarchy {
    /// As `/proc/self/cgroup` lists it.
    controller: &'static str,
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` that count as usage, but are given up on demand.
    page_cache: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        mount: "sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        page_cache: ["active_file", "inactive_file"],
    },
    Hierarchy {
        controller: "memory",
        mount: "sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        page_cache: ["total_active_file", "total_inactive_file"],
    },
];

impl Hierarchy {
    /// The least room in the process's group and those above it.
    fn room(&self, root: &Path, memberships: &str) -> Option<u64> {
        let group = memberships.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == self.controller).then_some(group)
        })?;
        Path::new(group.trim_start_matches('/'))
            .ancestors()
            .filter_map(|group| self.room_in(&root.join(self.mount).join(group)))
            .min()
    }

    fn room_in(&self, group: &Path) -> Option<u64> {
        let number = |name| fs::read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
        let stat = group.join("memory.stat");
        let cache = self.page_cache.iter().filter_map(|key| field(&stat, key)).sum();
        Some(number(self.limit)?.saturating_sub(number(self.usage)?.saturating_sub(cache)))
    }
}

fn available_under(root: &Path) -> Option<u64> {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let groups = HIERARCHIES.iter().filter_map(|hierarchy| hierarchy.room(root, &memberships));
    groups.chain(kibibytes(&root.join("proc/meminfo"), "MemAvailable:")).min()
}

fn kibibytes(file: &Path, key: &str) -> Option<u64> {
    field(file, key)?.checked_mul(1024)
}

/// The number after the word `key`, at the start of one of `file`'s lines.
fn field(file: &Path, key: &str) -> Option<u64> {
    fs::read_to_string(file).ok()?.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|&word| word == key).and_then(|_| words.next()?.parse().ok())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_of_the_machine_and_its_cgroups_counts() {
        let root = tempfile::tempdir().unwrap();
        let after_writing = |files: &[(&str, &str)]| {
            for (name, text) in files {
                let path = root.path().join(name);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, text).unwrap();
            }
            available_under(root.path())
        };
        assert_eq!(after_writing(&[]), None);
        let machine = [("proc/meminfo", "MemFree: 1 kB\nMemAvailable:    8 kB\n")];
        assert_eq!(after_writing(&machine), Some(8192));
        let version_2 = [
            ("proc/self/cgroup", "4:cpu,memory:/elsewhere\n0::/pod/job\n"),
            ("sys/fs/cgroup/pod/job/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/job/memory.current", "100\n"),
            ("sys/fs/cgroup/pod/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/memory.current", "3000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 2700\ninactive_file 200\nactive_file 100\n"),
        ];
        assert_eq!(after_writing(&version_2), Some(2300));
        let version_1 = [
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "400\n"),
        ];
        assert_eq!(after_writing(&version_1), Some(600));
    }
}
