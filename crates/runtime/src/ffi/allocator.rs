//! What the shim's allocator calls.

use std::ffi::{c_char, c_void};

use vramp_explain::Shortage;
use vramp_pool::{BlockState, Class, Device, Note, Stream};

use super::barrier::{self, barrier};
use super::types::{VrampBlock, VrampItem, VrampNativeStats, VrampStats, VrampStatus};
use crate::gpu::{State, VrampGpu};
use crate::process::PROCESS;
use crate::remedies::{self, VrampRemedy, VrampShortage};
use crate::restoring::is_replaying;
use crate::share::{Ticket, VRAMP_HANDLE_BYTES};
use crate::{fork, workspace};

/// Called with no lock of the runtime held. It must not throw.
pub type VrampVisitor = extern "C" fn(context: *mut c_void, item: VrampItem, block: &VrampBlock);

/// The calling thread's last failure, or the text from `vramp_out_of_memory`.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_message() -> *const c_char {
    barrier::message()
}

/// Opens a GPU, and gives the range in which its blocks on the card lie. Call it once for each.
/// Null means that PyTorch's allocator must serve that GPU; the user has been told why.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_open(
    index: u16,
    opened: &mut Option<&'static VrampGpu>,
    addresses: &mut VrampBlock,
) -> VrampStatus {
    barrier(|| {
        *opened = PROCESS.open(index)?;
        if let Some(gpu) = opened {
            *addresses = gpu.lock()?.memory.card().addresses().into();
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_allocate(
    gpu: &VrampGpu,
    bytes: u64,
    stream: u64,
    block: &mut VrampBlock,
) -> VrampStatus {
    barrier(|| {
        *block = gpu.lock()?.memory.allocate(bytes, stream)?.into();
        Ok(())
    })
}

/// What to try after a request has failed, counting from 0.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_remedy(shortage: VrampShortage, index: usize) -> VrampRemedy {
    remedies::nth(shortage, PROCESS.storages.get().is_some(), workspace::is_trial(), index)
}

/// In a forked child this succeeds and leaves `block` as it was.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_free(gpu: &VrampGpu, address: u64, block: &mut VrampBlock) -> VrampStatus {
    barrier(|| {
        if !fork::is_child() {
            let mut state = gpu.lock()?;
            *block = state.memory.free(address)?.into();
            if !state.shared.is_empty() {
                PROCESS.offers.withdraw(&mut state, address)?;
            }
        }
        Ok(())
    })
}

/// Call after any allocation, of either allocator, with no lock held: this may take the GIL. One of
/// no bytes has the address 0.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_note_allocation(index: u16, stream: u64, address: u64, bytes: u64) {
    let is_trial = workspace::note_allocation(address);
    if PROCESS.recorder.is_on() && address != 0 && !is_replaying() {
        PROCESS.keep_flushing();
        barrier(|| PROCESS.recorder.allocation((index, stream), address, bytes, is_trial));
    }
}

/// Call before any free, while no other thread can have been given the address.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_note_free(address: u64) {
    if PROCESS.recorder.is_on() && !is_replaying() {
        barrier(|| PROCESS.recorder.free(address));
    }
}

/// Whether this process was forked after CUDA had started. If so, any lock may be stuck.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_is_forked() -> bool {
    fork::is_child()
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_lookup(
    gpu: &VrampGpu,
    address: u64,
    block: &mut VrampBlock,
) -> VrampStatus {
    barrier(|| {
        *block = gpu.lock()?.memory.lookup(address)?.into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_record_stream(
    gpu: &VrampGpu,
    address: u64,
    index: u16,
    stream: u64,
) -> VrampStatus {
    barrier(|| Ok(gpu.lock()?.memory.record_stream(address, Stream { gpu: index, id: stream })?))
}

/// Call when the program empties the cache. Returns whether it is cuDNN's autotuning that does.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_end_trial() -> bool {
    workspace::end_trial()
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_empty_cache(gpu: &VrampGpu, after_trial: bool) -> VrampStatus {
    barrier(|| gpu.lock()?.empty_cache(after_trial))
}

/// How much workspace cuDNN's autotuning may try.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_trial_workspace(gpu: &VrampGpu, bytes: &mut u64) -> VrampStatus {
    barrier(|| {
        *bytes = gpu.lock()?.trial_workspace(&workspace::begin_trial())?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_set_fraction(gpu: &VrampGpu, fraction: f64) -> VrampStatus {
    barrier(|| {
        let mut state = gpu.lock()?;
        let card = state.memory.card_mut();
        card.set_cap((card.device().capacity() as f64 * fraction) as u64);
        state.margin.look_soon();
        Ok(())
    })
}

/// Lets the GPU `peer` reach this one's blocks, and those received from other processes.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_add_peer(gpu: &VrampGpu, peer: u16) -> VrampStatus {
    barrier(|| {
        {
            let State { memory, segments, spans, .. } = &mut *gpu.lock()?;
            memory.add_peer(peer)?;
            segments.add_peer(peer)?;
            spans.add_peer(peer)?;
        }
        PROCESS.imports.add_peer(gpu.index, peer)
    })
}

/// Whether the job has a reservation or a limit, which `cudaMalloc` would not respect.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_has_quota(gpu: &VrampGpu) -> bool {
    gpu.lock().is_ok_and(|state| state.memory.card().device().quota.is_some())
}

/// How many more bytes the pool's cap and the job's limit allow.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_room(gpu: &VrampGpu, bytes: &mut u64) -> VrampStatus {
    barrier(|| {
        let memory = &mut gpu.lock()?.memory;
        let capacity = memory.source().capacity();
        *bytes = memory.source().within_quota(capacity).min(memory.card().room_under_cap());
        Ok(())
    })
}

/// Stands in for `cudaMalloc`, within the job's reservation and limit.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_create_segment(gpu: &VrampGpu, bytes: u64, base: &mut u64) -> VrampStatus {
    barrier(|| {
        let State { memory, segments, .. } = &mut *gpu.lock()?;
        let gpus = memory.card().gpus().to_vec();
        *base = segments.create(memory.source(), &gpus, bytes)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_destroy_segment(gpu: &VrampGpu, base: u64) -> VrampStatus {
    barrier(|| {
        let State { memory, segments, .. } = &mut *gpu.lock()?;
        Ok(segments.destroy(memory.source(), base)?)
    })
}

/// Call before a graph's capture begins, and after it has ended.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_count_capture(begins: bool) -> VrampStatus {
    barrier(|| PROCESS.count_capture(begins))
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_set_native_stats(gpu: &VrampGpu, native: &VrampNativeStats) -> VrampStatus {
    barrier(|| {
        gpu.lock()?.memory.card_mut().set_native_stats(native.current);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_stats(gpu: &VrampGpu, stats: &mut VrampStats) -> VrampStatus {
    barrier(|| {
        let state = gpu.lock()?;
        *stats = VrampStats::new(
            state.memory.card().stats(),
            state.failures,
            state.memory.card().device().capacity(),
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_reset_peaks(gpu: &VrampGpu) -> VrampStatus {
    barrier(|| {
        gpu.lock()?.memory.card_mut().reset_peaks();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_reset_totals(gpu: &VrampGpu) -> VrampStatus {
    barrier(|| {
        let mut state = gpu.lock()?;
        state.memory.card_mut().reset_totals();
        state.failures = 0;
        Ok(())
    })
}

/// Counts a failed request, and leaves the error's text in `vramp_message`.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_out_of_memory(gpu: &VrampGpu, bytes: u64) -> VrampStatus {
    barrier(|| {
        {
            let mut state = gpu.lock()?;
            state.failures += 1;
            state.memory.source().return_idle()?;
        }
        let message = Shortage { requested: bytes, card: PROCESS.card(gpu)? }.to_string();
        // The very first allocation may be the one that fails.
        PROCESS.recorder.open()?;
        PROCESS.mark_recording(|writer| writer.out_of_memory(&message));
        barrier::set_message(message);
        Ok(())
    })
}

/// Starts or stops collecting notes.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_set_journal(gpu: &VrampGpu, enabled: bool) -> VrampStatus {
    barrier(|| {
        gpu.lock()?.memory.set_journal(enabled);
        Ok(())
    })
}

/// Shows the notes collected since the last call, in order.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_take_notes(
    gpu: &VrampGpu,
    visit: VrampVisitor,
    context: *mut c_void,
) -> VrampStatus {
    barrier(|| {
        let notes = gpu.lock()?.memory.take_notes();
        for note in notes {
            match note {
                Note::Backed(range) => visit(context, VrampItem::Backed, &range.into()),
                Note::Unbacked(range) => visit(context, VrampItem::Unbacked, &range.into()),
                Note::Reusable(block) => visit(context, VrampItem::Reusable, &block.into()),
            }
        }
        Ok(())
    })
}

/// Shows every segment and block, by address.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_layout(
    gpu: &VrampGpu,
    visit: VrampVisitor,
    context: *mut c_void,
) -> VrampStatus {
    barrier(|| {
        let segments = gpu.lock()?.memory.layout();
        for segment in segments {
            let item = match segment.class {
                Class::Small => VrampItem::SmallSegment,
                Class::Large => VrampItem::LargeSegment,
            };
            visit(context, item, &segment.addresses.into());
            for (block, state) in segment.blocks {
                let item = match state {
                    BlockState::Allocated => VrampItem::Allocated,
                    BlockState::Deferred => VrampItem::Deferred,
                    BlockState::Free => VrampItem::Free,
                };
                visit(context, item, &block.into());
            }
        }
        Ok(())
    })
}

/// Lets other processes open a block until it is freed. It lies `offset` bytes into what they map.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_share(
    gpu: &'static VrampGpu,
    address: u64,
    handle: &mut [u8; VRAMP_HANDLE_BYTES],
    offset: &mut u64,
) -> VrampStatus {
    barrier(|| {
        *handle = PROCESS.offers.offer(gpu, address)?;
        *offset = address % vramp_pool::PAGE;
        Ok(())
    })
}

/// Whether a handle of the right size is one of ours.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_is_handle(handle: &[u8; VRAMP_HANDLE_BYTES]) -> bool {
    Ticket::parse(handle).is_some()
}

/// Maps another process's block for use on the GPU `index`, which vramp may not have opened.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_open_shared(
    index: u16,
    gpu: Option<&VrampGpu>,
    handle: &[u8; VRAMP_HANDLE_BYTES],
    base: &mut u64,
) -> VrampStatus {
    barrier(|| {
        fork::refuse_in_child()?;
        let gpus = match gpu {
            Some(gpu) => gpu.lock()?.memory.card().gpus().to_vec(),
            None => vec![index],
        };
        *base = PROCESS.imports.open(handle, &gpus)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_close_shared(base: u64) -> VrampStatus {
    barrier(|| {
        if fork::is_child() {
            return Ok(());
        }
        PROCESS.imports.close(base)?;
        PROCESS.outside_capture(|| PROCESS.imports.unmap_closed())
    })
}
