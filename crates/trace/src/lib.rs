//! A job's allocations, in order, and the files that they are read from.
#![forbid(unsafe_code)]

mod input;
mod table;

pub use input::{decode, decompress};
pub use table::{TableError, read_table};

/// The most events in a trace. Each takes 16 bytes of memory.
pub const MOST_EVENTS: usize = 100_000_000;

/// The most bytes that a trace may have live at once. A replay simulates every page.
pub const MOST_LIVE_BYTES: u64 = 2 << 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Blocks are numbered from 0, in the order of these events. Streams are numbered likewise.
    Alloc { bytes: u64, stream: u32 },
    /// The block became reusable, so any `record_stream` delay is already over.
    Free { block: u32 },
    /// All work has finished. No other order between streams is known.
    Step,
}

/// Each block is freed at most once, and after its allocation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    pub events: Vec<Event>,
    /// The peak of requested bytes: the floor for any allocator.
    pub peak_live_bytes: u64,
}
