//! How much the pool may hold before it moves idle pages instead of creating new ones.

use std::time::Duration;

/// The slack that every job gets, in thousandths of its live peak.
const SLACK_PER_MILLE: u64 = 8;

/// Saving memory may take one part in this many of the program's time.
const TIME_SHARE: u32 = 16;

/// How much of that allowance can be saved up, for the odd step that reshuffles everything.
const BURST: Duration = Duration::from_millis(250);

pub(crate) struct Budget {
    peak_live: u64,
    /// Slack earned by churn, in bytes.
    earned: u64,
    /// The time at which the effort spent so far will have been paid for.
    paid_until: Duration,
}

impl Budget {
    pub fn new() -> Self {
        Budget { peak_live: 0, earned: 0, paid_until: Duration::ZERO }
    }

    #[inline]
    pub fn note_live(&mut self, live: u64) {
        self.peak_live = self.peak_live.max(live);
    }

    /// The bytes that may be held once `live` are.
    pub fn allowance(&self, live: u64) -> u64 {
        let peak = self.peak_live.max(live);
        peak + peak / 1000 * SLACK_PER_MILLE + self.earned
    }

    /// Charges time that the program lost to moving pages, or to waiting for them.
    pub fn charge(&mut self, now: Duration, effort: Duration) {
        self.paid_until = self.paid_until.max(now.saturating_sub(effort)) + effort * TIME_SHARE;
    }

    /// Whether saving memory has cost the program more than its share of time.
    pub fn is_overspent(&self, now: Duration) -> bool {
        self.paid_until > now + BURST * TIME_SHARE
    }

    /// Whether the program has shown that the pool's time matters to it.
    #[inline]
    pub fn has_churned(&self) -> bool {
        self.earned > 0
    }

    pub fn widen(&mut self, bytes: u64) {
        self.earned += bytes;
    }

    /// Starts afresh: the program gave its cache back, so its past says little about its future.
    pub fn restart(&mut self, live: u64) {
        (self.peak_live, self.earned) = (live, 0);
    }
}
