//! What every reader produces.

use crate::host;
use crate::stacks::Stacks;

/// The most events in a trace. Each takes 16 bytes of memory.
pub const MOST_EVENTS: usize = 100_000_000;

/// The most bytes that a trace may have live at once. A replay simulates every page.
pub const MOST_LIVE_BYTES: u64 = 2 << 40;

pub(crate) const MOST_STREAMS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Blocks are numbered from 0, in the order of these events. Streams are numbered likewise.
    Alloc { bytes: u64, stream: u16, stack: u32 },
    /// The block became reusable.
    Free { block: u32 },
    /// A step of the program ended. A replay takes all work to have finished.
    Step,
}

/// Each block is freed at most once, and after its allocation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    pub events: Vec<Event>,
    /// The peak of requested bytes: the floor for any allocator.
    pub peak_live_bytes: u64,
    /// How many of the first events stand for blocks that were allocated before the trace began.
    pub earlier_blocks: usize,
}

/// What a file knows about one GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct History {
    pub gpu: u16,
    pub trace: Trace,
    /// What the allocator had taken from the driver, and handed out, at the end.
    pub reserved_bytes: u64,
    pub allocated_bytes: u64,
    pub peak_reserved_bytes: Option<u64>,
    /// Whether the steps were inferred from repeating stacks, and not recorded.
    pub inferred_steps: bool,
}

/// The contents of one file, which is about one process.
#[derive(Debug, Default)]
pub struct Profile {
    pub stacks: Stacks,
    pub histories: Vec<History>,
    pub rank: Option<u32>,
    /// The text of its out-of-memory errors: the first few, and the last.
    pub errors: Vec<String>,
    /// The recording stops before its end: the job was killed, or is still running.
    pub cut_off: bool,
    /// Empty unless a launcher wrote the file.
    pub host: host::Watched,
}
