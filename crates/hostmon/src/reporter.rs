//! Where samples and findings go: to standard error, and to a recording.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use vramp_base::job::JobDirectory;
use vramp_base::message;
use vramp_explain::host::Diagnosis;
use vramp_trace::host::{Finding, Kind, Sample};
use vramp_trace::recording::{Writer, folder};

/// Milliseconds within which deaths are one event: a lack of memory seldom kills only one process.
pub(crate) const ONE_EVENT: u64 = 60_000;

#[derive(Default)]
pub(crate) struct Reporter {
    job: Option<JobDirectory>,
    /// `None` if there is no recording, or no more.
    folder: Option<PathBuf>,
    /// Opened for the first worker or finding, so that most jobs leave no file.
    writer: Option<Writer<File>>,
    peak: Sample,
    reported: Vec<(&'static str, u64)>,
}

fn topic(kind: Kind) -> &'static str {
    match kind {
        Kind::WorkerContext => "worker-context",
        Kind::StrayContext => "stray-context",
        Kind::RamRunningOut => "ram-warning",
        Kind::SharedRunningOut => "shared-warning",
        Kind::RamKill | Kind::LikelyRamKill => "ram-death",
        Kind::SharedKill | Kind::SharedFailure => "shared-death",
    }
}

impl Reporter {
    pub fn new(job: Option<JobDirectory>, folder: Option<PathBuf>) -> Self {
        Reporter { job, folder, ..Reporter::default() }
    }

    /// A warning is given once, and never after the death that it warns of.
    pub fn is_news(&self, kind: Kind, milliseconds: u64) -> bool {
        !self.reported.iter().any(|&(said, when)| match (topic(kind), said) {
            ("ram-warning", "ram-death") | ("shared-warning", "shared-death") => true,
            (topic, _) => topic == said && (kind.is_warning() || milliseconds < when + ONE_EVENT),
        })
    }

    pub fn report(&mut self, finding: &Finding) {
        let (kind, now) = (finding.kind, finding.sample.milliseconds);
        if !self.is_news(kind, now) {
            return;
        }
        self.reported.push((topic(kind), now));
        self.write(|writer| writer.host(&finding.sample).and_then(|()| writer.finding(finding)));
        // Every launcher above or beside this one may see the same.
        let again_after =
            Duration::from_millis(if kind.is_warning() { u64::MAX } else { ONE_EVENT });
        if self.job.as_ref().is_none_or(|job| job.mark_anew(topic(kind), again_after)) {
            message::print(&Diagnosis::of(finding).to_string());
        }
    }

    /// Keeps every sample that was just measured, and any that is 1% above the peak.
    pub fn record(&mut self, sample: &Sample, is_measured: bool) {
        let is_peak = sample.job_bytes() > self.peak.job_bytes() / 100 * 101;
        if (is_peak || is_measured) && (self.writer.is_some() || sample.has_workers()) {
            self.write(|writer| writer.host(sample));
        }
        if is_peak {
            self.peak = sample.clone();
        }
    }

    pub fn finish(&mut self) {
        if self.writer.is_some() {
            self.write(Writer::end);
        }
    }

    fn write(&mut self, record: impl FnOnce(&mut Writer<File>) -> io::Result<()>) {
        let Some(path) = &self.folder else { return };
        let create = || {
            let (_, mut writer) = folder::create(path, "host-", None)?;
            writer.host(&self.peak).map(|()| writer)
        };
        let writer = self.writer.take().map_or_else(create, Ok);
        match writer.and_then(|mut writer| record(&mut writer).map(|()| writer)) {
            Ok(writer) => self.writer = Some(writer),
            Err(error) => {
                message::print(&format!("stopped recording host memory in {path:?}: {error}"));
                self.folder = None;
            }
        }
    }
}
