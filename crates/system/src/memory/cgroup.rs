//! The memory cgroups around this process, in version 1 or 2.

use std::path::{Path, PathBuf};

use procfs::process::MountInfo;
use procfs::{FromRead, ProcessCGroups};

use super::files::{Bound, field, read};

/// Version 1 writes "no limit" as a number near 2^63.
const UNLIMITED: u64 = 1 << 62;

#[derive(Debug, Default)]
pub struct Cgroups {
    is_version_1: bool,
    /// The process's own, and then each ancestor that is mounted.
    folders: Vec<PathBuf>,
}

impl Cgroups {
    pub fn own() -> Self {
        let found = || Self::locate(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?);
        found().unwrap_or_default()
    }

    fn locate(memberships: &str, mounts: &str) -> Option<Self> {
        let groups = ProcessCGroups::from_read(memberships.as_bytes()).ok()?.0;
        // Where both versions are mounted, a controller that version 1 names belongs to it.
        let old = groups.iter().find(|group| group.controllers.iter().any(|name| name == "memory"));
        let group = old.or_else(|| groups.iter().find(|group| group.hierarchy == 0))?;
        let is_version_1 = old.is_some();
        let mounts = mounts.lines().filter(|line| line.contains(" - cgroup"));
        let mounts = mounts.filter_map(|line| MountInfo::from_line(line).ok()).filter(|mount| {
            if is_version_1 {
                mount.super_options.contains_key("memory")
            } else {
                mount.fs_type == "cgroup2"
            }
        });
        // A container may have only its own part of the hierarchy mounted.
        let chains = mounts.filter_map(|mount| {
            let below = Path::new(&group.pathname).strip_prefix(&mount.root).ok()?;
            Some(below.ancestors().map(|part| mount.mount_point.join(part)).collect::<Vec<_>>())
        });
        Some(Cgroups { is_version_1, folders: chains.max_by_key(Vec::len)? })
    }

    /// One for each cgroup that has a limit.
    pub fn bounds(&self) -> impl Iterator<Item = Bound> {
        let bound = if self.is_version_1 { bound_in_version_1 } else { bound_in_version_2 };
        self.folders.iter().filter_map(move |folder| bound(folder))
    }

    /// The kills for lack of memory in the nearest cgroup that counts them, at whichever limit.
    pub fn kills(&self) -> Option<u64> {
        let file = if self.is_version_1 { "memory.oom_control" } else { "memory.events" };
        self.folders.iter().find_map(|folder| field(&read(folder.join(file))?, "oom_kill"))
    }
}

fn number(folder: &Path, file: &str) -> Option<u64> {
    read(folder.join(file))?.trim().parse().ok()
}

/// Shared memory counts as cache in these files, but is on neither list of file pages.
fn sum(stat: &str, keys: &[&str]) -> u64 {
    keys.iter().filter_map(|key| field(stat, key)).sum()
}

fn bound_in_version_2(folder: &Path) -> Option<Bound> {
    let size = number(folder, "memory.max")?;
    let stat = read(folder.join("memory.stat"))?;
    let cache = sum(&stat, &["active_file", "inactive_file", "slab_reclaimable"]);
    let used = number(folder, "memory.current")?.saturating_sub(cache);
    Some(Bound { size, used, is_cgroup: true })
}

fn bound_in_version_1(folder: &Path) -> Option<Bound> {
    let own = number(folder, "memory.limit_in_bytes")?;
    // Only the top of what is mounted can have ancestors whose limits are seen nowhere else.
    let is_top = !folder.parent().is_some_and(|above| above.join("memory.stat").exists());
    if own >= UNLIMITED && !is_top {
        return None;
    }
    let stat = read(folder.join("memory.stat")).unwrap_or_default();
    let above = field(&stat, "hierarchical_memory_limit").filter(|_| is_top);
    let size = Some(above.map_or(own, |above| above.min(own))).filter(|&size| size < UNLIMITED)?;
    // The kernel's own part is not itemised. Where it is large, it is cached names and inodes.
    let kernel = number(folder, "memory.kmem.usage_in_bytes").unwrap_or(0);
    let cache = sum(&stat, &["total_active_file", "total_inactive_file"]) + kernel;
    let used = number(folder, "memory.usage_in_bytes")?.saturating_sub(cache);
    Some(Bound { size, used, is_cgroup: true })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Mounts `root` of a made-up hierarchy, for a process that is in /pod/job.
    fn made_up(version: u8, root: &str, files: &[(&str, &str)]) -> (Cgroups, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = folder.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let (memberships, kind) = match version {
            1 => ("4:cpu,memory:/pod/job\n0::/\n", "cgroup cgroup rw,cpu,memory"),
            _ => ("0::/pod/job\n", "cgroup2 cgroup2 rw"),
        };
        let mounts = format!("40 36 0:36 {root} {} rw - {kind}\n", folder.path().display());
        (Cgroups::locate(memberships, &mounts).unwrap(), folder)
    }

    fn rooms(cgroups: &Cgroups) -> Vec<u64> {
        cgroups.bounds().map(|bound| bound.room()).collect()
    }

    #[test]
    fn an_ancestor_limits_and_its_cache_is_room() {
        let files = [
            ("pod/job/memory.max", "max\n"),
            ("pod/memory.max", "1000\n"),
            ("pod/memory.current", "990\n"),
            ("pod/memory.stat", "file 700\nshmem 200\nactive_file 100\ninactive_file 400\n"),
            ("pod/memory.events", "oom 5\noom_kill 2\noom_group_kill 0\n"),
        ];
        let (cgroups, _folder) = made_up(2, "/", &files);
        assert_eq!((rooms(&cgroups), cgroups.kills()), (vec![510], Some(2)));
    }

    #[test]
    fn version_1_sees_a_limit_above_what_a_container_has_mounted() {
        let files = [
            ("memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory.usage_in_bytes", "900\n"),
            ("memory.stat", "hierarchical_memory_limit 1000\ntotal_inactive_file 300\n"),
        ];
        assert_eq!(rooms(&made_up(1, "/pod/job", &files).0), [400]);
        assert_eq!(rooms(&made_up(1, "/pod/job", &files[..2]).0), [0; 0]);
    }

    #[test]
    fn missing_files_set_no_bound() {
        assert_eq!(rooms(&made_up(2, "/", &[]).0), [0; 0]);
        assert!(Cgroups::locate("0::/job\n", "").is_none());
    }
}
