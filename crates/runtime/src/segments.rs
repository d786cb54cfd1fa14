//! Memory for CUDA graphs' private pools, in a job with a reservation or a limit.
//!
//! PyTorch's allocator would call `cudaMalloc`, which knows of neither. These segments stand in for
//! that. They lie outside the pool's addresses, so their tensors still go back to PyTorch.

use std::collections::BTreeMap;

use vramp_cuda::MappedRange;
use vramp_pool::{Device, DriverError, Gpu, Handle, PAGE};

use crate::page_source::PageSource;

/// By base address.
#[derive(Default)]
pub(crate) struct Segments(BTreeMap<u64, (MappedRange, Vec<Handle>)>);

impl Segments {
    pub fn create(
        &mut self,
        source: &mut PageSource,
        gpus: &[Gpu],
        bytes: u64,
    ) -> Result<u64, DriverError> {
        if bytes > source.available()? {
            return Err(DriverError::OutOfMemory);
        }
        let mut range = MappedRange::new(source.cuda.driver(), bytes.div_ceil(PAGE))?;
        let mut pages = Vec::new();
        let mut fill = || {
            while !range.is_complete() {
                pages.push(source.create()?);
                range.push(pages[pages.len() - 1])?;
            }
            gpus.iter().try_for_each(|&gpu| range.grant(gpu))
        };
        let (filled, base) = (fill(), range.base());
        self.0.insert(base, (range, pages));
        // No GPU has been let in unless the last step failed, so this does not wait.
        filled.inspect_err(|_| drop(self.destroy(source, base))).map(|()| base)
    }

    /// Waits for the GPU first, as `cudaFree` does.
    pub fn destroy(&mut self, source: &mut PageSource, base: u64) -> Result<(), DriverError> {
        let Some((range, pages)) = self.0.remove(&base) else { return Ok(()) };
        range.close()?;
        pages.into_iter().try_for_each(|page| source.release(page))?;
        source.return_idle()
    }

    pub fn add_peer(&mut self, peer: Gpu) -> Result<(), DriverError> {
        self.0.values_mut().try_for_each(|(range, _)| range.grant(peer))
    }
}
