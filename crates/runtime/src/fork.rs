//! A child forked after CUDA has started can't use the GPU, and may have inherited any lock in its
//! locked state. So there the runtime takes no lock: frees do nothing, and the rest fails.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

use nix::libc;

use crate::error::Error;

// These are no part of the `Process`, since a fork handler takes no argument and no lock.
static FORKED: AtomicBool = AtomicBool::new(false);
static LISTENER: AtomicI32 = AtomicI32::new(-1);

/// Call when CUDA starts. Children forked before that are ordinary processes.
pub(crate) fn watch() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: the handler is async-signal-safe, and Python never unloads this library.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
}

/// Children close this socket. If they kept it, connecting to a dead parent would hang.
pub(crate) fn close_in_children(listener: RawFd) {
    LISTENER.store(listener, Ordering::Relaxed);
}

#[inline]
pub(crate) fn is_child() -> bool {
    FORKED.load(Ordering::Relaxed)
}

#[inline]
pub(crate) fn refuse_in_child() -> Result<(), Error> {
    if is_child() { Err(Error::Forked) } else { Ok(()) }
}

extern "C" fn in_child() {
    FORKED.store(true, Ordering::Relaxed);
    let listener = LISTENER.swap(-1, Ordering::Relaxed);
    if listener >= 0 {
        // SAFETY: the thread that owns the descriptor does not exist in the child.
        unsafe { libc::close(listener) };
    }
}
