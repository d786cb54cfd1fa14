//! How much the pool may hold before it moves idle pages instead of creating new ones.

use std::time::Duration;

/// The slack that every job gets, in thousandths of its live peak. With none, the traces make 3%
/// more driver calls.
const SLACK_PER_MILLE: u64 = 8;

/// Saving memory may take one part in this many of the program's time.
const TIME_SHARE: u32 = 16;

/// Beyond its share, a program is made to bear this much before the slack grows. That covers the
/// odd step that reshuffles everything, and a driver that other processes slow for a while. With
/// no such bound, churn of 1 GiB blocks on a slow driver takes 50 s, and not 16 s.
const BEARABLE: Duration = Duration::from_secs(3);

/// Misses by the thousand will not stop by themselves, so less of those is borne. To tell them from
/// a few slow ones, no miss counts for more than `ONE_OF_MANY` towards this. With no such bound,
/// churn of blocks up to 200 MiB makes 2.6 times the driver calls.
const BEARABLE_OF_MANY: Duration = Duration::from_millis(250);
const ONE_OF_MANY: Duration = Duration::from_micros(500);

/// The time by which the effort spent so far will be within its share.
#[derive(Default)]
struct Debt(Duration);

impl Debt {
    fn add(&mut self, now: Duration, effort: Duration) {
        self.0 = self.0.max(now.saturating_sub(effort)) + effort * TIME_SHARE;
    }

    fn exceeds(&self, now: Duration, bearable: Duration) -> bool {
        self.0 > now + bearable * TIME_SHARE
    }
}

#[derive(Default)]
pub(crate) struct Budget {
    peak_live: u64,
    /// Slack earned by churn, in bytes.
    earned: u64,
    all_effort: Debt,
    many_misses: Debt,
}

impl Budget {
    pub fn peak_live(&self) -> u64 {
        self.peak_live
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
        self.all_effort.add(now, effort);
        self.many_misses.add(now, effort.min(ONE_OF_MANY));
    }

    /// Whether saving memory has cost the program more than its share of time.
    pub fn is_overspent(&self, now: Duration) -> bool {
        self.all_effort.exceeds(now, BEARABLE) || self.many_misses.exceeds(now, BEARABLE_OF_MANY)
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
