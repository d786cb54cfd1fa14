//! Who holds a card's memory, according to NVML. This needs no context, nor even CUDA.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use uuid::Uuid;

use crate::host;

/// All figures are bytes.
pub struct Usage {
    /// As NVML writes it.
    pub uuid: String,
    pub name: String,
    /// Unlike CUDA's figure, it includes `driver`.
    pub total: u64,
    pub driver: u64,
    pub free: u64,
    /// By process id. In a container these may be the host's ids, and WSL lists none. A process
    /// with no context is never listed, whatever it holds.
    pub processes: BTreeMap<u32, u64>,
}

fn nvml() -> Option<&'static Nvml> {
    static NVML: OnceLock<Option<Nvml>> = OnceLock::new();
    NVML.get_or_init(|| Nvml::init().ok()).as_ref()
}

impl Usage {
    /// `None` where NVML is missing, or can't say.
    pub fn of(uuid: u128) -> Option<Usage> {
        let by_uuid =
            |kind| nvml()?.device_by_uuid(format!("{kind}-{}", Uuid::from_u128(uuid))).ok();
        Usage::read(&["GPU", "MIG"].into_iter().find_map(by_uuid)?)
    }

    /// Every card of the machine, by NVML's index, visible or not.
    pub fn of_all() -> Option<Vec<(u32, Usage)>> {
        let nvml = nvml()?;
        let read = |index| Some((index, Usage::read(&nvml.device_by_index(index).ok()?)?));
        Some((0..nvml.device_count().ok()?).filter_map(read).collect())
    }

    /// The UUID as CUDA gives it.
    pub fn key(&self) -> Option<u128> {
        Some(Uuid::parse_str(self.uuid.split_once('-')?.1).ok()?.as_u128())
    }

    fn read(device: &Device) -> Option<Usage> {
        // A process can be in both lists, with the same figure.
        let lists = [device.running_compute_processes(), device.running_graphics_processes()];
        let processes = lists.into_iter().flatten().flatten().filter_map(|process| {
            let UsedGpuMemory::Used(bytes) = process.used_gpu_memory else { return None };
            Some((process.pid, bytes))
        });
        let ((total, free), driver) = match device.memory_info() {
            Ok(memory) => ((memory.total, memory.free), memory.reserved),
            // An integrated GPU has no memory but the host's.
            Err(NvmlError::NotSupported) => (host::total_and_available()?, 0),
            Err(_) => return None,
        };
        Some(Usage {
            uuid: device.uuid().ok()?,
            name: device.name().unwrap_or_default(),
            total,
            driver,
            free,
            processes: processes.collect(),
        })
    }
}
