//! Where the watcher's findings go: to standard error, and to a recording.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use vramp_explain::host::Diagnosis;
use vramp_trace::host::{Finding, Kind, Sample};
use vramp_trace::recording::Writer;

use super::sieve::Sieve;
use vramp_base::job::JobDirectory;
use vramp_base::message;
use vramp_trace::recording::folder as recordings;

/// Deaths this close together are one event: a lack of memory seldom kills only one process.
pub(super) const ONE_EVENT: Duration = Duration::from_secs(60);

pub(super) struct Voice {
    tree: Option<JobDirectory>,
    /// `None` if there is no recording, or no more.
    folder: Option<PathBuf>,
    /// Opened for the first record.
    writer: Option<Writer<File>>,
    sieve: Sieve,
    /// What this launcher has found, and when.
    found: Vec<(&'static str, u64)>,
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

impl Voice {
    pub fn new(tree: Option<JobDirectory>, folder: Option<PathBuf>) -> Self {
        Voice { tree, folder, writer: None, sieve: Sieve::default(), found: Vec::new() }
    }

    /// Whether this would be news.
    pub fn would_say(&self, kind: Kind, milliseconds: u64) -> bool {
        !self.found.iter().any(|&(said, when)| {
            let is_recent = Duration::from_millis(milliseconds.saturating_sub(when)) < ONE_EVENT;
            let is_too_late = matches!(
                (topic(kind), said),
                ("ram-warning", "ram-death") | ("shared-warning", "shared-death")
            );
            is_too_late || said == topic(kind) && (kind.is_warning() || is_recent)
        })
    }

    pub fn say(&mut self, finding: &Finding) {
        let (kind, now) = (finding.kind, finding.sample.milliseconds);
        if !self.would_say(kind, now) {
            return;
        }
        self.found.push((topic(kind), now));
        let samples = self.sieve.admit(&finding.sample);
        self.write_samples(&samples);
        self.write(|writer| writer.finding(finding));
        // Every launcher above or beside this one may see the same.
        let again_after = if kind.is_warning() { Duration::MAX } else { ONE_EVENT };
        if self.tree.as_ref().is_none_or(|tree| tree.mark_anew(topic(kind), again_after)) {
            message::print(&Diagnosis::of(finding).to_string());
        }
    }

    pub fn record(&mut self, sample: &Sample) {
        if self.folder.is_some() {
            let samples = self.sieve.offer(sample);
            self.write_samples(&samples);
        }
    }

    pub fn finish(&mut self) {
        let samples = self.sieve.drain();
        self.write_samples(&samples);
        if self.writer.is_some() {
            self.write(Writer::end);
        }
    }

    fn write_samples(&mut self, samples: &[Sample]) {
        for sample in samples {
            self.write(|writer| writer.host(sample));
        }
    }

    fn write(&mut self, record: impl FnOnce(&mut Writer<File>) -> io::Result<()>) {
        let Some(folder) = &self.folder else { return };
        let create = || recordings::create(folder, "host-", None).map(|(_, writer)| writer);
        let writer = self.writer.take().map_or_else(create, Ok);
        match writer.and_then(|mut writer| record(&mut writer).map(|()| writer)) {
            Ok(writer) => self.writer = Some(writer),
            Err(error) => {
                message::print(&format!("stopped recording host memory in {folder:?}: {error}"));
                self.folder = None;
            }
        }
    }
}
