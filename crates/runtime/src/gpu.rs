//! One GPU, and all that its lock guards.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use rustc_hash::FxHashMap;
use vramp_pool::{Device, Gpu, Pool};

use crate::error::Error;
use crate::fork;
use crate::margin::Margin;
use crate::memory::{Memory, Pager};
use crate::page_source::PageSource;
use crate::segments::Segments;
use crate::spans::Spans;
use crate::workspace::{KEPT_BETWEEN_TRIALS, Workspace};

/// It is never dropped, since tensors are still freed while the process shuts down.
pub struct VrampGpu {
    pub(crate) index: Gpu,
    /// Set once it spills.
    pub(crate) host_addresses: OnceLock<Range<u64>>,
    /// Held by the thread that restores dropped storages. It comes before `state`.
    pub(crate) restoring: Mutex<()>,
    state: Mutex<State>,
}

pub(crate) struct State {
    pub memory: Memory,
    pub segments: Segments,
    pub spans: Spans,
    pub margin: Margin,
    /// The secret by which other processes may open each shared block, by its address.
    pub shared: FxHashMap<u64, u128>,
    pub failures: u64,
    workspace: Workspace,
}

impl VrampGpu {
    pub(crate) fn new(pool: Pool<PageSource>) -> Self {
        let (segments, spans, margin, shared, workspace) = Default::default();
        let (index, memory) = (pool.device().gpu(), Memory::Plain(Box::new(pool)));
        let state = State { memory, segments, spans, margin, shared, failures: 0, workspace };
        let (host_addresses, restoring) = Default::default();
        VrampGpu { index, host_addresses, restoring, state: Mutex::new(state) }
    }

    #[inline]
    pub(crate) fn lock(&self) -> Result<MutexGuard<'_, State>, Error> {
        fork::refuse_in_child()?;
        Ok(self.state.lock()?)
    }

    /// Gives up after a second: a daemon thread may hold the lock, waiting on a GPU that is stuck.
    pub(crate) fn lock_briefly(&self) -> Option<MutexGuard<'_, State>> {
        (0..1000).find_map(|_| {
            self.state.try_lock().inspect_err(|_| std::thread::sleep(Duration::from_millis(1))).ok()
        })
    }
}

impl State {
    /// What cuDNN's autotuning is offered: never more than the card itself could supply now.
    /// `recent` has the addresses of the thread's last allocations.
    pub fn trial_workspace(&mut self, recent: &[u64]) -> Result<u64, Error> {
        let room = self.memory.source().available()?.min(self.memory.card().room_under_cap());
        let pageable = self.memory.pager().map_or(0, |pager| pager.pageable_bytes());
        let operands = recent.iter().filter_map(|&address| self.memory.lookup(address).ok());
        let operand = operands.map(|block| block.size).max().unwrap_or(0);
        let bound = self.workspace.bound(self.memory.card(), operand);
        Ok(bound.min(room + self.memory.card().idle_bytes() + pageable))
    }

    pub fn empty_cache(&mut self, after_trial: bool) -> Result<(), Error> {
        self.memory.pager().filter(|_| after_trial).into_iter().for_each(Pager::forget_workspace);
        match self.memory.pager() {
            // The pages would be mapped again at once, and leave holes among the blocks.
            Some(pager) if after_trial && pager.is_short() => return Ok(()),
            Some(pager) if !after_trial => pager.host_mut().empty_cache()?,
            _ => {}
        }
        self.memory.card_mut().trim(if after_trial { KEPT_BETWEEN_TRIALS } else { 0 })?;
        Ok(self.memory.source().return_idle()?)
    }
}
