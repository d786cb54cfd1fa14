//! The process's pools. They are never dropped: tensors are still freed while it shuts down.

use std::sync::{Mutex, MutexGuard, OnceLock};

use vramp_base::Size;
use vramp_base::job::{self, Milestone};
use vramp_base::message;
use vramp_cuda::CudaDevice;
use vramp_pool::{Device, Gpu, Measure, Pool};

use crate::failure::Failure;
use crate::state::State;
use crate::supply::Supply;
use crate::{fork, spill, terms};

/// One GPU's pool.
pub struct VrampPool(Mutex<State>);

struct Pools {
    open: Vec<&'static VrampPool>,
    /// Captures under way on any GPU. One forbids event queries in every thread of the process.
    captures: usize,
}

static POOLS: Mutex<Pools> = Mutex::new(Pools { open: Vec::new(), captures: 0 });
static STEPPED_ASIDE: OnceLock<String> = OnceLock::new();

fn pools() -> Result<MutexGuard<'static, Pools>, Failure> {
    fork::refuse_in_child()?;
    Ok(POOLS.lock()?)
}

/// Leaves every GPU that has no pool yet to PyTorch's allocator. The first allocation says why.
pub fn step_aside(cause: &str) {
    STEPPED_ASIDE.get_or_init(|| cause.into());
}

/// Returns `None`, having said why, if this GPU must be left to PyTorch's allocator. In a job with
/// a reservation or a limit, that is a failure.
pub(crate) fn open(gpu: Gpu) -> Result<Option<&'static VrampPool>, Failure> {
    fork::watch();
    let mut pools = pools()?;
    let decline = |cause: &str| {
        if terms::exist() {
            return Err(Failure::Terms(cause.into()));
        }
        message::decline(cause);
        Ok(None)
    };
    let cuda = match (STEPPED_ASIDE.get(), CudaDevice::open(gpu)) {
        (Some(cause), _) => return decline(cause),
        (None, Err(cause)) => return decline(&cause.to_string()),
        (None, Ok(cuda)) => cuda,
    };
    let lease = terms::take_lease(&cuda)?;
    let pool = match Pool::new(Supply { cuda, lease }) {
        Ok(pool) => pool,
        Err(error) => {
            return decline(&format!(
                "reserving addresses for GPU {gpu} failed with {error} (raise `ulimit -v`)"
            ));
        }
    };
    let mut state = State::new(pool, spill::open(gpu));
    state.set_capturing(pools.captures > 0);
    let pool = Box::leak(Box::new(VrampPool(Mutex::new(state))));
    pools.open.push(pool);
    job::reach(Milestone::Serving);
    Ok(Some(pool))
}

/// Counts a capture in or out. On return, no pool is in the middle of a call that would ruin one.
pub(crate) fn count_capture(begins: bool) -> Result<(), Failure> {
    let mut pools = pools()?;
    pools.captures = if begins { pools.captures + 1 } else { pools.captures.saturating_sub(1) };
    for pool in &pools.open {
        pool.lock()?.set_capturing(pools.captures > 0);
    }
    Ok(())
}

/// Runs `body` unless a capture is under way, and keeps one from beginning meanwhile.
pub(crate) fn outside_capture(body: impl FnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
    let pools = pools()?;
    if pools.captures == 0 { body() } else { Ok(()) }
}

pub(crate) fn all() -> Result<Vec<&'static VrampPool>, Failure> {
    Ok(pools()?.open.clone())
}

/// The process's rank in a distributed job.
pub(crate) fn rank() -> Option<u32> {
    std::env::var("RANK").ok()?.parse().ok()
}

/// A line for each GPU that the process used, or `None` if it has no business printing any.
pub fn exit_lines() -> Option<Vec<String>> {
    let open = all().ok()?;
    if open.is_empty() && STEPPED_ASIDE.get().is_some() {
        return None;
    }
    let rank = rank().map(|rank| format!("rank {rank}, ")).unwrap_or_default();
    let line = |state: MutexGuard<State>| {
        let live = state.pool.stats().lifetime_peak(Measure::RequestedBytes);
        let held = state.pool.stats().lifetime_peak(Measure::HeldBytes);
        let gpu = state.pool.device().gpu();
        let peaks =
            (held > 0).then(|| format!("peak live {}, peak held {}", Size(live), Size(held)));
        let lines = peaks.into_iter().chain(spill::summary(&state));
        lines.map(|line| format!("{rank}GPU {gpu}: {line}")).collect::<Vec<_>>()
    };
    Some(open.iter().filter_map(|pool| pool.lock_briefly()).flat_map(line).collect())
}

impl VrampPool {
    #[inline]
    pub(crate) fn lock(&self) -> Result<MutexGuard<'_, State>, Failure> {
        fork::refuse_in_child()?;
        Ok(self.0.lock()?)
    }

    /// Gives up after a second: a daemon thread may hold the lock, waiting on a GPU that is stuck.
    pub(crate) fn lock_briefly(&self) -> Option<MutexGuard<'_, State>> {
        (0..1000).find_map(|_| {
            let guard = self.0.try_lock().ok();
            guard.or_else(|| {
                std::thread::sleep(std::time::Duration::from_millis(1));
                None
            })
        })
    }
}
