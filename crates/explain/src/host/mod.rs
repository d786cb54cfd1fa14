//! The host's memory and a job's workers. The launcher and `vramp explain` say the same of them.

mod contexts;
mod words;
mod workers;

use serde::Serialize;
use vramp_trace::host::{Finding, Kind, Sample, Watched};

pub use contexts::strays;
pub use workers::Workers;

/// A finding, or the job's peak, with what follows from it.
#[derive(Debug, Serialize)]
pub struct Diagnosis {
    pub file: String,
    /// `None` for the peak.
    pub kind: Option<Kind>,
    pub pid: Option<u32>,
    pub seconds_left: Option<u64>,
    pub summary: String,
    pub advice: Vec<String>,
    pub workers: Option<Workers>,
    #[serde(flatten)]
    pub sample: Sample,
}

impl Diagnosis {
    pub fn of(finding: &Finding) -> Self {
        Self::new(Some(finding.kind), finding.pid, finding.seconds_left, &finding.sample)
    }

    fn new(
        kind: Option<Kind>,
        pid: Option<u32>,
        seconds_left: Option<u64>,
        sample: &Sample,
    ) -> Self {
        let mut diagnosis = Diagnosis {
            file: String::new(),
            kind,
            pid,
            seconds_left,
            summary: String::new(),
            advice: Vec::new(),
            workers: Workers::of(sample, kind),
            sample: sample.clone(),
        };
        diagnosis.summary = diagnosis.summarise();
        diagnosis.advice = diagnosis.advise();
        diagnosis
    }

    pub(crate) fn is_death(&self) -> bool {
        self.kind.is_some_and(|kind| !kind.is_warning())
    }
}

pub(crate) fn analyse(file: &str, watched: &Watched) -> Vec<Diagnosis> {
    let healthy = |sample| Diagnosis::new(None, None, None, sample);
    // A job may peak while it loads or saves. What its workers cost is of interest all the same.
    let peak = watched.peak.iter().map(|peak| {
        let Diagnosis { workers, advice, .. } =
            healthy(watched.peak_with_workers.as_ref().unwrap_or(peak));
        Diagnosis { workers, advice, ..healthy(peak) }
    });
    let all = watched.findings.iter().map(Diagnosis::of).chain(peak);
    all.map(|diagnosis| Diagnosis { file: file.into(), ..diagnosis }).collect()
}
