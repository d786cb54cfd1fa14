//! Keeping a recurring reading within a share of one core. Times are seconds since the job started.

use std::time::Duration;

use nix::time::ClockId;

/// A reading that has been cheap may save up its share of this many seconds.
const SAVINGS: f64 = 10.0;

/// The seconds that this thread has run, in the kernel too.
pub(crate) fn cpu_time() -> f64 {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(0.0, |time| Duration::from(time).as_secs_f64())
}

#[derive(Default)]
pub(crate) struct Budget {
    pub last: f64,
    /// When its share will have paid for all that it has cost.
    paid: f64,
}

impl Budget {
    pub fn due(&self, period: f64) -> f64 {
        self.paid.max(self.last + period)
    }

    pub fn charge(&mut self, now: f64, cost: f64, share: f64) {
        (self.last, self.paid) = (now, self.paid.max(now - SAVINGS) + cost / share);
    }
}

#[test]
fn a_cheap_reading_keeps_its_period_and_a_costly_one_its_share_after_any_rest() {
    let due = |now, cost| {
        let mut budget = Budget::default();
        budget.charge(now, cost, 0.25);
        budget.due(1.0)
    };
    assert_eq!([due(0.0, 0.1), due(0.0, 25.0), due(1000.0, 25.0)], [1.0, 100.0, 1100.0 - SAVINGS]);
}
