//! Pages of another process, mapped in a row into this one.

use std::os::fd::BorrowedFd;

use vramp_pool::{DriverError, Gpu, PAGE};

use crate::driver::Driver;

/// Dropping one leaks its mapping. Only [`Import::close`] may unmap, since that must wait first.
pub struct Import {
    driver: Driver,
    base: u64,
    reserved: u64,
    mapped: u64,
    /// The GPUs that may use it. The first is the one that it was opened on.
    gpus: Vec<Gpu>,
}

impl Import {
    pub fn new(driver: Driver, pages: u64) -> Result<Self, DriverError> {
        let base = driver.reserve_addresses(pages * PAGE)?;
        Ok(Import { driver, base, reserved: pages * PAGE, mapped: 0, gpus: Vec::new() })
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

    /// Maps the next page.
    pub fn push(&mut self, descriptor: BorrowedFd<'_>) -> Result<(), DriverError> {
        assert!(!self.is_complete(), "more pages than were reserved");
        let page = self.driver.import(descriptor)?;
        let mapped = self.driver.map(self.base + self.mapped, page);
        self.mapped += if mapped.is_ok() { PAGE } else { 0 };
        // From here on the mapping keeps the page alive.
        mapped.and(self.driver.release(page))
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
