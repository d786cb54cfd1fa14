//! The host's memory, as a GPU uses it.

use std::collections::BTreeSet;

use vramp_pool::{DriverError, Gpu, Handle, PAGE};
use vramp_system::memory::{field, read};

use crate::driver::Driver;
use crate::sys::CUdevice_attribute as Attribute;

/// How much may be taken between two looks at what the host can spare.
const STEP: u64 = 64 << 20;

/// The machine's total and available bytes, which are those of an integrated GPU too. The driver's
/// own free figure for such a GPU leaves out the cache that the kernel would drop.
pub(crate) fn total_and_available() -> Option<(u64, u64)> {
    let text = read("/proc/meminfo")?;
    field(&text, "MemTotal:").zip(field(&text, "MemAvailable:"))
}

/// The source of one GPU's pages in host memory.
pub(crate) struct HostPages {
    driver: Driver,
    shareable: bool,
    /// NUMA nodes, best first. `None` leaves the choice to the driver. It comes last, since such
    /// pages can't be shared, and is for containers that forbid naming a node.
    nodes: Vec<Option<i32>>,
    /// How many of the first nodes have refused since the last look. Refusing can be slow.
    refused: usize,
    /// How many bytes the host can spare now.
    pub room: fn() -> u64,
    /// How many may be taken without asking again.
    granted: u64,
}

impl HostPages {
    /// Fails if the driver gives no such page.
    pub fn open(
        driver: Driver,
        gpu: Gpu,
        shareable: bool,
        room: fn() -> u64,
    ) -> Result<Self, DriverError> {
        // A machine without NUMA reports -1.
        let nearest = driver.attribute(gpu, Attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID)?.max(0);
        let [status, with_cpus] = ["/proc/self/status", "/sys/devices/system/node/has_cpu"]
            .map(|path| read(path).unwrap_or_default());
        let mut nodes: Vec<_> = usable_nodes(nearest, &status, &with_cpus).map(Some).collect();
        // Drivers before CUDA 13 don't know this attribute.
        let anywhere = Attribute::CU_DEVICE_ATTRIBUTE_HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
        nodes.extend(driver.has(gpu, anywhere).unwrap_or(false).then_some(None));
        let mut pages = HostPages { driver, shareable, nodes, refused: 0, room, granted: 0 };
        driver.release(pages.create_anywhere()?)?;
        Ok(pages)
    }

    pub fn create(&mut self) -> Result<Handle, DriverError> {
        // The kernel would not refuse. It would kill something, later.
        if self.granted < PAGE {
            (self.granted, self.refused) = ((self.room)().min(STEP), 0);
        }
        self.granted = self.granted.checked_sub(PAGE).ok_or(DriverError::OutOfMemory)?;
        self.create_anywhere()
    }

    /// If every node refuses, the error is that of the first one asked.
    fn create_anywhere(&mut self) -> Result<Handle, DriverError> {
        let mut refusal = None;
        for (index, &node) in self.nodes.iter().enumerate().skip(self.refused) {
            match self.driver.create_on_host(node, self.shareable) {
                Ok(page) => {
                    self.refused = index;
                    return Ok(page);
                }
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        self.refused = 0;
        Err(refusal.unwrap_or(DriverError::OutOfMemory))
    }
}

/// The nodes whose memory the process may use, with the nearest first. A node without CPUs is left
/// out, because on Grace Hopper that is the GPU's own memory.
fn usable_nodes(nearest: i32, status: &str, with_cpus: &str) -> impl Iterator<Item = i32> {
    let allowed = status.lines().find_map(|line| line.strip_prefix("Mems_allowed_list:"));
    let mut nodes = &numbers(allowed.unwrap_or_default()) & &numbers(with_cpus);
    let first = (nodes.is_empty() || nodes.remove(&nearest)).then_some(nearest);
    first.into_iter().chain(nodes)
}

/// Reads a list such as `0-2,5`.
fn numbers(list: &str) -> BTreeSet<i32> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_node_comes_first_and_then_the_others_that_may_be_used() {
        let nodes = |nearest, allowed, with_cpus| {
            let status = format!("Mems_allowed:\tff\nMems_allowed_list:\t{allowed}\n");
            usable_nodes(nearest, &status, with_cpus).collect::<Vec<_>>()
        };
        assert_eq!(nodes(2, "0-3", "0-3\n"), [2, 0, 1, 3]);
        assert_eq!(nodes(0, "0-8", "0\n"), [0]);
        assert_eq!(nodes(1, "0,2-3", "0-3\n"), [0, 2, 3]);
        assert_eq!(nodes(1, "", ""), [1]);
    }
}
