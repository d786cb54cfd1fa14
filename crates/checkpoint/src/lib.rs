//! Copies ranges of checkpoint files into memory that already exists, on the host or a GPU.

mod error;
pub mod header;
mod transfer;
mod worker_pool;

pub use error::Error;
pub use transfer::{Range, Tuning, transfer};
