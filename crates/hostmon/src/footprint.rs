//! What one process holds of the host's memory. All figures are bytes.

use std::collections::BTreeMap;

use vramp_system::memory::{field, read};

/// What the kernel keeps counted, and so is cheap to read.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Resident {
    pub anonymous: u64,
    pub locked: u64,
}

impl Resident {
    /// From `/proc/PID/status`. `None` once the process has begun to give up its memory.
    pub fn parse(status: &str) -> Option<Self> {
        let anonymous = field(status, "RssAnon:").or_else(|| field(status, "VmRSS:"))?;
        let locked = ["VmPin:", "VmLck:"].iter().filter_map(|key| field(status, key)).sum();
        Some(Resident { anonymous, locked })
    }
}

/// What takes the kernel a walk over every page of the process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Pages {
    pub pss: u64,
    pub uss: u64,
    pub anonymous: u64,
    /// The part of `pss` that is shared memory.
    pub shmem: u64,
    /// At least this much of `anonymous` is in no other process. Unlike `uss`, it has no part of a
    /// file or of shared memory. `None` if the kernel does not say, or if it has forked since.
    pub unshared: Option<u64>,
}

impl Pages {
    pub fn read(pid: u32) -> Option<Self> {
        Self::parse(&read(format!("/proc/{pid}/smaps_rollup"))?)
    }

    fn parse(rollup: &str) -> Option<Self> {
        let pss = field(rollup, "Pss:").filter(|&pss| pss > 0)?;
        let (files, dirty) = (field(rollup, "Pss_File:"), field(rollup, "Private_Dirty:")?);
        let pss = pss.saturating_sub(files.unwrap_or(0));
        let uss = dirty.min(pss);
        let shmem = field(rollup, "Pss_Shmem:").unwrap_or(0);
        let private = dirty + field(rollup, "Private_Clean:").unwrap_or(0);
        // Linux 6.0 and later tell the files that were written from libraries, which are only read.
        let written = field(rollup, "Pss_Dirty:").zip(field(rollup, "Pss_Anon:"));
        let unshared = match written {
            Some((all, anonymous)) => Some(dirty.saturating_sub(all.saturating_sub(anonymous))),
            None => files.map(|files| private.saturating_sub(files + shmem)),
        };
        Some(Pages { pss, uss, anonymous: field(rollup, "Anonymous:")?, shmem, unshared })
    }

    /// Takes all that the process has gained or lost since to be its own.
    pub fn updated(self, anonymous: u64) -> Self {
        let shift = |bytes: u64| (bytes + anonymous).saturating_sub(self.anonymous);
        let unshared = self.unshared.map(shift);
        Pages { pss: shift(self.pss), uss: shift(self.uss), anonymous, unshared, ..self }
    }

    /// The part of `pss` that is its share of what it has inherited.
    pub fn share(&self) -> u64 {
        self.pss.saturating_sub(self.shmem + self.uss)
    }

    /// With that share cut to a fraction of it.
    pub fn diluted(self, fraction: f64) -> Self {
        let kept = (self.share() as f64 * fraction) as u64;
        Pages { pss: self.pss - self.share() + kept, ..self }
    }

    /// Its anonymous pages, and those that it has rewritten or freed but a fork still has.
    /// `inherited` is the most that one of its forks has inherited.
    pub fn with_forks(&self, inherited: u64) -> u64 {
        inherited.saturating_add(self.unshared.unwrap_or(0)).max(self.anonymous)
    }

    /// The part of its anonymous pages that falls to it, if so many forks share all that they can.
    pub fn least_beside(&self, forks: u64) -> u64 {
        let unshared = self.unshared.unwrap_or(0);
        unshared + self.anonymous.saturating_sub(unshared) / (forks + 1)
    }

    /// For a process that was not forked, given the anonymous bytes that are not its forks' shares.
    /// Whenever one starts or ends, a measured PSS goes out of date, but this does not.
    pub fn bearing(self, anonymous: u64) -> Self {
        let pss = anonymous + self.shmem;
        Pages { pss, uss: self.uss.min(pss), ..self }
    }

    /// What it shares with the process that it was forked from, or with its own forks.
    pub fn inherited(&self) -> u64 {
        self.anonymous.saturating_sub(self.uss)
    }
}

#[derive(Debug, Default)]
pub(super) struct Mappings {
    /// Of files in `/dev/shm`.
    pub shared: u64,
    /// The largest tensor among those, by the process that made it, after which PyTorch names it.
    pub tensors: BTreeMap<u32, u64>,
    /// What the driver has pinned, which the kernel counts nowhere. The driver maps it as shared
    /// anonymous memory, or from its control device.
    pub pinned: u64,
    /// Every context maps the driver's device for unified memory. A fork may inherit the mapping.
    pub has_gpu: bool,
}

impl Mappings {
    pub fn read(pid: u32) -> Option<Self> {
        read(format!("/proc/{pid}/maps"))
            .filter(|maps| !maps.is_empty())
            .map(|maps| Self::parse(&maps))
    }

    fn parse(maps: &str) -> Self {
        let mut found = Mappings::default();
        let shared_mapping = |line| {
            let (range, rest) = str::split_once(line, ' ')?;
            let path = rest.get(3..)?.strip_prefix('s')?;
            let (start, end) = range.split_once('-')?;
            let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).ok());
            Some((&path[path.find('/')?..], end?.checked_sub(start?)?))
        };
        for (path, bytes) in maps.lines().filter_map(shared_mapping) {
            match path {
                "/dev/zero (deleted)" | "/dev/nvidiactl" => found.pinned += bytes,
                _ if path.starts_with("/dev/shm/") => {
                    found.shared += bytes;
                    let name = path.strip_prefix("/dev/shm/torch_");
                    if let Some(maker) = name.and_then(|name| name.split('_').next()?.parse().ok())
                    {
                        let largest = found.tensors.entry(maker).or_default();
                        *largest = bytes.max(*largest);
                    }
                }
                _ => found.has_gpu |= path.ends_with("/nvidia-uvm"),
            }
        }
        Mappings { pinned: if found.has_gpu { found.pinned } else { 0 }, ..found }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mapped_files_are_not_held() {
        let rollup = "Pss: 90 kB\nPss_File: 40 kB\nPrivate_Dirty: 20 kB\nAnonymous: 80 kB\n";
        let pages = Pages::parse(rollup).unwrap();
        assert_eq!([pages.pss, pages.uss, pages.inherited()], [50 << 10, 20 << 10, 60 << 10]);
        let later = pages.updated(85 << 10);
        assert_eq!([later.pss, later.uss, later.inherited()], [55 << 10, 25 << 10, 60 << 10]);
    }

    #[test]
    fn written_files_and_shared_memory_are_not_taken_for_rewritten_pages() {
        let rollup = "Pss: 100 kB\nPrivate_Clean: 5 kB\nPrivate_Dirty: 65 kB\nAnonymous: 70 kB\n";
        let parts = format!("{rollup}Pss_File: 25 kB\nPss_Shmem: 35 kB\n");
        assert_eq!(Pages::parse(&parts).unwrap().unshared, Some(10 << 10));
        let newer = format!("{parts}Pss_Dirty: 85 kB\nPss_Anon: 40 kB\n");
        assert_eq!(Pages::parse(&newer).unwrap().unshared, Some(20 << 10));
        assert_eq!(Pages::parse(rollup).unwrap().unshared, None);
    }

    #[test]
    fn a_kernel_that_says_less_still_gives_a_size() {
        assert_eq!(Resident::parse("Name:\tpython\nVmRSS:\t7 kB\n").unwrap().anonymous, 7 << 10);
        assert_eq!(Pages::parse(""), None);
    }

    #[test]
    fn shared_anonymous_memory_is_pinned_only_beside_a_gpu() {
        let maps = "1000-3000 rw-s 00000000 00:01 7   /dev/zero (deleted)\n\
                    3000-4000 rw-s 00000000 00:1a 8   /dev/shm/torch_1_2_3 (deleted)\n\
                    4000-9000 rw-p 00000000 00:1a 9   /dev/shm/private\n";
        let found = Mappings::parse(maps);
        assert_eq!((found.shared, found.pinned, found.tensors), (0x1000, 0, [(1, 0x1000)].into()));
        let found = Mappings::parse(&format!("{maps}9000-a000 rw-s 0 00:05 3   /dev/nvidia-uvm\n"));
        assert_eq!((found.pinned, found.has_gpu), (0x2000, true));
    }
}
