//! Choosing the few samples that a recording needs, without losing a peak.

use vramp_trace::host::Sample;

/// Milliseconds between recorded samples, except at a new peak.
const PERIOD: u64 = 10_000;

/// The most that the job has held, in bytes, and how much of that the recording knows.
#[derive(Default)]
struct Peak {
    bytes: u64,
    recorded_bytes: u64,
    /// Under 1% above the recorded one, so it waits for the next reason to write.
    waiting: Option<Sample>,
}

#[derive(Default)]
pub(super) struct Sieve {
    /// Without workers, and with them. A reader wants the second even where it is the lower.
    peaks: [Peak; 2],
    /// Until there is something to tell nothing passes, so a job with no workers leaves no file.
    is_open: bool,
    /// The time of the last sample that passed.
    last: u64,
}

impl Sieve {
    /// The samples to record now, oldest first.
    pub fn offer(&mut self, sample: &Sample) -> Vec<Sample> {
        let (bytes, has_workers) = (sample.job_bytes(), sample.has_workers());
        let peak = &mut self.peaks[usize::from(has_workers)];
        if bytes > peak.bytes {
            (peak.bytes, peak.waiting) = (bytes, Some(sample.clone()));
        }
        let has_risen = peak.bytes > peak.recorded_bytes + peak.recorded_bytes / 100;
        let is_due = has_risen || sample.milliseconds >= self.last + PERIOD;
        if is_due && (self.is_open || has_workers) { self.admit(sample) } else { Vec::new() }
    }

    /// A sample that is to be recorded in any case, behind the peaks that were waiting.
    pub fn admit(&mut self, sample: &Sample) -> Vec<Sample> {
        (self.is_open, self.last) = (true, sample.milliseconds);
        let mut samples = self.drain();
        samples.retain(|peak| peak != sample);
        samples.push(sample.clone());
        samples
    }

    /// The peaks that are waiting, oldest first.
    pub fn drain(&mut self) -> Vec<Sample> {
        let mut samples = Vec::new();
        for peak in self.peaks.iter_mut().filter(|_| self.is_open) {
            peak.recorded_bytes = peak.bytes;
            samples.extend(peak.waiting.take());
        }
        samples.sort_by_key(|sample| sample.milliseconds);
        samples
    }
}

#[cfg(test)]
mod tests {
    use vramp_trace::host::Process;

    use super::*;

    /// Takes what the job held and whether it had workers, every 100 ms. Gives each recorded
    /// sample's place in that series.
    fn recorded(series: impl IntoIterator<Item = (u64, bool)>) -> Vec<u64> {
        let (mut sieve, mut passed) = (Sieve::default(), Vec::new());
        for (place, (pss_bytes, worker)) in (0..).zip(series) {
            let processes = vec![Process { pss_bytes, worker, ..Process::default() }];
            let sample = Sample { milliseconds: place * 100, processes, ..Sample::default() };
            passed.extend(sieve.offer(&sample));
        }
        passed.extend(sieve.drain());
        passed.iter().map(|sample| sample.milliseconds / 100).collect()
    }

    #[test]
    fn a_peak_that_is_barely_higher_is_recorded_at_the_end_or_with_the_next_sample() {
        let start = [1000, 1002, 1005, 1003].map(|bytes| (bytes, true));
        assert_eq!(recorded(start), [0, 2]);
        assert_eq!(recorded(start.into_iter().chain([(900, true); 100])), [0, 2, 100]);
    }

    #[test]
    fn the_peaks_with_and_without_workers_are_both_recorded() {
        let series = [(10, false), (900, false), (50, false), (70, true), (90, true), (80, true)];
        assert_eq!(recorded(series), [1, 3, 4]);
    }

    #[test]
    fn a_job_with_no_workers_records_nothing() {
        assert_eq!(recorded((0..1000).map(|bytes| (bytes, false))), [0; 0]);
    }

    #[test]
    fn a_slow_rise_is_recorded_once_a_period() {
        assert_eq!(recorded((0..250).map(|rise| (1_000_000 + rise, true))), [0, 100, 200, 249]);
    }
}
