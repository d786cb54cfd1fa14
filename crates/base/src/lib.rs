//! What every other crate may need: sizes, settings, and messages to the user. It knows no GPU.
#![forbid(unsafe_code)]

pub mod config;
pub mod job;
pub mod message;
mod size;

pub use config::Config;
pub use message::printable;
pub use size::{Portion, Size, SizeError};
