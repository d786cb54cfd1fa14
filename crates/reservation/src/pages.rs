//! Taking a reservation's pages from the driver.

use vramp_cuda::Driver;
use vramp_pool::{DriverError, Gpu, Handle, PAGE};

/// The pages taken on one GPU.
pub(crate) struct Taken {
    pub gpu: Gpu,
    pub uuid: u128,
    pub pages: Vec<Handle>,
}

/// Returns `None`, holding nothing, if someone else was quicker.
pub(crate) fn take_all(
    driver: Driver,
    wanted: impl Iterator<Item = (Gpu, u128, u64)>,
) -> Result<Option<Vec<Taken>>, DriverError> {
    let mut taken = Vec::new();
    for (gpu, uuid, bytes) in wanted {
        let mut pages = Vec::new();
        let complete = create(driver, gpu, &mut pages, (bytes / PAGE) as usize)?;
        taken.push(Taken { gpu, uuid, pages });
        if !complete {
            taken
                .iter()
                .flat_map(|taken| &taken.pages)
                .try_for_each(|&page| driver.release(page))?;
            return Ok(None);
        }
    }
    Ok(Some(taken))
}

/// Adds `count` pages, and returns false if the card filled up first.
pub(crate) fn create(
    driver: Driver,
    gpu: Gpu,
    pages: &mut Vec<Handle>,
    count: usize,
) -> Result<bool, DriverError> {
    for _ in 0..count {
        match driver.create(gpu, true) {
            Err(DriverError::OutOfMemory) => return Ok(false),
            page => pages.push(page?),
        }
    }
    Ok(true)
}
