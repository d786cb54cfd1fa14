//! Where a pool's pages come from: the job's reservation first, and then the driver, as far as the
//! job's limit allows.

use std::time::Duration;

use vramp_cuda::CudaDevice;
use vramp_pool::{Device, DriverError, Event, Gpu, Handle, PAGE, Stream};

use crate::quota::Quota;

/// The driver loads kernels and libraries into free memory, when they are first used. A job that
/// spills would take all of it, so it leaves this much, or one part in so many of a small card.
/// cuBLAS and cuDNN take 150 MiB, and a kernel that needs a KiB more of stack takes 264.
const MARGIN: u64 = 512 << 20;
const SMALLEST_CARD_IN_MARGINS: u64 = 16;

/// This much may be taken between two looks at what is free.
const STEP: u64 = 32 << 20;

pub(crate) struct PageSource {
    pub cuda: CudaDevice,
    pub quota: Option<Quota>,
    /// The bytes that are left free for the driver, and how many may be taken before the next look.
    margin: u64,
    unchecked: u64,
}

impl PageSource {
    pub fn new(cuda: CudaDevice, quota: Option<Quota>) -> Self {
        PageSource { cuda, quota, margin: 0, unchecked: 0 }
    }

    pub fn keep_margin(&mut self) {
        self.margin = MARGIN.min(self.cuda.capacity() / SMALLEST_CARD_IN_MARGINS);
    }

    /// How much of the margin the driver, or a neighbour, has used up.
    pub fn margin_used(&mut self) -> Result<u64, DriverError> {
        Ok(self.margin.saturating_sub(self.cuda.available()?))
    }

    /// Gives the launcher back what the pool has let go of.
    pub fn return_idle(&mut self) -> Result<(), DriverError> {
        self.quota.iter_mut().try_for_each(|quota| quota.return_idle(self.cuda.driver()))
    }

    /// What the job could still get, given what the driver has free.
    pub fn within_quota(&mut self, free: u64) -> u64 {
        let status = self.quota.as_mut().map(Quota::look);
        status.map_or(free, |status| status.idle + free.min(status.room))
    }
}

impl Device for PageSource {
    fn available(&mut self) -> Result<u64, DriverError> {
        let free = self.cuda.available()?.saturating_sub(self.margin);
        Ok(self.within_quota(free))
    }

    fn create(&mut self) -> Result<Handle, DriverError> {
        let driver = self.cuda.driver();
        let mut create = || {
            if self.margin > 0 {
                if self.unchecked < PAGE {
                    self.unchecked = self.cuda.available()?.saturating_sub(self.margin).min(STEP);
                }
                self.unchecked =
                    self.unchecked.checked_sub(PAGE).ok_or(DriverError::OutOfMemory)?;
            }
            self.cuda.create()
        };
        match &mut self.quota {
            Some(quota) => quota.take_page(driver, create),
            None => create(),
        }
    }

    fn release(&mut self, page: Handle) -> Result<(), DriverError> {
        match &mut self.quota {
            Some(quota) => quota.give_page(self.cuda.driver(), page),
            None => self.cuda.release(page),
        }
    }

    #[inline]
    fn gpu(&self) -> Gpu {
        self.cuda.gpu()
    }

    #[inline]
    fn capacity(&self) -> u64 {
        self.cuda.capacity()
    }

    fn reserve_addresses(&mut self, bytes: u64) -> Result<u64, DriverError> {
        self.cuda.reserve_addresses(bytes)
    }

    fn map(&mut self, address: u64, page: Handle) -> Result<(), DriverError> {
        self.cuda.map(address, page)
    }

    fn grant(&mut self, address: u64, gpu: Gpu) -> Result<(), DriverError> {
        self.cuda.grant(address, gpu)
    }

    fn unmap(&mut self, address: u64) -> Result<(), DriverError> {
        self.cuda.unmap(address)
    }

    fn is_capturing(&mut self, stream: Stream) -> Result<bool, DriverError> {
        self.cuda.is_capturing(stream)
    }

    fn record(&mut self, stream: Stream) -> Result<Event, DriverError> {
        self.cuda.record(stream)
    }

    fn record_all(&mut self, gpu: Gpu) -> Result<Option<Event>, DriverError> {
        self.cuda.record_all(gpu)
    }

    fn is_done(&mut self, event: &Event) -> Result<bool, DriverError> {
        self.cuda.is_done(event)
    }

    fn recycle(&mut self, event: Event) {
        self.cuda.recycle(event);
    }

    fn synchronize(&mut self, gpu: Gpu) -> Result<(), DriverError> {
        self.cuda.synchronize(gpu)
    }

    fn now(&self) -> Duration {
        self.cuda.now()
    }

    fn pause(&mut self, time: Duration) {
        self.cuda.pause(time);
    }
}
