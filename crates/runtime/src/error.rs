//! What can go wrong inside a job, in the words that the user gets.

use vramp_pool::{AllocError, DriverError, UnknownAddress};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("CUDA out of memory.")]
    OutOfMemory,
    #[error(
        "vramp ran out of virtual addresses, though the GPU has free memory. Raise `ulimit -v`."
    )]
    OutOfAddresses,
    #[error("{0}")]
    OutOfMemoryInReplay(String),
    #[error(
        "vramp could not recompute a tensor: {0}. Set VRAMP_RECOMPUTE=0, and please report it."
    )]
    Replay(String),
    #[error("invalid device pointer: {0}")]
    UnknownAddress(#[from] UnknownAddress),
    #[error("CUDA error: {0}")]
    Driver(DriverError),
    #[error("Cannot re-initialize CUDA in forked subprocess. Use the 'spawn' start method.")]
    Forked,
    #[error("vramp stopped after an internal error, rather than risk your data. Please report it.")]
    Poisoned,
    #[error("vramp can't keep this job's reservation or limit, because {0}")]
    Quota(String),
    #[error("vramp can't share this tensor between processes: {0}")]
    Sharing(#[from] std::io::Error),
}

impl From<AllocError> for Error {
    fn from(error: AllocError) -> Self {
        match error {
            AllocError::OutOfMemory => Error::OutOfMemory,
            AllocError::OutOfAddresses => Error::OutOfAddresses,
            AllocError::Driver(error) => Error::Driver(error),
        }
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        AllocError::from(error).into()
    }
}

/// A panic under a lock leaves its data in doubt, so that lock is never used again.
impl<T> From<std::sync::PoisonError<T>> for Error {
    fn from(_: std::sync::PoisonError<T>) -> Self {
        Error::Poisoned
    }
}
