//! What the shim calls in a job that spills.

use std::ffi::{CStr, c_char};
use std::slice;

use super::barrier::barrier;
use super::types::{VrampBlock, VrampStatus};
use crate::error::Error;
use crate::fork;
use crate::gpu::{State, VrampGpu};
use crate::process::PROCESS;
use crate::scopes::{self, VrampTensor};
use crate::torch::operators::{self, VrampKind};
use crate::torch::replays::VrampRecorded;
use crate::torch::storages::VrampStorages;

/// PyTorch's allocator rounds a segment up by at most this much.
const NATIVE_SEGMENT: u64 = 20 << 20;

/// Call once the operator hook is in place, and again whenever `--spill` has changed.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_start_paging(storages: &'static VrampStorages) -> VrampStatus {
    barrier(|| PROCESS.start_paging(storages))
}

/// How to treat an operator, from its name with its namespace.
///
/// # Safety
/// The name ends in a zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_kind_of(name: *const c_char, is_python: bool) -> VrampKind {
    // SAFETY: passed on to the caller.
    operators::kind_of(&unsafe { CStr::from_ptr(name) }.to_string_lossy(), is_python)
}

/// # Safety
/// There are `count` tensors, whose storages are alive.
unsafe fn tensors<'a>(first: *const VrampTensor, count: usize) -> &'a [VrampTensor] {
    // SAFETY: passed on to the caller. An empty vector's pointer may be null.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(first, count) } }
}

/// Call before an operator runs. Unless this fails, `vramp_end_operator` must follow on this thread.
/// `keeper` is set to the operator's GPU, if its call should be kept.
///
/// # Safety
/// There are `count` arguments, whose storages are alive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_begin_operator(
    key: u64,
    kind: VrampKind,
    arguments: *const VrampTensor,
    count: usize,
    keeper: &mut i32,
) -> VrampStatus {
    barrier(|| {
        // SAFETY: passed on to the caller.
        let gpu = scopes::begin(key, kind, false, unsafe { tensors(arguments, count) })?;
        *keeper = gpu.map_or(*keeper, i32::from);
        Ok(())
    })
}

/// # Safety
/// There are `count` results, whose storages are alive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_end_operator(
    results: *const VrampTensor,
    count: usize,
    recorded: VrampRecorded,
) -> VrampStatus {
    let recorded = PROCESS.storages.get().and_then(|shim| recorded.take(shim.replays));
    // SAFETY: passed on to the caller.
    barrier(|| scopes::end(unsafe { tensors(results, count) }, recorded))
}

/// Call before requests are first sent to a private pool, in which no storage can be restored.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_stop_recomputing() -> VrampStatus {
    barrier(|| scopes::forget_recipes(true))
}

/// How many bytes of storages one call of a list operator should take at most.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_list_bytes(index: u16) -> u64 {
    scopes::list_bytes(index).unwrap_or(u64::MAX)
}

/// Whether an address is that of a GPU's storage that is on the host, or dropped.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_is_off_card(gpu: &VrampGpu, address: u64) -> bool {
    gpu.host_addresses.get().is_some_and(|addresses| addresses.contains(&address))
        || vramp_pager::is_dropped_address(address, gpu.index)
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_allocate_on_host(
    gpu: &VrampGpu,
    bytes: u64,
    stream: u64,
    block: &mut VrampBlock,
) -> VrampStatus {
    barrier(|| {
        let mut state = gpu.lock()?;
        *block =
            state.memory.pager().ok_or(Error::OutOfMemory)?.allocate_on_host(bytes, stream)?.into();
        Ok(())
    })
}

/// Pages storages out until PyTorch's allocator can have a segment for `bytes`.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_vacate(gpu: &VrampGpu, bytes: u64, stream: u64) -> VrampStatus {
    barrier(|| {
        let memory = &mut gpu.lock()?.memory;
        memory.pager().map_or(Ok(()), |pager| pager.vacate(bytes + NATIVE_SEGMENT, stream))?;
        Ok(memory.source().return_idle()?)
    })
}

/// Allocates a block that is partly on the card and partly on the host, outside the pools' addresses.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_create_span(
    gpu: &VrampGpu,
    bytes: u64,
    stream: u64,
    base: &mut u64,
) -> VrampStatus {
    barrier(|| {
        let State { memory, spans, .. } = &mut *gpu.lock()?;
        *base = spans.create(memory.pager().ok_or(Error::OutOfMemory)?, bytes, stream)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_destroy_span(base: u64) -> VrampStatus {
    barrier(|| {
        if fork::is_child() {
            return Ok(());
        }
        PROCESS.gpus().try_for_each(|gpu| gpu.lock().map(|mut state| state.spans.close(base)))?;
        PROCESS.outside_capture(|| {
            PROCESS.gpus().try_for_each(|gpu| {
                let State { memory, spans, .. } = &mut *gpu.lock()?;
                Ok(memory.pager().map_or(Ok(()), |pager| spans.free_closed(pager))?)
            })
        })
    })
}
