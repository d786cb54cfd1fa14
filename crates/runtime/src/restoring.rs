//! Making a GPU's dropped storages again, on the thread that needs them.

use std::cell::Cell;
use std::sync::Arc;

use vramp_cuda::CudaDevice;
use vramp_pager::{Access, Call, Replayer};

use crate::error::Error;
use crate::gpu::VrampGpu;
use crate::memory::Pager;
use crate::page_source::PageSource;
use crate::torch::replays::{Replay, VrampInput, VrampOutcome, VrampReplays};
use crate::torch::storages::{TorchStorages, VrampHandle};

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
    let outcome = call();
    IS_REPLAYING.set(false);
    outcome.into_result()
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
