//! The memory pool of one GPU.
//!
//! Addresses are plentiful and physical pages are scarce, so the two are managed apart. Blocks are
//! packed into a large range of addresses, and idle pages are mapped to wherever a block needs
//! them. A live block never moves.
//!
//! | Module | Knows |
//! |---|---|
//! | `zones` | how many addresses there are, and which a block of each size may use |
//! | `extents`, `bins` | which addresses are taken, free or unbacked |
//! | `streams` | which free list belongs to a stream |
//! | `blocks` | which allocated block starts at an address |
//! | `pages` | which page is mapped where |
//! | `fences`, `deferred` | which GPU work has finished |
//! | `budget` | whether to move a page or create one |
//! | `window` | where a block goes when no backed range fits it |
//! | `placement_cache` | where a block was in the last step |
//! | `journal` | what a history is told of all that |
//! | `pool` | the operations, assembled from the above |
//!
//! The figure beside each heuristic was measured by switching it off, on the simulated device. The
//! traces are those in `bench/traces`. *Waste* is the least capacity beyond the live peak. That of
//! T5 is a mean over 16 copies of its trace, with large blocks scaled by 1 to 1.18.
#![forbid(unsafe_code)]

mod bins;
mod blocks;
mod budget;
mod deferred;
mod device;
mod extents;
mod fences;
mod journal;
mod link;
mod pages;
mod placement_cache;
mod pool;
mod request;
pub mod sim;
mod stats;
mod streams;
mod units;
mod window;
mod zones;

pub use blocks::{Block, BlockState, Segment};
pub use device::{Device, DriverError, Event, Gpu, Handle, Stream};
pub use journal::Note;
pub use link::{Direction, Link, Timestamp};
pub use pool::{Pool, Use};
pub use request::{AllocError, Effort, UnknownAddress};
pub use stats::{Gauge, Gauges, Measure, NativeStats, Stats};
pub use units::{ALIGNMENT, Class, LARGEST_SMALL, PAGE};
