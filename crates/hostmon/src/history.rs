//! The recent readings of one memory: whether it is running out, and whether it did.

use std::collections::VecDeque;

use vramp_trace::host::Gauge;

/// Seconds by which evidence may precede a death. A large process takes a while to end.
pub(crate) const RECENT: f64 = 10.0;
/// A job that loads its dataset looks like one that leaks, so growth counts only near the limit.
pub(crate) const FILLING: f64 = 0.8;
const NEARLY_FULL: f64 = 0.9;
/// The job is measured as a memory first gets this full. After a death it would be too late.
const MARKS: [f64; 6] = [0.6, 0.78, 0.84, 0.89, 0.93, 0.97];

#[derive(Default)]
pub(crate) struct History {
    readings: VecDeque<(f64, Gauge)>,
    /// The last reading below `FILLING`, or a lower one since: its time, its bytes, and the job's.
    baseline: Option<(f64, u64, u64)>,
    marks: usize,
}

impl History {
    /// Returns whether this reading passes a new mark.
    pub fn add(&mut self, seconds: f64, gauge: Gauge) -> bool {
        self.readings.drain(..self.readings.partition_point(|&(then, _)| then < seconds - RECENT));
        self.readings.push_back((seconds, gauge));
        let before = self.marks;
        self.marks = before.max(MARKS.partition_point(|&mark| mark <= gauge.fullness()));
        self.marks > before
    }

    /// Takes the job's part of the last reading. Returns the seconds left, if it is time to warn.
    pub fn forecast(&mut self, job_bytes: u64) -> Option<f64> {
        let &(now, gauge) = self.readings.back()?;
        self.baseline.take_if(|old| gauge.fullness() < FILLING || gauge.used_bytes <= old.1);
        let (then, used, job) = *self.baseline.get_or_insert((now, gauge.used_bytes, job_bytes));
        let grown = gauge.used_bytes - used;
        let is_the_jobs = job_bytes.saturating_sub(job) >= grown / 3;
        (gauge.fullness() >= NEARLY_FULL && grown > gauge.size_bytes / 20 && is_the_jobs)
            .then(|| (now - then) * gauge.room() as f64 / grown as f64)
    }

    pub fn gauges(&self) -> impl DoubleEndedIterator<Item = Gauge> {
        self.readings.iter().map(|&(_, gauge)| gauge)
    }

    pub fn fullest(&self) -> Option<Gauge> {
        self.gauges().rev().min_by_key(Gauge::room)
    }

    /// Whether it was full, or within one rise of it. What a process took last is freed with it,
    /// and so is seldom seen.
    pub fn filled_up(&self) -> bool {
        let pairs = self.gauges().zip(self.gauges().skip(1));
        let rise = pairs.map(|(from, to)| to.used_bytes.saturating_sub(from.used_bytes)).max();
        let is_near = |gauge: Gauge| gauge.room() <= rise.unwrap_or(0).min(gauge.size_bytes / 4);
        self.fullest().is_some_and(|gauge| is_full(gauge) || is_near(gauge))
    }
}

/// Whether shared memory has next to no room.
pub(crate) fn is_full(gauge: Gauge) -> bool {
    gauge.room() <= (gauge.size_bytes / 50).min(16 << 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes the percent that is used each second. Gives the seconds left at the first warning.
    fn follow(course: impl IntoIterator<Item = u64>, is_the_jobs: bool) -> (History, Option<f64>) {
        let (mut history, mut left) = (History::default(), None);
        for (second, used_bytes) in (0u32..).zip(course) {
            history.add(second.into(), Gauge { size_bytes: 100, used_bytes });
            left = left.or(history.forecast(used_bytes * u64::from(is_the_jobs)));
        }
        (history, left)
    }

    #[test]
    fn only_the_jobs_growth_near_the_limit_is_warned_of() {
        assert_eq!(follow(30..100, true).1, Some(10.0));
        assert_eq!(
            follow((3000..10_000).map(|slow| slow / 100), true).1.map(f64::round),
            Some(910.0)
        );
        assert_eq!(follow(30..100, false).1, None);
        assert_eq!(follow((0..89).chain([88; 100]), true).1, None);
        assert_eq!(follow([94, 96, 93, 95].repeat(100), true).1, None);
    }

    #[test]
    fn filling_up_is_recent_and_within_one_rise_of_the_end() {
        let filled_up = |course: &[u64]| follow(course.to_vec(), true).0.filled_up();
        assert!(filled_up(&[60, 85, 0]) && filled_up(&[99, 99]));
        assert!(!filled_up(&[90, 90]) && !filled_up(&[0, 60]));
        assert!(!filled_up(&[&[100][..], &[0; 30]].concat()));
    }
}
