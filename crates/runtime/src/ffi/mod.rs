//! The C interface, from which `shim/runtime.h` is generated.
//!
//! Pointers arrive as references, so the shim must pass valid, initialised ones. Every function may
//! be called from any thread, with or without the GIL.
#![allow(unsafe_code)] // Mostly for `no_mangle`. The prefix keeps the names unique.

mod allocator;
mod barrier;
mod paging;
mod types;
