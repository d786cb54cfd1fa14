//! What lives inside the user's process: one [`Process`], with one `Gpu` for each device, behind a
//! C interface.
//!
//! Note [Locks]
//!
//! The order is: the GIL, the shim's locks, the process's list of GPUs, the turn to restore, a GPU,
//! the shared blocks, the recording. Only the recording calls back into Python, for a new stack, with no lock held.

mod error;
mod ffi;
mod fork;
mod gpu;
mod ledger;
mod margin;
mod memory;
mod page_source;
mod process;
mod quota;
mod recording;
mod remedies;
mod restoring;
mod scopes;
mod segments;
mod share;
mod spans;
mod summary;
mod torch;
mod workspace;

pub use error::Error;
pub use process::{PROCESS, Process};
pub use recording::StackSource;
pub use scopes::{Pageable, begin_python_scope, end_python_scope, forget_recipes, list_bytes};
pub use torch::foreign::is_foreign_library;
pub use torch::operators::{VrampKind, kind_of};

macro_rules! sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../shim/", $name)))),*] };
}

/// The shim's files, by name. They travel inside the library that they must match.
pub const SHIM_SOURCES: [(&str, &str); 14] = sources![
    "compat.h",
    "runtime.h",
    "allocator/allocator.cpp",
    "allocator/forwarding.h",
    "allocator/gpus.h",
    "allocator/history.h",
    "allocator/reporting.h",
    "allocator/routes.h",
    "allocator/segments.h",
    "allocator/stats.h",
    "paging/paging.cpp",
    "paging/lists.h",
    "paging/replay.h",
    "paging/storages.h"
];
