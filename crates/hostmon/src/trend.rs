//! Whether a memory is on course to run out.
//!
//! A job that is loading its dataset looks just like one that leaks, until it stops. So growth
//! counts only near the limit, and somewhat earlier once it can no longer be part of starting up.

use std::collections::VecDeque;

use vramp_trace::host::Gauge;

/// Growth is sought at each of these scales, in seconds, between the peaks of successive spans.
/// Peaks, since batches and epochs make memory rise and fall.
const SPANS: [f64; 7] = [0.25, 1.0, 5.0, 30.0, 180.0, 900.0, 5400.0];
const PEAKS: usize = 4;
/// From these scales on, growth is not a start: with workers running, and without.
const PAST_LOADING: [f64; 2] = [5.0, 900.0];
const NEARLY_FULL: f64 = 0.9;
const FILLING: f64 = 0.8;
/// How far growth is taken to go on, in multiples of the time for which it was seen.
const HORIZON: f64 = 4.0;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Point {
    pub seconds: f64,
    pub gauge: Gauge,
    /// The bytes of it that may be the job's.
    pub job: u64,
    pub has_workers: bool,
    /// Bytes that forked workers have copied from their parents, and that they still could.
    pub copied: u64,
    pub inherited: u64,
}

#[derive(Default)]
struct Scale {
    began: f64,
    /// The highest point of the span under way.
    highest: Option<Point>,
    peaks: VecDeque<Point>,
}

#[derive(Default)]
pub(super) struct Trend([Scale; SPANS.len()]);

impl Trend {
    /// Returns the seconds that are left, if it is time to warn.
    pub fn add(&mut self, point: Point) -> Option<f64> {
        let verdicts = self.0.iter_mut().zip(SPANS).filter_map(|(scale, span)| {
            let higher = scale.highest.filter(|old| old.gauge.used_bytes > point.gauge.used_bytes);
            scale.highest = higher.or(Some(point));
            if point.seconds >= scale.began + span {
                scale.began = point.seconds;
                scale.peaks.extend(scale.highest.take());
                scale.peaks.drain(..scale.peaks.len().saturating_sub(PEAKS));
            }
            let peaks: [Point; PEAKS] = scale.peaks.make_contiguous().try_into().ok()?;
            // What has since been freed is no danger, until it comes back.
            let is_up = point.gauge.used_bytes >= peaks[PEAKS - 2].gauge.used_bytes;
            seconds_left(peaks, span).filter(|_| is_up)
        });
        verdicts.reduce(f64::min)
    }
}

fn seconds_left(peaks: [Point; PEAKS], span: f64) -> Option<f64> {
    let [first, .., last] = peaks;
    let rise = |from: &Point, to: &Point| to.gauge.used_bytes.saturating_sub(from.gauge.used_bytes);
    let (grown, room) = (rise(&first, &last), last.gauge.room());
    let mean = grown / (PEAKS as u64 - 1);
    let is_steady = mean > 0 && peaks.windows(2).all(|pair| rise(&pair[0], &pair[1]) >= mean / 2);
    let is_the_jobs = last.job.saturating_sub(first.job) >= grown / 3;
    // Copying ends when all is copied.
    let levels_off = last.copied.saturating_sub(first.copied) >= grown / 2 && last.inherited < room;
    let has_workers = peaks.iter().all(|peak| peak.has_workers);
    let is_past_loading = span >= PAST_LOADING[usize::from(!has_workers)];
    let is_near = last.gauge.fullness() >= if is_past_loading { FILLING } else { NEARLY_FULL };
    let laps = room as f64 / grown as f64;
    (is_steady && is_the_jobs && !levels_off && is_near && laps <= HORIZON)
        .then_some(laps * (last.seconds - first.seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: f64 = 1e9;

    /// Follows a course of fullness over time, until it is full or `end`. Returns the first
    /// warning's time, and the time that it says is left.
    fn follow(
        end: u32,
        fullness: impl Fn(f64) -> f64,
        alter: impl Fn(&mut Point),
    ) -> Option<(f64, f64)> {
        let mut trend = Trend::default();
        let times = (1..end * 10).map(|tick| f64::from(tick) / 10.0);
        times.take_while(|&seconds| fullness(seconds) < 1.0).find_map(|seconds| {
            let used = (fullness(seconds) * SIZE) as u64;
            let gauge = Gauge { size_bytes: SIZE as u64, used_bytes: used };
            let mut point = Point { seconds, gauge, job: used, ..Point::default() };
            alter(&mut point);
            Some((seconds, trend.add(point)?))
        })
    }

    fn with_workers(point: &mut Point) {
        point.has_workers = true;
    }

    #[test]
    fn steady_growth_is_foretold_at_any_speed() {
        for end in [10.0, 300.0, 30_000.0] {
            let (when, left) = follow(40_000, |t| 0.3 + 0.7 * t / end, with_workers).unwrap();
            assert!(left > 0.05 * end && (when + left - end).abs() < 0.01 * end, "{when} {left}");
        }
    }

    #[test]
    fn a_leak_is_seen_beneath_the_epochs() {
        let course = |t: f64| 0.3 + t / 10_000.0 + 0.1 * (t % 60.0) / 60.0;
        let (when, _) = follow(10_000, course, with_workers).unwrap();
        assert!((4000.0..5000.0).contains(&when), "{when}");
    }

    #[test]
    fn loading_and_levelling_off_is_healthy() {
        for loading in [2.0, 60.0, 1200.0] {
            let course = |t: f64| 0.88 * (t / loading).min(1.0);
            let then_workers = |point: &mut Point| point.has_workers = point.seconds > loading;
            assert_eq!(follow(20_000, course, then_workers), None, "{loading}");
        }
    }

    #[test]
    fn a_full_but_level_memory_is_healthy() {
        let jitter = |t: f64| 0.95 + 0.002 * ((t * 7.3).sin() * (t * 0.61).cos());
        assert_eq!(follow(5000, jitter, with_workers), None);
    }

    #[test]
    fn memory_that_has_been_freed_is_no_danger() {
        assert_eq!(follow(100, |t| if t < 2.95 { 0.32 * t } else { 0.01 }, |_| ()), None);
    }

    #[test]
    fn a_neighbours_growth_is_not_the_jobs() {
        assert_eq!(follow(200, |t| t / 100.0, |point| point.job = 1000), None);
    }

    #[test]
    fn copying_is_a_danger_only_if_what_is_left_to_copy_does_not_fit() {
        let copy_up_to = |ceiling: f64| {
            let copying = |point: &mut Point| {
                (point.has_workers, point.copied) = (true, point.job);
                point.inherited = (ceiling * SIZE) as u64 - point.job;
            };
            follow(500, |t| (t / 100.0).min(ceiling), copying)
        };
        assert_eq!(copy_up_to(0.95), None);
        assert!(copy_up_to(1.5).is_some());
    }
}
