//! Holding a GPU's memory for a job, keeping its limit, and the queue for room that all users share.

pub mod broker;
mod error;
mod pages;
mod queue;
mod quota;
mod registry;
mod status;
mod turn;

pub use error::ReservationError;
pub use quota::{Grant, Quota, program_name};
pub use status::{status, without_lent};
