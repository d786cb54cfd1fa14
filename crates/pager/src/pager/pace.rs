//! Telling when a job has settled, and how fast it runs then.

use std::time::Duration;

use vramp_pool::{Device, Link, Measure};

use super::Pager;
use crate::plan::Index;
use crate::storages::Storages;
use crate::totals::{Totals, Verdict};

/// The job is watched in windows of at least this time and this many periods. It has settled after
/// one in which the prediction held, and the memory that it needs hardly grew.
const WINDOW: Duration = Duration::from_secs(1);
const PERIODS: u64 = 2;
/// One that never does is judged after this long.
const LATEST: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
struct Moment {
    time: Duration,
    index: Index,
    jumps: u64,
    host_bytes: u64,
    totals: Totals,
}

#[derive(Default)]
pub(super) struct Pace {
    /// When the first window began, and how things stood when the present one did.
    window: Option<(Duration, Moment)>,
    is_judged: bool,
    verdict: Option<Verdict>,
}

impl<C: Device, H: Link, S: Storages> Pager<C, H, S> {
    /// Returns it once, when the job has settled.
    #[inline]
    pub fn take_verdict(&mut self) -> Option<Verdict> {
        self.pace.verdict.take()
    }

    /// Call at each plan, with the length of the period in operators.
    pub(super) fn judge_pace(&mut self, period: u64) {
        let now = Moment {
            time: self.host.device().now(),
            index: self.predictor.history.end(),
            jumps: self.predictor.jumps(),
            host_bytes: self.host.stats().own(Measure::HeldBytes),
            totals: Totals { lost: self.transfers.costs.lost, ..self.totals },
        };
        let (first, then) = *self.pace.window.get_or_insert((now.time, now));
        if self.pace.is_judged
            || now.time < then.time + WINDOW
            || now.index < then.index + PERIODS * period
        {
            return;
        }
        self.pace.window = Some((first, now));
        let is_level = |now: u64, then: u64| now <= then + then / 50;
        let is_steady = now.jumps == then.jumps
            && is_level(now.host_bytes, then.host_bytes)
            && is_level(now.totals.needed, then.totals.needed);
        let (totals, before) = (now.totals, then.totals);
        if totals.lost > before.lost && (is_steady || now.time > first + LATEST) {
            let (seconds, lost) =
                ((now.time - then.time).as_secs_f64(), (totals.lost - before.lost).as_secs_f64());
            self.pace.is_judged = true;
            self.pace.verdict = Some(Verdict {
                needed: totals.needed,
                available: self.ceiling,
                slowdown: seconds / (seconds - lost).max(seconds / 100.0),
                fetch_rate: (totals.to_card - before.to_card) as f64 / seconds,
                uses_host_pages: totals.slow_operators > before.slow_operators,
                pinned: self.table.pinned_bytes(),
            });
        }
    }
}
