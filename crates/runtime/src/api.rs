//! The C interface. `shim/runtime.h` is generated from this file and `types.rs`.
//!
//! Pointers arrive as references, so the shim must pass valid, initialised ones. Every function may
//! be called from any thread, with or without the GIL.
#![allow(unsafe_code)] // For `no_mangle` alone. The prefix keeps the names unique.

use std::ffi::{c_char, c_void};

use vramp_explain::Shortage;
use vramp_pool::{BlockState, Class, Device, Note, Stream};

use crate::failure::{self, barrier};
use crate::pools::{self, VrampPool};
use crate::state::State;
use crate::types::{
    VRAMP_HANDLE_BYTES, VRAMP_RECENT_BLOCKS, VrampBlock, VrampItem, VrampOutside, VrampStats,
    VrampStatus, VrampStorages,
};
use crate::{card, fork, record, share, spill};

/// Called with no lock of the runtime held. It must not throw.
pub type VrampVisitor = extern "C" fn(context: *mut c_void, item: VrampItem, block: &VrampBlock);

/// The calling thread's last failure, or the text from `vramp_out_of_memory`.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_message() -> *const c_char {
    failure::message()
}

/// Call once, before any pool is opened.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_set_storages(storages: &'static VrampStorages) {
    spill::set_storages(storages);
}

/// Opens a GPU's pool, and gives the ranges in which its blocks lie: the card's, and the host's if
/// the job may spill. Call it once for each GPU.
/// A null pool means that PyTorch's allocator must serve that GPU; the user has been told why.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_open(
    gpu: u16,
    pool: &mut Option<&'static VrampPool>,
    addresses: &mut [VrampBlock; 2],
) -> VrampStatus {
    barrier(|| {
        *pool = pools::open(gpu)?;
        if let Some(pool) = pool {
            let State { pool, spill, .. } = &*pool.lock()?;
            let host = spill.as_ref().map_or(0..0, |spill| spill.host().addresses());
            *addresses = [pool.addresses().into(), host.into()];
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_allocate(
    pool: &VrampPool,
    bytes: u64,
    stream: u64,
    block: &mut VrampBlock,
) -> VrampStatus {
    barrier(|| {
        *block = pool.lock()?.allocate(bytes, stream)?.into();
        Ok(())
    })
}

/// The last resort, after `vramp_allocate` has run out. It runs out too unless the job may spill.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_allocate_on_host(
    pool: &VrampPool,
    bytes: u64,
    stream: u64,
    block: &mut VrampBlock,
) -> VrampStatus {
    barrier(|| {
        *block = pool.lock()?.allocate_on_host(bytes, stream)?.into();
        Ok(())
    })
}

/// In a forked child this succeeds and leaves `block` as it was.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_free(
    pool: &VrampPool,
    address: u64,
    block: &mut VrampBlock,
) -> VrampStatus {
    barrier(|| {
        if !fork::is_child() {
            let mut state = pool.lock()?;
            *block = state.free(address)?.into();
            if !state.shared.is_empty() {
                share::withdraw(&mut state, address)?;
            }
        }
        Ok(())
    })
}

/// Call after any allocation, of either allocator, with no lock held: this may take the GIL.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_note_allocation(
    gpu: u16,
    stream: u64,
    address: u64,
    bytes: u64,
    is_trial: bool,
) {
    if record::is_on() {
        barrier(|| record::allocation(gpu, stream, address, bytes, is_trial));
    }
}

/// Call before any free, while no other thread can have been given the address.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_note_free(address: u64) {
    if record::is_on() {
        barrier(|| record::free(address));
    }
}

/// Whether this process was forked after CUDA had started. If so, any lock may be stuck.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_is_forked() -> bool {
    fork::is_child()
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_lookup(
    pool: &VrampPool,
    address: u64,
    block: &mut VrampBlock,
) -> VrampStatus {
    barrier(|| {
        *block = pool.lock()?.lookup(address)?.into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_record_stream(
    pool: &VrampPool,
    address: u64,
    gpu: u16,
    stream: u64,
) -> VrampStatus {
    barrier(|| Ok(pool.lock()?.record_stream(address, Stream { gpu, id: stream })?))
}

/// `after_trial`: the caller is cuDNN's autotuning, which does this after each new shape.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_empty_cache(pool: &VrampPool, after_trial: bool) -> VrampStatus {
    barrier(|| pool.lock()?.empty_cache(after_trial))
}

/// How much workspace cuDNN's autotuning may try. `recent` has the thread's last allocations.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_trial_workspace(
    pool: &VrampPool,
    recent: &[u64; VRAMP_RECENT_BLOCKS],
    bytes: &mut u64,
) -> VrampStatus {
    barrier(|| {
        *bytes = pool.lock()?.trial_workspace(recent)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_set_fraction(pool: &VrampPool, fraction: f64) -> VrampStatus {
    barrier(|| {
        let pool = &mut pool.lock()?.pool;
        pool.set_cap((pool.device().capacity() as f64 * fraction) as u64);
        Ok(())
    })
}

/// Lets the GPU `peer` reach this pool's blocks, and those received from other processes.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_add_peer(pool: &VrampPool, peer: u16) -> VrampStatus {
    barrier(|| {
        let gpu = {
            let State { pool, segments, spill, .. } = &mut *pool.lock()?;
            pool.add_peer(peer)?;
            spill.iter_mut().try_for_each(|spill| spill.add_peer(peer))?;
            segments.add_peer(peer)?;
            pool.device().gpu()
        };
        share::add_peer(gpu, peer)
    })
}

/// Whether the pool is bound by a reservation or a limit, which `cudaMalloc` would not respect.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_has_terms(pool: &VrampPool) -> bool {
    pool.lock().is_ok_and(|state| state.pool.device().lease.is_some())
}

/// How many more bytes the pool's cap and the job's limit allow.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_room(pool: &VrampPool, bytes: &mut u64) -> VrampStatus {
    barrier(|| {
        let pool = &mut pool.lock()?.pool;
        let capacity = pool.device().capacity();
        *bytes = pool.device_mut().within_terms(capacity).min(pool.room_under_cap());
        Ok(())
    })
}

/// Stands in for `cudaMalloc`, within the job's reservation and limit.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_create_segment(
    pool: &VrampPool,
    bytes: u64,
    base: &mut u64,
) -> VrampStatus {
    barrier(|| {
        let State { pool, segments, .. } = &mut *pool.lock()?;
        let gpus = pool.gpus().to_vec();
        *base = segments.create(pool.device_mut(), &gpus, bytes)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_destroy_segment(pool: &VrampPool, base: u64) -> VrampStatus {
    barrier(|| {
        let State { pool, segments, .. } = &mut *pool.lock()?;
        Ok(segments.destroy(pool.device_mut(), base)?)
    })
}

/// Call before a graph's capture begins, and after it has ended.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_count_capture(begins: bool) -> VrampStatus {
    barrier(|| pools::count_capture(begins))
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_set_outside(pool: &VrampPool, outside: &VrampOutside) -> VrampStatus {
    barrier(|| {
        pool.lock()?.pool.set_native_stats(outside.current);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_stats(pool: &VrampPool, stats: &mut VrampStats) -> VrampStatus {
    barrier(|| {
        let state = pool.lock()?;
        *stats =
            VrampStats::new(state.pool.stats(), state.failures, state.pool.device().capacity());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_reset_peaks(pool: &VrampPool) -> VrampStatus {
    barrier(|| {
        pool.lock()?.pool.reset_peaks();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_reset_totals(pool: &VrampPool) -> VrampStatus {
    barrier(|| {
        let mut state = pool.lock()?;
        state.pool.reset_totals();
        state.failures = 0;
        Ok(())
    })
}

/// Counts a failed request, and leaves the error's text in `vramp_message`.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_out_of_memory(pool: &VrampPool, bytes: u64) -> VrampStatus {
    barrier(|| {
        {
            let mut state = pool.lock()?;
            state.failures += 1;
            state.pool.device_mut().settle()?;
        }
        let message = Shortage { requested: bytes, card: card::read(pool)? }.to_string();
        record::out_of_memory(&message);
        failure::set_message(message);
        Ok(())
    })
}

/// Starts or stops collecting notes.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_set_journal(pool: &VrampPool, enabled: bool) -> VrampStatus {
    barrier(|| {
        pool.lock()?.set_journal(enabled);
        Ok(())
    })
}

/// Shows the notes collected since the last call, in order.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_take_notes(
    pool: &VrampPool,
    visit: VrampVisitor,
    context: *mut c_void,
) -> VrampStatus {
    barrier(|| {
        let notes = pool.lock()?.take_notes();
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
    pool: &VrampPool,
    visit: VrampVisitor,
    context: *mut c_void,
) -> VrampStatus {
    barrier(|| {
        let segments = pool.lock()?.layout();
        for segment in segments {
            let item = match segment.class {
                Class::Small => VrampItem::SmallSegment,
                Class::Large => VrampItem::LargeSegment,
            };
            visit(context, item, &segment.addresses.into());
            for (block, state) in segment.blocks {
                let item = match state {
                    BlockState::Allocated => VrampItem::Allocated,
                    BlockState::Deferred => VrampItem::Lent,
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
    pool: &'static VrampPool,
    address: u64,
    handle: &mut [u8; VRAMP_HANDLE_BYTES],
    offset: &mut u64,
) -> VrampStatus {
    barrier(|| {
        *handle = share::offer(pool, address)?;
        *offset = address % vramp_pool::PAGE;
        Ok(())
    })
}

/// Whether a handle of the right size is one of ours.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_is_handle(handle: &[u8; VRAMP_HANDLE_BYTES]) -> bool {
    share::Ticket::parse(handle).is_some()
}

/// Maps another process's block for use on `gpu`, whose pool may be null.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_open_shared(
    gpu: u16,
    pool: Option<&VrampPool>,
    handle: &[u8; VRAMP_HANDLE_BYTES],
    base: &mut u64,
) -> VrampStatus {
    barrier(|| {
        fork::refuse_in_child()?;
        let gpus = match pool {
            Some(pool) => pool.lock()?.pool.gpus().to_vec(),
            None => vec![gpu],
        };
        *base = share::open(handle, &gpus)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_close_shared(base: u64) -> VrampStatus {
    barrier(|| if fork::is_child() { Ok(()) } else { share::close(base) })
}
