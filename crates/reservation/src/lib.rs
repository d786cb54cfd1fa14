//! Holding a GPU's memory for a job, keeping its limit, and the queue for room that all users share.

pub mod broker;
mod queue;
mod quota;
mod status;

pub use quota::{Grant, Quota, program_name};
pub use status::{status, without_lent};

#[derive(Debug, thiserror::Error)]
pub enum ReservationError {
    #[error("{0}")]
    Refused(String),
    #[error("gave up waiting for {0}")]
    NoRoom(String),
    #[error("can't reserve or limit memory, because {0}")]
    Unavailable(#[from] vramp_cuda::Unavailable),
    #[error("can't reserve memory: {0}")]
    Driver(#[from] vramp_pool::DriverError),
    #[error("can't reserve memory: {0}")]
    System(#[from] std::io::Error),
}
