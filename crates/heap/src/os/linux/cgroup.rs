//! How near the process is to a cgroup's memory limit, in either version of the interface.

use super::file;
use crate::os::Room;

/// Version 1 spells "no limit" as a number near `i64::MAX`.
const UNLIMITED: usize = 1 << 60;

/// The names that one version gives its files.
struct Version {
    mount: &'static [u8],
    limits: &'static [&'static [u8]],
    usage: &'static [u8],
    /// The lines of `memory.stat` that count file cache, which the kernel drops before it kills.
    file_cache: [&'static [u8]; 2],
    /// The line of `memory.stat` that gives the least limit of the group and all above it, which a
    /// container cannot see for itself.
    inherited_limit: Option<&'static [u8]>,
}

const V1: Version = Version {
    mount: b"/sys/fs/cgroup/memory",
    limits: &[b"/memory.limit_in_bytes"],
    usage: b"/memory.usage_in_bytes",
    file_cache: [b"total_active_file ", b"total_inactive_file "],
    inherited_limit: Some(b"hierarchical_memory_limit "),
};

const V2: Version = Version {
    mount: b"/sys/fs/cgroup",
    limits: &[b"/memory.max", b"/memory.high"],
    usage: b"/memory.current",
    file_cache: [b"active_file ", b"inactive_file "],
    inherited_limit: None,
};

impl Version {
    fn room(&self, root: &[u8], group: &[u8]) -> Option<Room> {
        let path = |name| [root, self.mount, group, name];
        let mut limit = self.limits.iter().filter_map(|name| file::number(&path(name))).min()?;
        let mut cache = 0usize;
        file::for_each_line(&path(b"/memory.stat"), |line| {
            let value = |key| file::parse(line.strip_prefix(key)?);
            cache = cache.saturating_add(self.file_cache.into_iter().find_map(value).unwrap_or(0));
            limit = limit.min(self.inherited_limit.and_then(value).unwrap_or(limit));
        });
        if limit >= UNLIMITED {
            return None;
        }
        let used = file::number(&path(self.usage))?.saturating_sub(cache);
        Some(Room { limit, left: limit.saturating_sub(used) })
    }
}

/// The version and path in a line of `/proc/self/cgroup`, if it is about memory.
fn membership(line: &[u8]) -> Option<(&'static Version, &[u8])> {
    let mut fields = line.splitn(3, |&byte| byte == b':').skip(1);
    let (controllers, group) = (fields.next()?, fields.next()?);
    if controllers.is_empty() {
        return Some((&V2, group));
    }
    controllers.split(|&byte| byte == b',').any(|name| name == b"memory").then_some((&V1, group))
}

/// `group` and each group above it. A container may see its own group as the topmost.
fn ancestors(group: &[u8]) -> impl Iterator<Item = &[u8]> {
    core::iter::successors(Some(group), |group| {
        Some(&group[..group.iter().rposition(|&byte| byte == b'/')?])
    })
}

fn room_under(root: &[u8]) -> Option<Room> {
    let mut tightest = None;
    file::for_each_line(&[root, b"/proc/self/cgroup"], |line| {
        if let Some((version, group)) = membership(line) {
            let rooms = ancestors(group).filter_map(|group| version.room(root, group));
            tightest = rooms.chain(tightest).min_by_key(|room| room.left);
        }
    });
    tightest
}

pub fn room() -> Option<Room> {
    room_under(b"")
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    fn room_with(files: &[(&str, &str)]) -> Option<Room> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        room_under(root.path().as_os_str().as_bytes())
    }

    #[test]
    fn the_tightest_ancestor_counts_and_file_cache_does_not() {
        let room = room_with(&[
            ("proc/self/cgroup", "0::/pod/job"),
            ("sys/fs/cgroup/pod/job/memory.max", "5000"),
            ("sys/fs/cgroup/pod/job/memory.current", "100"),
            ("sys/fs/cgroup/pod/memory.max", "max"),
            ("sys/fs/cgroup/pod/memory.high", "1000"),
            ("sys/fs/cgroup/pod/memory.current", "900"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 600\ninactive_file 200\nactive_file 50"),
        ]);
        assert_eq!(room, Some(Room { limit: 1000, left: 350 }));
    }

    #[test]
    fn a_version_1_container_sees_its_group_at_the_mount() {
        let room = room_with(&[
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1200"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 7\ntotal_inactive_file 300"),
        ]);
        assert_eq!(room, Some(Room { limit: 1000, left: 100 }));
    }

    #[test]
    fn a_version_1_limit_above_the_container_counts() {
        let room = room_with(&[
            ("proc/self/cgroup", "4:memory:/pod/a"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "700"),
            ("sys/fs/cgroup/memory/memory.stat", "cache 0\nhierarchical_memory_limit 1000"),
        ]);
        assert_eq!(room, Some(Room { limit: 1000, left: 300 }));
    }

    #[test]
    fn no_limit_and_no_files_are_no_room_to_watch() {
        let unlimited = [
            ("proc/self/cgroup", "4:memory:/"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1200"),
        ];
        assert_eq!(room_with(&unlimited), None);
        assert_eq!(room_with(&[]), None);
    }
}
