//! Who holds a card's memory, according to NVML.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use vramp_pool::Gpu;

use crate::driver::Driver;

pub struct Usage {
    /// In bytes. Unlike CUDA's figure, it includes what the driver keeps for itself.
    pub total: u64,
    /// Bytes by process id. In a container these may be the host's ids, and WSL lists none.
    pub processes: BTreeMap<u32, u64>,
}

impl Driver {
    /// `None` where NVML is missing, or can't say.
    pub fn usage(self, gpu: Gpu) -> Option<Usage> {
        static NVML: OnceLock<Option<Nvml>> = OnceLock::new();
        let nvml = NVML.get_or_init(|| Nvml::init().ok()).as_ref()?;
        // NVML numbers devices differently.
        let uuid = self.uuid(gpu).ok()?;
        let by_uuid = |kind| nvml.device_by_uuid(format!("{kind}-{uuid}")).ok();
        let device = ["GPU", "MIG"].into_iter().find_map(by_uuid)?;
        // A process can be in both lists, with the same figure.
        let lists = [device.running_compute_processes(), device.running_graphics_processes()];
        let processes = lists.into_iter().flatten().flatten().filter_map(|process| {
            let UsedGpuMemory::Used(bytes) = process.used_gpu_memory else { return None };
            Some((process.pid, bytes))
        });
        Some(Usage { total: device.memory_info().ok()?.total, processes: processes.collect() })
    }
}
