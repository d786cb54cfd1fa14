//! Pages mapped in a row at addresses of their own, outside any pool.

use vramp_pool::{DriverError, Gpu, Handle, PAGE};

use crate::driver::Driver;

/// Dropping one leaks its mapping. Only [`MappedRange::close`] may unmap, since that must wait first.
pub struct MappedRange {
    driver: Driver,
    base: u64,
    reserved: u64,
    mapped: u64,
    /// The GPUs that may use it. The first is the one that it was opened on.
    gpus: Vec<Gpu>,
}

impl MappedRange {
    pub fn new(driver: Driver, pages: u64) -> Result<Self, DriverError> {
        let base = driver.reserve_addresses(pages * PAGE)?;
        Ok(MappedRange { driver, base, reserved: pages * PAGE, mapped: 0, gpus: Vec::new() })
    }

    pub fn base(&self) -> u64 {
        self.base
    }

    pub fn gpu(&self) -> Option<Gpu> {
        self.gpus.first().copied()
    }

    pub fn is_complete(&self) -> bool {
        self.mapped == self.reserved
    }

    /// Maps the next page. The mapping keeps it alive, even if its handle is released.
    pub fn push(&mut self, page: Handle) -> Result<(), DriverError> {
        assert!(!self.is_complete(), "more pages than were reserved");
        self.driver.map(self.base + self.mapped, page)?;
        self.mapped += PAGE;
        Ok(())
    }

    pub fn grant(&mut self, gpu: Gpu) -> Result<(), DriverError> {
        if !self.gpus.contains(&gpu) {
            self.driver.grant(self.base, self.mapped, gpu)?;
            self.gpus.push(gpu);
        }
        Ok(())
    }

    /// Waits for the work that may use the pages, and unmaps them.
    pub fn close(self) -> Result<(), DriverError> {
        for &gpu in &self.gpus {
            self.driver.context(gpu)?.synchronize()?;
        }
        if self.mapped > 0 {
            self.driver.unmap(self.base, self.mapped)?;
        }
        self.driver.free_addresses(self.base, self.reserved)
    }
}
