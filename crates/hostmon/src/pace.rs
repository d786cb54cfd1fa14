//! Keeping a recurring chore within a share of one core, by what it is measured to cost.

use std::time::Duration;

/// A chore that has been cheap may save up its share of this much time.
const SAVINGS: Duration = Duration::from_secs(10);

/// Times are since the job started.
pub(super) struct Pace {
    share: f64,
    last: Duration,
    /// When its share will have paid for all that it has done.
    paid: Duration,
}

impl Pace {
    pub fn new(share: f64) -> Self {
        Pace { share, last: Duration::ZERO, paid: Duration::ZERO }
    }

    /// When it may next run, if it is wanted every `period`.
    pub fn due(&self, period: Duration) -> Duration {
        self.paid.max(self.last + period)
    }

    pub fn charge(&mut self, now: Duration, cost: Duration) {
        self.last = now;
        self.paid = self.paid.max(now.saturating_sub(SAVINGS)) + cost.div_f64(self.share);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often a chore runs in 1000 seconds, if it is wanted every second and has 1% of a core.
    fn runs(cost: Duration) -> usize {
        let mut pace = Pace::new(0.01);
        let run = || {
            let now = pace.due(Duration::from_secs(1));
            pace.charge(now, cost);
            now
        };
        std::iter::repeat_with(run).take_while(|now| now.as_secs() <= 1000).count()
    }

    #[test]
    fn a_cheap_chore_keeps_its_period_and_a_costly_one_its_share() {
        assert_eq!(runs(Duration::from_millis(1)), 1000);
        assert_eq!(runs(Duration::from_millis(500)), 21);
    }

    #[test]
    fn a_long_rest_saves_up_only_so_much() {
        let (mut pace, now) = (Pace::new(0.01), Duration::from_secs(1000));
        pace.charge(now, Duration::from_secs(1));
        assert_eq!(pace.due(Duration::ZERO), now + Duration::from_secs(100) - SAVINGS);
    }
}
