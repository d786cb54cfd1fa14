//! Calling PyTorch's operators again, through the functions that the shim provides.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use vramp_pager::Recorded;

use crate::error::Error;

/// A call that the shim has kept.
pub struct VrampReplay {
    _opaque: (),
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct VrampRecorded {
    /// The runtime owns it from here on. Null if the call was not kept.
    pub call: *const VrampReplay,
    pub signature: u64,
    pub overwrites: bool,
}

/// Where a large argument is. At the address 0, it gets a new block.
#[repr(C)]
pub struct VrampInput {
    pub position: u16,
    pub address: u64,
}

#[repr(C)]
pub struct VrampOutcome {
    pub value: u64,
    /// Null after a success. Otherwise it is valid until the thread's next failure.
    pub failure: *const c_char,
    pub is_out_of_memory: bool,
}

/// None of these throws. The first two allocate, so no GPU's lock may be held around them.
#[repr(C)]
pub struct VrampReplays {
    /// Gives the block of the tensor at the position `output`, which nothing owns.
    pub replay: extern "C" fn(
        call: *const VrampReplay,
        inputs: *const VrampInput,
        count: usize,
        output: u16,
        bytes: u64,
    ) -> VrampOutcome,
    /// Gives 1 if two blocks have the same bytes.
    pub are_equal: extern "C" fn(gpu: u16, first: u64, second: u64, bytes: u64) -> VrampOutcome,
    pub discard: extern "C" fn(call: *const VrampReplay),
}

pub(crate) struct Replay {
    pub call: *const VrampReplay,
    shim: &'static VrampReplays,
}

// SAFETY: a kept call never changes, and any thread may make it or discard it.
unsafe impl Send for Replay {}
// SAFETY: as above.
unsafe impl Sync for Replay {}

impl Drop for Replay {
    fn drop(&mut self) {
        (self.shim.discard)(self.call);
    }
}

impl VrampRecorded {
    pub(crate) fn take(self, shim: &'static VrampReplays) -> Option<Recorded<Arc<Replay>>> {
        let VrampRecorded { call, signature, overwrites } = self;
        let kept = || Recorded { call: Arc::new(Replay { call, shim }), signature, overwrites };
        (!call.is_null()).then(kept)
    }
}

impl VrampOutcome {
    pub(crate) fn into_result(self) -> Result<u64, Error> {
        let VrampOutcome { value, failure, is_out_of_memory } = self;
        if failure.is_null() {
            return Ok(value);
        }
        // SAFETY: the shim's text ends in a zero, and is still valid.
        let text = unsafe { CStr::from_ptr(failure) }.to_string_lossy().into_owned();
        Err(if is_out_of_memory { Error::OutOfMemoryInReplay(text) } else { Error::Replay(text) })
    }
}
