//! How hard a request may try, and how it can fail.

use crate::device::DriverError;

/// The most that an allocation may do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// Take what is backed already. While other streams have free memory, this is `Grow`.
    Fit,
    /// Create pages, whatever the budget, and move none.
    Grow,
    Move,
    /// Wait for the GPU.
    Wait,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AllocError {
    #[error("out of memory")]
    OutOfMemory,
    /// No gap between live blocks is wide enough. It takes a pool that the driver gave fewer
    /// addresses than it asked for.
    #[error("out of virtual addresses")]
    OutOfAddresses,
    #[error(transparent)]
    Driver(DriverError),
}

impl From<DriverError> for AllocError {
    fn from(error: DriverError) -> Self {
        match error {
            DriverError::OutOfMemory => AllocError::OutOfMemory,
            error => AllocError::Driver(error),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no allocated block starts at {0:#x}")]
pub struct UnknownAddress(pub u64);
