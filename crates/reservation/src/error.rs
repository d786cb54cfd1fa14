//! Why a reservation or a limit could not be had.

#[derive(Debug, thiserror::Error)]
pub enum ReservationError {
    #[error("{0}")]
    Refused(String),
    #[error("gave up waiting for {0}")]
    NoRoom(String),
    #[error("signal {0} came before the command started")]
    Interrupted(i32),
    #[error("can't reserve or limit memory, because {0}")]
    Unavailable(#[from] vramp_cuda::Unavailable),
    #[error("can't reserve memory: {0}")]
    Driver(#[from] vramp_pool::DriverError),
    #[error("can't reserve memory: {0}")]
    System(#[from] std::io::Error),
}
