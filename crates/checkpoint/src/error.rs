//! Why a transfer failed.

use std::io;

use vramp_cuda::Unavailable;
use vramp_pool::DriverError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("reading the file failed: {0}")]
    Read(io::Error),
    #[error("starting a thread failed: {0}")]
    Thread(io::Error),
    #[error("setting up pinned buffers failed: {0}")]
    Staging(DriverError),
    #[error("CUDA error: {0}")]
    Copy(#[from] DriverError),
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    #[error("the transfer was cancelled")]
    Cancelled,
}
