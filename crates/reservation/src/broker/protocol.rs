//! What a job's processes and their broker say to each other.

use serde::{Deserialize, Serialize};

/// A process connects once for each GPU, and joins first. Pages go by the launcher's handles.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Join {
        uuid: u128,
        capacity: u64,
    },
    Borrow {
        pages: usize,
    },
    /// The process must have unmapped and released them.
    Return(Vec<u64>),
    /// Other processes are about to map these.
    Share(Vec<u64>),
    /// In bytes: its own pages, everything else that it holds, and how much more it would create.
    Claim {
        own: u64,
        overhead: u64,
        wanted: u64,
    },
    Resize {
        bytes: u64,
    },
    Look,
}

/// In bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct QuotaStatus {
    /// Reserved, and lent to nobody.
    pub idle: u64,
    pub limit: Option<u64>,
    /// What the limit leaves beyond the reservation.
    pub room: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reply {
    pub status: QuotaStatus,
    /// What was borrowed. The descriptors travel with the message.
    pub pages: Vec<u64>,
    /// After `Join`, the overhead to assume. After `Claim`, the bytes granted.
    pub bytes: u64,
    pub refused: bool,
}
