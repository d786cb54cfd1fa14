//! `--spill`, as Python sees it. The policy is `vramp_pool::spill`'s.

use std::sync::{Once, OnceLock};

use rustc_hash::FxHashSet;
use vramp_base::message;
use vramp_base::{Size, config};
use vramp_cuda::CudaDevice;
use vramp_explain::HostMemory;
use vramp_pool::spill::{Storage, Storages};
use vramp_pool::{Device, DriverError, Gpu, Measure, Pool};
use vramp_system::spare::host_to_spare;

use crate::failure::Failure;
use crate::pools::{self, VrampPool};
use crate::state::State;
use crate::supply::Supply;
use crate::types::{VrampStorages, VrampTensor};
use crate::{fork, record};

pub(crate) type Spill = vramp_pool::spill::Spill<CudaDevice, &'static VrampStorages>;

static STORAGES: OnceLock<&'static VrampStorages> = OnceLock::new();

impl Storages for &'static VrampStorages {
    fn block_if_held_by(&self, storage: Storage, holders: u32) -> Option<u64> {
        Some((self.block_if_held_by)(storage.0, holders)).filter(|&address| address != 0)
    }

    fn repoint(&mut self, storage: Storage, from: u64, to: u64) {
        (self.repoint)(storage.0, to);
        record::moved(from, to);
        announce();
    }
}

pub(crate) fn set_storages(storages: &'static VrampStorages) {
    STORAGES.get_or_init(|| storages);
}

/// `None` if the job may not spill, or can't and has been told why.
pub(crate) fn open(gpu: Gpu) -> Option<Spill> {
    let size = config::current().spill_bytes().filter(|&size| size > 0)?;
    let storages = *STORAGES.get()?;
    let host = CudaDevice::open_on_host(gpu, size, host_to_spare);
    let opened = host.and_then(|host| Ok(Spill::new(host, storages)?));
    let complain = |cause: &_| message::print_once(&format!("can't spill from GPU {gpu}: {cause}"));
    opened.inspect_err(complain).ok()
}

pub(crate) fn announce() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        message::print_once("the GPU is full, so the job is spilling to host memory")
    });
}

pub(crate) fn standing(spill: Option<&Spill>) -> HostMemory {
    match spill.map(Spill::host) {
        Some(host) => HostMemory::Spilling {
            size: host.device().capacity(),
            held: host.stats().own(Measure::HeldBytes),
        },
        None => HostMemory::Unused { room: host_to_spare() },
    }
}

/// For the end of the job. `None` if it never spilled.
pub(crate) fn summary(state: &State) -> Option<String> {
    let spill = state.spill.as_ref()?;
    let totals = spill.totals(&state.pool);
    let mut parts = Vec::new();
    if totals.paged_tensors > 0 {
        let (bytes, count) = (Size(totals.paged_bytes), totals.paged_tensors);
        parts.push(format!("paged out {bytes} in {count} saved tensors"));
    }
    if totals.host_blocks > 0 {
        let (bytes, count) = (Size(totals.host_bytes), totals.host_blocks);
        parts.push(format!("put {bytes} in {count} new tensors on host pages"));
    }
    if totals.rescued_bytes > 0 {
        parts.push(format!("later moved {} of those to the card", Size(totals.rescued_bytes)));
    }
    let how_often = match totals.passes {
        0 => String::new(),
        passes => format!(", in {} of {passes} backward passes", totals.short_passes),
    };
    (!parts.is_empty()).then(|| {
        format!(
            "spilled to at most {} of host memory{how_often}: {}. Waiting for copies and pages cost {:.2} s{}",
            Size(spill.host().stats().lifetime_peak(Measure::HeldBytes)),
            parts.join(", "),
            totals.lost.as_secs_f64(),
            if totals.host_blocks > 0 { ", and kernels ran slower on host pages" } else { "" },
        )
    })
}

/// Runs `body` on a GPU that may spill, with the calling thread's stream there.
fn with<T>(
    pool: &VrampPool,
    body: impl FnOnce(&mut Spill, &mut Pool<Supply>, u64) -> Result<T, DriverError>,
) -> Result<Option<T>, Failure> {
    let State { pool, spill: Some(spill), .. } = &mut *pool.lock()? else { return Ok(None) };
    let stream = (spill.storages_mut().current_stream)(pool.device().gpu());
    Ok(Some(body(spill, pool, stream)?))
}

fn with_each<T>(
    mut body: impl FnMut(&mut Spill, &mut Pool<Supply>, u64) -> Result<T, DriverError>,
) -> Result<Vec<T>, String> {
    let pools = if fork::is_child() { Ok(Vec::new()) } else { pools::all() };
    let results = pools.and_then(|pools| {
        pools.into_iter().filter_map(|pool| with(pool, &mut body).transpose()).collect()
    });
    results.map_err(|failure| failure.to_string())
}

/// One of autograd's tensors, whose storage may be paged. Drop it before that tensor.
pub struct Saved {
    pool: &'static VrampPool,
    storage: Storage,
}

impl Saved {
    /// `tensor` is the address of a live `TensorImpl` that only autograd can reach.
    pub fn new(tensor: u64) -> Result<Option<Saved>, String> {
        let found = STORAGES.get().filter(|_| !fork::is_child()).map(|c10| (c10.describe)(tensor));
        let Some(VrampTensor { pool: Some(pool), storage, address }) = found else {
            return Ok(None);
        };
        let (storage, mut is_tracked) = (Storage(storage), false);
        let prepared = with(pool, |spill, card, stream| {
            is_tracked = spill.save(card, storage, address);
            spill.prepare(card, stream)
        });
        let saved = is_tracked.then(|| Saved { pool, storage });
        prepared.map(|_| saved).map_err(|failure| failure.to_string())
    }

    /// Call with a second tensor of the storage in hand. This may wait for a copy.
    pub fn unpack(&self) -> Result<(), String> {
        let unpacked =
            with(self.pool, |spill, card, stream| spill.unpack(card, self.storage, stream));
        unpacked.map(drop).map_err(|failure| failure.to_string())
    }
}

impl Drop for Saved {
    fn drop(&mut self) {
        // This fails only where the pool is never used again: in a fork, or after a panic.
        if let Ok(mut state) = self.pool.lock()
            && let State { pool, spill: Some(spill), .. } = &mut *state
        {
            spill.forget(pool, self.storage);
        }
    }
}

/// Keeps the block in which `address` lies from being paged, if it is one of ours.
pub fn pin(address: u64) -> Result<(), String> {
    with_each(|spill, card, _| {
        spill.pin(card, address);
        Ok(())
    })
    .map(drop)
}

pub fn pin_all() -> Result<(), String> {
    with_each(|spill, card, _| {
        spill.pin_all(card);
        Ok(())
    })
    .map(drop)
}

/// Notes the end of a backward pass. Returns whether the next one's tensors should be paged.
pub fn end_pass() -> Result<bool, String> {
    Ok(with_each(|spill, card, _| spill.end_pass(card))?.contains(&true))
}

/// Says whether the process has no peers that its queued work could be waiting for.
pub fn set_alone(is_alone: bool) -> Result<(), String> {
    with_each(|spill, _, _| {
        spill.set_alone(is_alone);
        Ok(())
    })
    .map(drop)
}

pub fn has_saved() -> Result<bool, String> {
    Ok(with_each(|spill, _, _| Ok(spill.has_saved()))?.contains(&true))
}

pub fn has_stranded() -> Result<bool, String> {
    Ok(with_each(|spill, _, _| Ok(spill.has_stranded()))?.contains(&true))
}

/// Moves long-lived blocks from the host to the card. No other thread may start GPU work meanwhile.
/// `hot` has the addresses of `TensorImpl`s that every step uses.
pub fn rescue(hot: &[u64]) -> Result<(), String> {
    let Some(c10) = STORAGES.get() else { return Ok(()) };
    let hot: FxHashSet<u64> = hot.iter().map(|&tensor| (c10.describe)(tensor).address).collect();
    let rescue_all = || {
        for pool in pools::all()? {
            let shared: Vec<u64> = pool.lock()?.shared.keys().copied().collect();
            with(pool, |spill, card, stream| spill.rescue(card, &hot, &shared, stream))?;
        }
        Ok(())
    };
    rescue_all().map_err(|failure: Failure| failure.to_string())
}
