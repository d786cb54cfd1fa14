//! Where the watcher's findings go: to standard error, and to a recording.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use vramp_explain::host::Diagnosis;
use vramp_trace::host::{Finding, Kind, Sample};
use vramp_trace::recording::Writer;

use crate::recordings;
use crate::tree::{self, Tree};

/// Deaths this close together are one event: a lack of memory seldom kills only one process.
pub(super) const ONE_EVENT: Duration = Duration::from_secs(60);
/// Milliseconds between recorded samples, except at a new peak.
const PERIOD: u64 = 10_000;

pub(super) struct Voice {
    tree: Option<Tree>,
    /// `None` if there is no recording, or no more.
    folder: Option<PathBuf>,
    /// Opened when there is something to tell, so that a job with no workers leaves no file.
    writer: Option<Writer<File>>,
    /// Of recorded samples: the last one's time, and the most that the job held.
    last: u64,
    peak: u64,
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
    pub fn new(tree: Option<Tree>, folder: Option<PathBuf>) -> Self {
        Voice { tree, folder, writer: None, last: 0, peak: 0, found: Vec::new() }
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
        self.write(|writer| writer.host(&finding.sample).and_then(|()| writer.finding(finding)));
        // Every launcher above or beside this one may see the same.
        let again_after = if kind.is_warning() { Duration::MAX } else { ONE_EVENT };
        if self.tree.as_ref().is_none_or(|tree| tree.mark_anew(topic(kind), again_after)) {
            tree::print(&Diagnosis::of(finding).to_string());
        }
    }

    pub fn record(&mut self, sample: &Sample) {
        if self.folder.is_none() {
            return;
        }
        let is_wanted = self.writer.is_some() || sample.workers().next().is_some();
        let is_peak = sample.job_bytes() > self.peak + self.peak / 100;
        if is_wanted && (is_peak || sample.milliseconds >= self.last + PERIOD) {
            (self.last, self.peak) = (sample.milliseconds, self.peak.max(sample.job_bytes()));
            self.write(|writer| writer.host(sample));
        }
    }

    pub fn finish(&mut self) {
        if self.writer.is_some() {
            self.write(Writer::end);
        }
    }

    fn write(&mut self, record: impl FnOnce(&mut Writer<File>) -> io::Result<()>) {
        let Some(folder) = &self.folder else { return };
        let create = || recordings::create(folder, "host-", None).map(|(_, writer)| writer);
        let writer = self.writer.take().map_or_else(create, Ok);
        match writer.and_then(|mut writer| record(&mut writer).map(|()| writer)) {
            Ok(writer) => self.writer = Some(writer),
            Err(error) => {
                tree::print(&format!("stopped recording host memory in {folder:?}: {error}"));
                self.folder = None;
            }
        }
    }
}
