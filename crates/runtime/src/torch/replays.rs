//! Calling PyTorch's operators again, through the functions that the shim provides.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::sync::Arc;

use vramp_cuda::CudaDevice;
use vramp_pager::{Access, Call, Recorded, Replayer};

use super::storages::{TorchStorages, VrampHandle};
use crate::error::Error;
use crate::gpu::VrampGpu;
use crate::memory::Pager;
use crate::page_source::PageSource;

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
    call: *const VrampReplay,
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

thread_local! {
    static IS_REPLAYING: Cell<bool> = const { Cell::new(false) };
}

/// Whether what this thread allocates and frees is vramp's own doing.
pub(crate) fn is_replaying() -> bool {
    IS_REPLAYING.get()
}

/// See [`vramp_pager::restore`].
pub(crate) fn restore(
    (gpu, shim): (&VrampGpu, &'static VrampReplays),
    call: Call,
    arguments: &[Access<VrampHandle>],
) -> Result<(), Error> {
    let _turn = gpu.restoring.lock()?;
    vramp_pager::restore(&mut TorchReplayer { gpu, shim }, call, arguments)
}

struct TorchReplayer<'a> {
    gpu: &'a VrampGpu,
    shim: &'static VrampReplays,
}

fn in_shim(call: impl FnOnce() -> VrampOutcome) -> Result<u64, Error> {
    IS_REPLAYING.set(true);
    let VrampOutcome { value, failure, is_out_of_memory } = call();
    IS_REPLAYING.set(false);
    if failure.is_null() {
        return Ok(value);
    }
    // SAFETY: the shim's text ends in a zero, and is still valid.
    let text = unsafe { CStr::from_ptr(failure) }.to_string_lossy().into_owned();
    Err(if is_out_of_memory { Error::OutOfMemoryInReplay(text) } else { Error::Replay(text) })
}

impl Replayer<PageSource, CudaDevice, TorchStorages> for TorchReplayer<'_> {
    type Error = Error;

    fn with_pager<T>(&mut self, body: impl FnOnce(&mut Pager) -> T) -> Result<T, Error> {
        Ok(body(self.gpu.lock()?.memory.pager().expect("a GPU never stops paging")))
    }

    fn replay(
        &mut self,
        replay: &Arc<Replay>,
        inputs: &[(u16, u64)],
        (output, bytes): (u16, u64),
    ) -> Result<u64, Error> {
        let inputs: Vec<_> =
            inputs.iter().map(|&(position, address)| VrampInput { position, address }).collect();
        in_shim(|| (self.shim.replay)(replay.call, inputs.as_ptr(), inputs.len(), output, bytes))
    }

    fn are_equal(&mut self, [first, second]: [u64; 2], bytes: u64) -> Result<bool, Error> {
        Ok(in_shim(|| (self.shim.are_equal)(self.gpu.index, first, second, bytes))? == 1)
    }

    fn cannot_restore(&mut self) -> Error {
        Error::Replay("native code took an input's address, or a capture began unseen".into())
    }
}
