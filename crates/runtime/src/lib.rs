//! What lives inside the user's process: one pool for each GPU, behind a C interface.
//!
//! Note [Locks]
//!
//! The order is: the GIL, the shim's locks, the list of pools, a pool, the shared blocks, the
//! recording. Only the recording calls back into Python, for a new stack, with no lock held.

mod api;
mod card;
mod failure;
mod fork;
mod pools;
pub mod record;
mod segments;
mod share;
pub mod spill;
mod state;
mod supply;
pub mod terms;
pub mod trials;
mod types;

pub use card::cards;
pub use pools::{exit_lines, step_aside};

/// The shim's files, by name. They travel inside the library that they must match.
pub const SHIM_SOURCES: [(&str, &str); 10] = [
    ("allocator.cpp", include_str!("../../../shim/allocator.cpp")),
    ("forwarding.h", include_str!("../../../shim/forwarding.h")),
    ("history.h", include_str!("../../../shim/history.h")),
    ("pools.h", include_str!("../../../shim/pools.h")),
    ("reporting.h", include_str!("../../../shim/reporting.h")),
    ("routes.h", include_str!("../../../shim/routes.h")),
    ("runtime.h", include_str!("../../../shim/runtime.h")),
    ("segments.h", include_str!("../../../shim/segments.h")),
    ("stats.h", include_str!("../../../shim/stats.h")),
    ("storages.h", include_str!("../../../shim/storages.h")),
];
