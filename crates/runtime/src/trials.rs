//! Bounding the workspace in which cuDNN's autotuning tries its algorithms.
//!
//! It takes the largest workspace that any algorithm within the offer would use, and the winner
//! seldom needs that much. The good ones need about as much as the convolution's operands, to hold
//! them in another layout.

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

#[derive(Default)]
pub(crate) struct Trials {
    /// The most that has been live, trial workspaces aside.
    peak: u64,
}

impl Trials {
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
