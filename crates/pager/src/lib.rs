//! Running a job in less memory than it needs, by keeping each large storage on the card or on the
//! host, and moving it before the operator that uses it.
//!
//! | Module | Knows |
//! |---|---|
//! | `storages` | what the pager needs from the program |
//! | `table` | where each storage is |
//! | `transfers` | how copies are ordered with the program's work |
//! | `costs` | what the link and the operators were measured to take |
//! | `plan` | what will be needed when, and so what should leave |
//! | `recipes` | how a storage can be made again, in place of being paged |
//! | `clearing` | which blocks to move or evict, for a request that no gap fits |
//! | `pager` | the operations, assembled from the above |
//!
//! Note [Paging]
//!
//! Four rules keep a program's results what they would be on a larger card.
//!
//! 1. A storage always points at a whole, current copy that kernels can use, on the card or on the
//!    host. An access that the pager does not see is then only slow, and every transfer is an
//!    optimisation that may be given up at any moment.
//! 2. A storage does not move while an operator *holds* it, which is from before the operator reads
//!    its address until its kernels have been queued.
//! 3. Between operators a storage carries a *guard*, which is lost if anything asks for its address
//!    in order to write. The guard is checked whenever the storage is to move. If it is gone, or if
//!    the address was handed to code that may keep it, the block is *pinned*: it never moves again.
//! 4. Transfers start only while all the program's unfinished work is on one stream, and only that
//!    stream waits for them. See Note [One stream].
#![forbid(unsafe_code)]

mod clearing;
mod costs;
mod pager;
mod plan;
mod recipes;
mod replayable;
mod storages;
mod table;
mod totals;
mod transfers;

pub use pager::{Lease, Pager, Replayer, restore};
pub use replayable::is_replayable;
pub use storages::{Access, Call, Conduct, Pointer, Rebound, Recorded, Storages};
pub use table::is_dropped_address;
pub use totals::{Totals, Verdict};
