//! What one process holds of the host's memory. All figures are bytes.

use vramp_system::memory::{field, read};

/// What takes the kernel a walk over every page of the process. Mapped files are left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pages {
    pub pss: u64,
    pub uss: u64,
    pub anonymous: u64,
}

impl Pages {
    pub fn read(pid: u32) -> Option<Self> {
        Self::parse(&read(format!("/proc/{pid}/smaps_rollup"))?)
    }

    fn parse(rollup: &str) -> Option<Self> {
        let pss = field(rollup, "Pss:").filter(|&pss| pss > 0)?;
        let pss = pss.saturating_sub(field(rollup, "Pss_File:").unwrap_or(0));
        let uss = field(rollup, "Private_Dirty:")?.min(pss);
        Some(Pages { pss, uss, anonymous: field(rollup, "Anonymous:")? })
    }
}

#[derive(Clone, Default)]
pub(crate) struct Mappings {
    /// Of files in `/dev/shm`.
    pub shared: u64,
    /// The tensors among those, each with the process that made it, after which PyTorch names it.
    pub tensors: Vec<(u32, u64)>,
    /// What the driver has pinned, which the kernel counts nowhere. The driver maps it as shared
    /// anonymous memory, or from its control device.
    pub pinned: u64,
    /// Every context maps the driver's device for unified memory. A fork may inherit the mapping.
    pub has_gpu: bool,
}

impl Mappings {
    pub fn read(pid: u32) -> Self {
        Self::parse(&read(format!("/proc/{pid}/maps")).unwrap_or_default())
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
        let maker =
            |path: &str| path.strip_prefix("/dev/shm/torch_")?.split('_').next()?.parse().ok();
        for (path, bytes) in maps.lines().filter_map(shared_mapping) {
            found.tensors.extend(maker(path).map(|maker: u32| (maker, bytes)));
            match path {
                "/dev/zero (deleted)" | "/dev/nvidiactl" => found.pinned += bytes,
                _ if path.starts_with("/dev/shm/") => found.shared += bytes,
                _ => found.has_gpu |= path.ends_with("/nvidia-uvm"),
            }
        }
        Mappings { pinned: if found.has_gpu { found.pinned } else { 0 }, ..found }
    }
}

#[test]
fn mapped_files_are_not_held() {
    let pages = Pages::parse("Pss: 90 kB\nPss_File: 40 kB\nPrivate_Dirty: 20 kB\nAnonymous: 80 kB");
    assert_eq!(pages, Some(Pages { pss: 50 << 10, uss: 20 << 10, anonymous: 80 << 10 }));
    assert_eq!(Pages::parse(""), None);
}

#[test]
fn shared_anonymous_memory_is_pinned_only_beside_a_gpu() {
    let maps = "1000-3000 rw-s 00000000 00:01 7   /dev/zero (deleted)\n\
                3000-4000 rw-s 00000000 00:1a 8   /dev/shm/torch_1_2_3 (deleted)\n\
                4000-9000 rw-p 00000000 00:1a 9   /dev/shm/private\n";
    let found = Mappings::parse(maps);
    assert_eq!((found.shared, found.pinned, found.tensors), (0x1000, 0, vec![(1, 0x1000)]));
    let found = Mappings::parse(&format!("{maps}9000-a000 rw-s 0 00:05 3   /dev/nvidia-uvm\n"));
    assert_eq!((found.pinned, found.has_gpu), (0x2000, true));
}
