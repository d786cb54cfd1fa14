//! The sizes in which the pool works.

/// Bytes in a physical page: the driver's smallest handle, and the unit that moves.
pub const PAGE: u64 = 2 << 20;

/// Blocks are sized and aligned to this many bytes, as PyTorch's are.
pub const ALIGNMENT: u64 = 512;

pub const LARGEST_SMALL: u64 = 1 << 20;

/// Small blocks have addresses of their own, so that they don't keep the pages of large ones from
/// becoming idle. With one class, a job that keeps a small result from each step holds 1.037 of
/// live, and not 1.007.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Small,
    Large,
}

impl Class {
    pub const ALL: [Class; 2] = [Class::Small, Class::Large];

    pub fn of(bytes: u64) -> Class {
        if bytes <= LARGEST_SMALL { Class::Small } else { Class::Large }
    }
}
