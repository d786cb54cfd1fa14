//! What vramp tells people about memory, as plain data and as text made from that data.
#![forbid(unsafe_code)]

mod replay;
mod shortage;
mod size;

pub use replay::{Replay, replay};
pub use shortage::Shortage;
pub use size::{Size, SizeError};
