//! Bounding the workspace in which cuDNN's autotuning tries its algorithms.
//!
//! It takes the largest workspace that any algorithm within the offer would use, and the winner
//! seldom needs that much. The good ones need about as much as the convolution's operands, to hold
//! them in another layout.

use std::cell::Cell;

use vramp_base::config;
use vramp_pool::{Device, Measure, Pool};

/// After a trial, this much idle memory stays for the next. The rest goes back, as it would under
/// PyTorch, so that one huge workspace is not held for the whole job.
pub(crate) const KEPT_BETWEEN_TRIALS: u64 = 1 << 30;

/// The offer is at least this many quarters of the largest operand. That holds a copy of an output
/// and of an input twice its size, with the filter.
const OPERAND_QUARTERS: u64 = 13;

/// Beyond that, a trial may exceed the job's peak so far by one part in this many.
const ABOVE_PEAK: u64 = 20;

/// Transformed filters don't shrink with the batch.
const LEAST_OFFER: u64 = 64 << 20;

/// This many of a thread's last allocations are taken to include a convolution's operands.
const RECENT: usize = 8;

/// Autotuning asks what is free, allocates one workspace, and empties the cache. Nothing else makes
/// that sequence of calls.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Trial {
    None,
    Offered,
    Allocated,
}

struct Thread {
    trial: Cell<Trial>,
    /// A ring of addresses, and how many have gone through it.
    recent: [Cell<u64>; RECENT],
    count: Cell<usize>,
}

thread_local! {
    static THREAD: Thread = const {
        Thread { trial: Cell::new(Trial::None), recent: [const { Cell::new(0) }; RECENT], count: Cell::new(0) }
    };
}

/// Notes that the calling thread has asked what is free. Returns its last allocations.
pub(crate) fn begin_trial() -> [u64; RECENT] {
    THREAD.with(|thread| {
        thread.trial.set(Trial::Offered);
        thread.recent.each_ref().map(Cell::get)
    })
}

/// Whether the calling thread's next allocation is a trial's workspace.
pub(crate) fn is_trial() -> bool {
    THREAD.with(|thread| thread.trial.get() == Trial::Offered)
}

/// Returns whether it was a trial's workspace.
#[inline]
pub(crate) fn note_allocation(address: u64) -> bool {
    THREAD.with(|thread| {
        thread.recent[thread.count.replace(thread.count.get().wrapping_add(1)) % RECENT]
            .set(address);
        let is_trial = thread.trial.get() == Trial::Offered;
        thread.trial.set(if is_trial { Trial::Allocated } else { Trial::None });
        is_trial
    })
}

/// Notes that the calling thread is emptying the cache. Returns whether that ends a trial.
pub(crate) fn end_trial() -> bool {
    THREAD.with(|thread| thread.trial.replace(Trial::None) != Trial::None)
}

#[derive(Default)]
pub(crate) struct Workspace {
    /// The most that has been live, trial workspaces aside.
    peak: u64,
}

impl Workspace {
    /// Call before each trial. `operand` is the size of the convolution's largest tensor.
    pub fn bound(&mut self, pool: &Pool<impl Device>, operand: u64) -> u64 {
        // The pool forgets its peak at the `emptyCache` that ends each trial.
        self.peak = self.peak.max(pool.recent_peak());
        if let Some(chosen) = config::current().trial_workspace {
            return chosen.of(pool.device().capacity());
        }
        let live = pool.stats().own(Measure::ActiveBytes);
        let under_peak = (self.peak + self.peak / ABOVE_PEAK).saturating_sub(live);
        under_peak.max(operand / 4 * OPERAND_QUARTERS).max(LEAST_OFFER)
    }
}
