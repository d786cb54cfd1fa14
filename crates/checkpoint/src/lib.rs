//! Copies ranges of checkpoint files into memory that already exists, on the host or a GPU.

mod crew;
pub mod header;
mod transfer;

pub use transfer::{Error, Range, Tuning, transfer};
