//! The memory pool of one GPU.
//!
//! Addresses are plentiful and physical pages are scarce, so the two are managed apart. Blocks are
//! packed into a large range of addresses, and idle pages are mapped to wherever a block needs
//! them. A live block never moves.
//!
//! | Module | Knows |
//! |---|---|
//! | `extents`, `bins` | which addresses are taken, free or unbacked |
//! | `blocks` | which allocated block starts at an address |
//! | `pages` | which page is mapped where |
//! | `fences`, `loans` | which GPU work has finished |
//! | `budget` | whether to move a page or create one |
//! | `window` | where a block goes when no backed range fits it |
//! | `journal` | what a history is told of all that |
//! | `pool` | the operations, assembled from the above |
//! | `spill` | what goes to a second pool, in host memory, when the card is full |
#![forbid(unsafe_code)]

mod bins;
mod blocks;
mod budget;
mod device;
mod extents;
mod fences;
mod journal;
mod loans;
mod pages;
mod pool;
pub mod sim;
pub mod spill;
mod stats;
mod window;

pub use device::{Device, DriverError, Event, Gpu, Handle, Stream};
pub use journal::Note;
pub use pool::{AllocError, Block, BlockState, Pool, Segment, UnknownAddress};
pub use stats::{Gauge, Gauges, Measure, Outside, Stats};

/// Bytes in a physical page: the driver's smallest handle, and the unit that moves.
pub const PAGE: u64 = 2 << 20;

/// Blocks are sized and aligned to this many bytes, as PyTorch's are.
pub const ALIGNMENT: u64 = 512;

/// Small blocks have addresses of their own, so that they don't pin the pages of large ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Small,
    Large,
}

impl Class {
    pub const ALL: [Class; 2] = [Class::Small, Class::Large];

    fn of(bytes: u64) -> Class {
        if bytes <= 1 << 20 { Class::Small } else { Class::Large }
    }
}
