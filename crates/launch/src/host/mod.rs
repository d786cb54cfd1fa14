//! The host's memory, and the limits on it. Any of the kernel's files may be missing.

mod cgroup;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub(crate) use cgroup::Cgroups;
use vramp_trace::host::Gauge;

/// One ceiling on memory, in bytes. Cache that the kernel can drop does not count as used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bound {
    pub size: u64,
    pub used: u64,
    pub is_cgroup: bool,
}

impl Bound {
    pub fn room(&self) -> u64 {
        self.size.saturating_sub(self.used)
    }
}

/// How many more bytes of host memory this process could take now: the least of what the machine
/// has available, and what each enclosing cgroup's limit leaves. Reclaimable cache counts as room,
/// and swap does not. `None` if the kernel tells neither.
pub fn room() -> Option<u64> {
    tightest(&Cgroups::own()).map(|bound| bound.room())
}

/// The bound with the least room.
pub(crate) fn tightest(cgroups: &Cgroups) -> Option<Bound> {
    let machine = read("/proc/meminfo").and_then(|text| machine(&text));
    cgroups.bounds().chain(machine).min_by_key(Bound::room)
}

/// `/dev/shm`, unless it has no size of its own.
pub(crate) fn shared() -> Option<Gauge> {
    let usage = nix::sys::statvfs::statvfs("/dev/shm").ok()?;
    let bytes = |blocks: u64| blocks.saturating_mul(usage.fragment_size());
    let size_bytes = bytes(usage.blocks());
    let used_bytes = size_bytes.saturating_sub(bytes(usage.blocks_free()));
    (size_bytes > 0).then_some(Gauge { size_bytes, used_bytes })
}

/// How many processes the kernel has killed for lack of memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KillCount {
    pub count: u64,
    /// Whether it counts in this process's cgroup, and not on the whole machine.
    pub is_cgroups: bool,
}

pub(crate) fn kills(cgroups: &Cgroups) -> Option<KillCount> {
    let on_machine = || field(&read("/proc/vmstat")?, "oom_kill");
    let own = cgroups.kills();
    Some(KillCount { count: own.or_else(on_machine)?, is_cgroups: own.is_some() })
}

fn machine(meminfo: &str) -> Option<Bound> {
    let size = field(meminfo, "MemTotal:")?;
    let used = size.saturating_sub(field(meminfo, "MemAvailable:")?);
    Some(Bound { size, used, is_cgroup: false })
}

/// A program's name, which some of these files hold, need not be UTF-8.
pub(crate) fn read(path: impl AsRef<Path>) -> Option<String> {
    // These files state no length, and each short read costs a system call.
    let mut bytes = Vec::with_capacity(8192);
    File::open(path).ok()?.take(u64::MAX).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// The number on the line that starts with the word `key`, in bytes if it is given in kB. Unlike a
/// parser of the whole file, this works whichever other lines a kernel leaves out.
pub(crate) fn field(text: &str, key: &str) -> Option<u64> {
    let rest = text
        .lines()
        .find_map(|line| line.strip_prefix(key).filter(|rest| rest.starts_with([' ', '\t'])))?;
    let mut words = rest.split_ascii_whitespace();
    let number: u64 = words.next()?.parse().ok()?;
    number.checked_mul(if words.next() == Some("kB") { 1024 } else { 1 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_a_whole_word() {
        let text = "oom_kill_disable 1\noom_kill 3\nPss_Anon:\t 2 kB\n";
        let found = ["oom_kill", "Pss_Anon:", "oom"].map(|key| field(text, key));
        assert_eq!(found, [Some(3), Some(2048), None]);
    }

    #[test]
    fn the_machine_has_room_for_what_is_available_and_not_only_free() {
        let bound = machine("MemTotal: 100 kB\nMemFree: 1 kB\nMemAvailable: 60 kB\n");
        assert_eq!(bound.map(|bound| bound.room()), Some(60 << 10));
        assert_eq!(machine("MemTotal: 100 kB\n"), None);
    }
}
