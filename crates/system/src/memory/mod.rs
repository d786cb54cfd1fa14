//! The host's memory, and the limits on it. Any of the kernel's files may be missing.

mod cgroup;
mod files;

pub use cgroup::Cgroups;
pub use files::{Bound, field, read};

/// How many more bytes of host memory this process could take now: the least of what the machine
/// has available, and what each enclosing cgroup's limit leaves. Reclaimable cache counts as room,
/// and swap does not. `None` if the kernel tells neither.
pub fn room() -> Option<u64> {
    tightest(&Cgroups::own()).map(|bound| bound.room())
}

/// The bound with the least room.
pub fn tightest(cgroups: &Cgroups) -> Option<Bound> {
    let machine = read("/proc/meminfo").and_then(|text| machine(&text));
    cgroups.bounds().chain(machine).min_by_key(Bound::room)
}

/// `/dev/shm`, unless it has no size of its own.
pub fn shared() -> Option<Bound> {
    let usage = nix::sys::statvfs::statvfs("/dev/shm").ok()?;
    let bytes = |blocks: u64| blocks.saturating_mul(usage.fragment_size());
    let size = bytes(usage.blocks());
    let used = size.saturating_sub(bytes(usage.blocks_free()));
    (size > 0).then_some(Bound { size, used, is_cgroup: false })
}

/// How many processes the kernel has killed for lack of memory.
#[derive(Clone, Copy, Debug)]
pub struct KillCount {
    pub count: u64,
    /// Whether it counts in this process's cgroup, and not on the whole machine.
    pub is_cgroups: bool,
}

pub fn kills(cgroups: &Cgroups) -> Option<KillCount> {
    let on_machine = || field(&read("/proc/vmstat")?, "oom_kill");
    let own = cgroups.kills();
    Some(KillCount { count: own.or_else(on_machine)?, is_cgroups: own.is_some() })
}

fn machine(meminfo: &str) -> Option<Bound> {
    let size = field(meminfo, "MemTotal:")?;
    let used = size.saturating_sub(field(meminfo, "MemAvailable:")?);
    Some(Bound { size, used, is_cgroup: false })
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
