//! A job's allocations, in order, and the files that they are read from.
#![forbid(unsafe_code)]

mod builder;
mod csv;
mod encoding;
mod error;
pub mod host;
mod input;
mod model;
mod pickle;
pub mod recording;
mod snapshot;
mod stacks;
mod steps;

pub use csv::{TableError, read_table};
pub use encoding::decode;
pub use error::ReadError;
pub use input::{Format, decompress, read, sniff};
pub use model::{Event, History, MOST_EVENTS, MOST_LIVE_BYTES, Profile, Trace};
pub use stacks::{Frame, NO_STACK, Stacks};
