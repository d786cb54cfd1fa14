//! The records of a recording.
//!
//! Every later release must read what this one writes. So records are only ever appended to
//! [`Record`], and any other change takes a new [`VERSION`] and keeps the old reader.

use serde::{Deserialize, Serialize};

use crate::host::{Finding, Sample};

/// The high bit and the line ending show up a transfer that took the file for text.
pub const MAGIC: [u8; 8] = *b"\x89VRAMP\r\n";
pub const VERSION: u8 = 1;

/// No record is longer. The writer shortens strings and stacks to keep well within it.
pub(super) const LONGEST_RECORD: usize = 1 << 18;

/// What marked the end of a step. A reader uses only the first of these kinds that occurs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StepSource {
    Optimizer,
    DataLoader,
    Manual,
}

/// In postcard's wire format, where the order of variants and fields is the encoding.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Record<'a> {
    /// `moved` is the address minus that of the previous `Alloc` or `Free`, wrapping.
    Alloc {
        moved: i64,
        bytes: u64,
        stack: u32,
    },
    Free {
        moved: i64,
    },
    /// Where the following allocations are. At the start that is stream 0 of GPU 0.
    Stream {
        gpu: u16,
        stream: u64,
    },
    /// Frames are numbered from 0.
    Frame {
        file: &'a str,
        line: u32,
        function: &'a str,
    },
    /// Stacks are numbered from 1, and list their frames from the innermost outwards.
    Stack {
        frames: Vec<u32>,
    },
    Step(StepSource),
    Usage {
        gpu: u16,
        reserved: u64,
        allocated: u64,
        peak_reserved: u64,
    },
    OutOfMemory {
        message: &'a str,
    },
    Process {
        id: u32,
        rank: Option<u32>,
    },
    End,
    Host(Sample),
    Finding(Finding),
}
